"""Each reward under GRPO and GDPO, as one reward's scale grows.

The task is `route`: a shortest path (weight 1), legal moves (0.5) and brevity (0.25). Brevity runs from 0 to 1 and is
multiplied by the scale, as if it were counted in other units. Each method's learning rate is chosen once, at scale 1 on
validation prompts. Every scale is then run on fresh seeds and scored on test prompts. There is no KL term. The warm
start is short, so that answers still vary in length. GDPO divides each reward by its own spread, so the scale cancels
by construction. [gdpo-fixed-rewards](#gdpo-fixed-rewards) tests the paper's own claim.
"""

from typing import Any

import jax
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_lines, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import first, gap, last, select
from experiments.harness.verdicts import ByConstruction

CLAIM = "Under GRPO a reward on a large scale crowds out the others. GDPO's result does not depend on the scale."
SOURCE = "GDPO, arXiv:2601.05242, equations 4 to 6"
PRECONDITIONS = {"tuned": TUNED}
_LARGEST, _SMALLEST = {"scale": last}, {"scale": first}
CRITERIA = {
    "grpo": ByConstruction(
        "GRPO's test pass@1 at the largest scale less at the smallest",
        gap("pass@1", _LARGEST, _SMALLEST, arm="grpo", step=last),
        below=0,
    ),
    "gdpo": ByConstruction(
        "GDPO's test pass@1 at the largest scale less at the smallest",
        gap("pass@1", _LARGEST, _SMALLEST, arm="gdpo", step=last),
        above=-0.05,
        below=0.05,
    ),
    "repair": ByConstruction(
        "test pass@1 at the largest scale, under GDPO less under GRPO",
        gap("pass@1", "gdpo", "grpo", scale=last, step=last),
        above=0,
    ),
}
_BOTH = {"names": ["grpo", "gdpo"], "scales": [1, 10, 100]}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, **_BOTH, "steps": 64, "seeds": 4, "pilot_seeds": 1, "eval_samples": 2}
    | {"base": {"task": "route", "warm_start_steps": 800}},
    "quick": {**QUICK, "names": ["gdpo"], "scales": [1], "base": {"task": "route", "warm_start_steps": 0}},
    "large": {**LARGE, **_BOTH, "base": {"model": "small", "task": "route", "warm_start_steps": 800}},
}
REWARDS = {"pass@1": "shortest path", "rewards/legal_moves/mean": "legal moves", "brevity": "brevity, over its scale"}


def arm(name: str, scale: float, limit: int = 13) -> dict[str, Any]:
    @rlx.Verifier
    def scaled_brevity(prompt: jax.Array, answer: jax.Array) -> jax.Array:
        return scale * (1 - (answer >= 0).sum() / limit)

    rewards = {"reward": ["shortest_path", "legal_moves", scaled_brevity], "reward_weights": [1, 0.5, 0.25]}
    return {"algorithm": name, "max_new_tokens": limit, **rewards}


def measure(trial: Trial, base: dict[str, Any], names: list[str], scales: list[float], **options: Any) -> pd.DataFrame:
    arms = {(name, scale): arm(name, scale) for name in names for scale in scales}
    columns = ["pass@1", "rewards/legal_moves/mean", "rewards/scaled_brevity/mean"]
    values = trial.compare_over("scale", arms, 1, columns, model=trial.base_model(**base), kl_coef=0, **options)
    return values.assign(brevity=values["rewards/scaled_brevity/mean"] / values["scale"])


def draw(figure: Figure, values: pd.DataFrame) -> None:
    ends = with_rates(select(values.assign(arm=values["arm"].str.upper()), step=last))
    for axes, (column, label) in zip(figure.subplots(1, 3, sharey=True), REWARDS.items(), strict=True):
        draw_lines(axes, ends, "scale", column, f"{label}, on test prompts")
        axes.set(xscale="log", xlabel="scale of the brevity reward", ylim=(-0.03, 1.03))
    axes.legend()
