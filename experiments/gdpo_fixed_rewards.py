"""GDPO against GRPO, with one reward for a right answer and one for a short answer.

As in the paper's maths experiment, both rewards are 0 or 1 and weigh the same, and the second is paid to any answer
within a length. The task is `track`, so a long prompt's steps do not fit in that length, and the two rewards pull
apart. The methods differ only in a group where both rewards vary, or where groups differ in which of them does. Neither
has a KL term. Each gets its own learning rate, chosen by validation pass@1, and is then run on fresh seeds and scored
on test prompts. The checks are means over the last third of training. Bands are 95% intervals over seeds.
"""

from typing import Any

import jax
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_curves, with_rates
from experiments.harness.trial import LARGE, LARGE_TRACK, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import average, best_arm, gap, last, last_third
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "With the same two rewards, GDPO gets more answers right than GRPO, and goes over the length no more often."
SOURCE = "GDPO, arXiv:2601.05242, its experiment on maths with a length reward"
SHORT = "rewards/within_length/mean"
PRECONDITIONS = {
    "both": Precondition(
        "share of GRPO's logged groups in which both rewards vary", average("both_vary", arm="GRPO"), above=0.1
    ),
    "headroom": Precondition("the best arm's final pass@1", best_arm("pass@1", step=last), below=0.9),
    "tuned": TUNED,
}
CRITERIA = {
    "right": Criterion(
        "test pass@1, under GDPO less under GRPO", gap("pass@1", "GDPO", "GRPO", step=last_third), above=0, matters=0.03
    ),
    "short": Criterion(
        "share of test answers within the length, under GDPO less under GRPO",
        gap(SHORT, "GDPO", "GRPO", step=last_third),
        above=-0.02,
    ),
}
_BOTH = {"names": ["GRPO", "GDPO"], "length": 10}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, **_BOTH, "seeds": 10, "steps": 72, "eval_samples": 2, "base": {}},
    "quick": {**QUICK, "names": ["GDPO"], "length": 4, "base": {"difficulty": 3, "warm_start_steps": 0}},
    "large": {
        **LARGE,
        **_BOTH,
        "length": 24,
        "base": LARGE_TRACK,
    },
}


def measure(trial: Trial, base: dict[str, Any], names: list[str], length: int, **options: Any) -> pd.DataFrame:
    @rlx.Verifier
    def within_length(prompt: jax.Array, answer: jax.Array) -> jax.Array:
        return (answer >= 0).sum() <= length

    arms = {name: {"algorithm": name.lower(), "reward": ["final_state", within_length]} for name in names}
    model = trial.base_model(task="track", **base)
    values = trial.compare(arms, ["pass@1", SHORT], evaluations=6, model=model, kl_coef=0, **options)
    groups = rlx.rollouts(trial.compared).groupby(["arm", "seed", "step", "group"])
    varies = groups[["rewards/final_state", "rewards/within_length"]].nunique() > 1
    return values.join(varies.all(axis=1).groupby(["arm", "seed"]).mean().rename("both_vary"), on=["arm", "seed"])


def draw(figure: Figure, values: pd.DataFrame) -> None:
    right, short = figure.subplots(1, 2)
    draw_curves(right, with_rates(values), "pass@1", "pass@1 on test prompts")
    draw_curves(short, with_rates(values), SHORT, "share of test answers within the length")
    right.legend()
