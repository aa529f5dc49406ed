"""Which loss survives how much staleness.

The task is `track`. Each rollout is sampled with weights that are a fixed number of steps old, and gives four updates.
At the start no weights are that old, so the first rollouts all come from the first weights, which delays every loss.
RLOO has no ratio, so it takes stale samples for fresh ones. The other arms add a truncated importance weight to it, or
have a trust region that is measured from the sampler. No arm has a KL term. Each loss gets the learning rate that is
best for it with fresh rollouts, and keeps it as they grow stale. The values are means over the last third of training,
on fresh seeds and test prompts. Bands are 95% intervals over seeds.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_curves, draw_lines, with_rates
from experiments.harness.trial import LARGE, LARGE_TRACK, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import average, first, gap, last, last_third, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = (
    "Stale rollouts harm a loss that ignores them. An importance weight, a clip or DPPO's bound does better on them."
)
SOURCE = "IMPALA's truncated weights, arXiv:1802.01561; Asynchronous RLHF, arXiv:2410.18252"
ARMS: dict[str, dict[str, Any]] = {
    "RLOO": {"algorithm": "rloo", "kl_coef": 0},
    "RLOO+weight": {"algorithm": "rloo", "kl_coef": 0, "correction": "truncate"},
    "GRPO": {"algorithm": "grpo", "kl_coef": 0},
    "DPPO": {"algorithm": "dppo"},
}
DRIFT = "train/sampling/kl"
PRECONDITIONS = {
    "drift": Precondition(
        "RLOO's KL from its sampler at the most staleness, in nats a token",
        average(DRIFT, arm="RLOO", staleness=last),
        above=0.1,
    ),
    "tuned": TUNED,
}
CRITERIA = {
    "harm": Criterion(
        "RLOO's test pass@1, with fresh rollouts less at the most staleness",
        gap("pass@1", {"staleness": first}, {"staleness": last}, arm="RLOO", step=last_third),
        above=0,
        matters=0.05,
    )
}
CRITERIA |= {
    name: Criterion(
        f"test pass@1 at the most staleness, under {name} less under RLOO",
        gap("pass@1", name, "RLOO", staleness=last, step=last_third),
        above=0,
        matters=0.05,
    )
    for name in [*ARMS][1:]
}
_ALL = {"names": [*ARMS], "minibatches": 4}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, **_ALL, "lags": [0, 4, 16], "seeds": 5, "steps": 72, "eval_samples": 2, "base": {}},
    "quick": {**QUICK, "names": ["RLOO"], "lags": [0, 1], "base": {"difficulty": 2, "warm_start_steps": 0}},
    "large": {**LARGE, **_ALL, "lags": [0, 4, 16, 64]} | {"base": LARGE_TRACK},
}


def measure(trial: Trial, base: dict[str, Any], names: list[str], lags: list[float], **options: Any) -> pd.DataFrame:
    arms = {(name, lag): {**ARMS[name], "staleness": lag} for name in names for lag in lags}
    model = trial.base_model(task="track", **base)
    return trial.compare_over("staleness", arms, 0, ["pass@1", DRIFT], evaluations=6, model=model, **options)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    values, (ends, curves) = with_rates(values), figure.subplots(1, 2, sharey=True)
    draw_lines(ends, select(values, step=last_third), "staleness", "pass@1", "test pass@1, in the last third")
    draw_curves(curves, select(values, staleness=last), "pass@1", "test pass@1, at the most staleness")
    ends.set(xlabel="age of a rollout, in steps", xticks=values["staleness"].unique())
    ends.legend()
