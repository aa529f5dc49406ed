"""GRPO against group size, at an equal number of samples.

The task is `track`. Every step samples as many completions, so a larger group means fewer prompts. All runs start from
one warm-started model, so the intervals cover the noise of RL and not that of the warm start. Each group size gets its
own learning rate, chosen on validation prompts, and is then run on fresh seeds and scored on test prompts. Small groups
tie more often, but they also bring more prompts to a step, which can make up for it.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_lines
from experiments.harness.trial import LARGE_TRACK, TUNED, Trial
from experiments.harness.values import gap, last, select
from experiments.harness.verdicts import ByConstruction, Criterion

CLAIM = (
    "At an equal number of samples, small groups tie more often. A tied group gives no gradient, "
    "so groups of 2 learn less than groups of 8."
)
SOURCE = "Our inference from GRPO's advantage (arXiv:2402.03300) and DAPO's account of tied groups (arXiv:2503.14476)"
UNEQUAL = {"prompts": "the samples are equal, so a larger group leaves fewer prompts."}
PRECONDITIONS = {"tuned": TUNED}
TIED = "train/frac_reward_zero_std"
CRITERIA = {
    "learning": Criterion(
        "test pass@1, at size 8 less at size 2", gap("pass@1", "G8", "G2", step=last), above=0, matters=0.05
    ),
    "ties": ByConstruction("share of groups tied, at size 2 less at size 8", gap(TIED, "G2", "G8", step=last), above=0),
}
_FULL = {"sizes": [2, 4, 8, 32], "samples": 64, "rates": [1e-4, 3e-4, 1e-3], "seeds": 6, "steps": 60, "kl_coef": 0}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**_FULL, "eval_samples": 4, "base": {"task": "track"}},
    "quick": {
        **{"sizes": [2], "samples": 8, "rates": [1e-4], "seeds": 1, "steps": 2, "kl_coef": 0},
        "base": {"task": "track", "difficulty": 3, "warm_start_steps": 0},
    },
    "large": {
        **_FULL | {"sizes": [2, 4, 8, 16, 64], "samples": 512, "pilot_seeds": 5, "seeds": 10, "steps": 300},
        "base": {"task": "track", **LARGE_TRACK},
    },
}


def measure(trial: Trial, base: dict[str, Any], sizes: list[int], samples: int, **options: Any) -> pd.DataFrame:
    arms = {f"G{n}": {"algorithm": "grpo", "group_size": n, "prompts_per_step": samples // n} for n in sizes}
    values = trial.compare(arms, ["pass@1", TIED], model=trial.base_model(**base), **options)
    return values.assign(group_size=values["arm"].str[1:].astype(int))


def draw(figure: Figure, values: pd.DataFrame) -> None:
    score, ties = figure.subplots(1, 2)
    stages = values.assign(arm=np.where(values["step"] == 0, "no RL", "after RL")).sort_values(["arm", "group_size"])
    draw_lines(score, stages, "group_size", "pass@1", "pass@1 on test prompts")
    draw_lines(ties, select(stages, step=last), "group_size", TIED, "share of groups tied, over training")
    rates = values.groupby("group_size")["lr"].first()
    for axes in (score, ties):
        axes.set_xscale("log", base=2)
        axes.set_xticks(rates.index, [f"{size}\nlr {lr:g}" for size, lr in rates.items()])
        axes.set_xlabel("group size (bands: 95% intervals over seeds)")
    score.legend()
    ties.set(ylim=(0, 1))
