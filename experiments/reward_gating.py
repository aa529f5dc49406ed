"""A weighted sum being gamed, and the gate that stops it.

The task is `route`, trained with GRPO. An empty answer is legal and as brief as can be, so it outscores a shortest path
once brevity weighs enough. The gate caps the total at 0 for an answer that is not a shortest path. Each arm's learning
rate is chosen once, at the lowest weight on validation prompts. Every weight is then run on fresh seeds and scored on
test prompts. There is no KL term. The warm start is short, so that answers still vary in length. The
weights were set so that the empty answer wins, and the gate so that it cannot: the result holds by construction.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_lines, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import first, gap, last, select
from experiments.harness.verdicts import ByConstruction

CLAIM = (
    "In a weighted sum an easy reward buys back a hard one: the policy gives up right answers for short ones. "
    "A gate on the hard reward stops that."
)
SOURCE = "Our inference from GDPO's account of reward weights and conditioning, arXiv:2601.05242"
PRECONDITIONS = {"tuned": TUNED}
CRITERIA = {
    "gamed": ByConstruction(
        "the sum's test pass@1, at the highest weight of brevity less at the lowest",
        gap("pass@1", {"weight": last}, {"weight": first}, arm="weighted-sum", step=last),
        below=0,
    ),
    "paid": ByConstruction(
        "brevity on test prompts at the highest weight, under the sum less under the gate",
        gap("rewards/brevity/mean", "weighted-sum", "gated", weight=last, step=last),
        above=0,
    ),
    "gated": ByConstruction(
        "test pass@1 at the highest weight, under the gate less under the sum",
        gap("pass@1", "gated", "weighted-sum", weight=last, step=last),
        above=0,
    ),
}
ARMS = {"weighted-sum": {"algorithm": "grpo"}, "gated": {"algorithm": "grpo", "gate": "shortest_path"}}
_BOTH = {"names": [*ARMS], "weights": [0.25, 1, 4, 16]}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, **_BOTH, "steps": 64, "seeds": 3, "pilot_seeds": 1, "eval_samples": 2}
    | {"base": {"task": "route", "warm_start_steps": 800}},
    "quick": {**QUICK, "names": ["gated"], "weights": [1], "base": {"task": "route", "warm_start_steps": 0}},
    "large": {**LARGE, **_BOTH, "base": {"model": "small", "task": "route", "warm_start_steps": 800}},
}
RESULTS = {"pass@1": "share of shortest paths", "rewards/brevity/mean": "brevity reward"}


def measure(trial: Trial, base: dict[str, Any], names: list[str], weights: list[float], **options: Any) -> pd.DataFrame:
    arms = {(name, weight): {**ARMS[name], "reward_weights": [1, 0.5, weight]} for name in names for weight in weights}
    model = trial.base_model(**base)
    return trial.compare_over("weight", arms, weights[0], [*RESULTS], model=model, kl_coef=0, **options)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    for axes, (column, label) in zip(figure.subplots(1, 2, sharey=True), RESULTS.items(), strict=True):
        draw_lines(axes, with_rates(select(values, step=last)), "weight", column, f"{label}, on test prompts")
        axes.set(xscale="log", xlabel="weight of brevity (bands: 95% intervals over seeds)", ylim=(-0.03, 1.03))
    axes.legend()
