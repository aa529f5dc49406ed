"""VAPO with one technique left out at a time.

The task is sorting, whose answers vary in length. Each row gets its own learning rate, and all take the same number of
samples. Plain PPO leaves out every technique but group sampling, so that it sees the same prompts as VAPO. The critic
starts at 0 and not from a reward model, whose bias value pretraining is there to remove. Bands and bars are 95%
intervals over seeds.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_curves, draw_points, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import average, gap, last, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "VAPO learns more than plain PPO, and less without value pretraining or decoupled GAE, which matter most."
SOURCE = "VAPO, arXiv:2504.05118, Table 1"
TECHNIQUES: dict[str, dict[str, Any]] = {
    "no-value-pretraining": {"value_pretrain_steps": 0},
    "no-decoupled-GAE": {"decoupled_gae": False},
    "no-length-adaptive-GAE": {"lam_alpha": 0},
    "no-clip-higher": {"clip_high": 0.2},
    "no-token-level-loss": {"token_level_loss": False},
    "no-positive-examples": {"positive_coef": 0},
}
WITHOUT = TECHNIQUES | {"no-group-sampling": {"group_size": 1}}
WITHOUT["plain-PPO"] = {name: x for off in TECHNIQUES.values() for name, x in off.items()}
UNEQUAL = {
    "no-group-sampling:prompts": "with one answer to a prompt, as many samples take eight times the prompts.",
    "no-value-pretraining:updates": "the sixth of the steps that the others give to the critic alone go to the policy.",
    "plain-PPO:updates": "it has no value pretraining either.",
}
_LENGTH = average("completions/mean_length", arm="VAPO", step=0)
PRECONDITIONS = {
    "decay": Precondition(
        "plain PPO's lambda, 0.95, to the power of the mean length before RL",
        lambda values: 0.95 ** _LENGTH(values),
        below=0.1,
    ),
    "tuned": TUNED,
}
CRITERIA = {
    name: Criterion(
        f"test pass@1 of VAPO less that of the row '{name}'", gap("pass@1", "VAPO", name, step=last), above=0
    )
    for name in ("plain-PPO", "no-value-pretraining", "no-decoupled-GAE")
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "rows": [*WITHOUT], "steps": 48, "base": {"model": "tiny", "task": "sort", "difficulty": 10}},
    "quick": {**QUICK, "rows": [], "base": {"task": "sort", "difficulty": 2, "warm_start_steps": 0}},
    "large": {**LARGE, "rows": [*WITHOUT], "base": {"model": "small", "task": "sort", "difficulty": 64}},
}


def measure(
    trial: Trial, base: dict[str, Any], rows: list[str], steps: int, prompts_per_step: int, **options: Any
) -> pd.DataFrame:
    whole = {"algorithm": "vapo", "value_pretrain_steps": steps // 6, "group_size": 8}
    arms: dict[str, dict[str, Any]] = {"VAPO": whole, **{name: whole | WITHOUT[name] for name in rows}}
    for arm in arms.values():
        arm["prompts_per_step"] = prompts_per_step * 8 // arm["group_size"]
    columns = ["pass@1", "completions/mean_length"]
    return trial.compare(arms, columns, evaluations=6, model=trial.base_model(**base), steps=steps, **options)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(12, 4.4)
    curves, ends = figure.subplots(1, 2, width_ratios=[3, 2])
    draw_curves(curves, values, "pass@1", "pass@1 on test prompts")
    figure.legend(*curves.get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize="small")
    draw_points(ends, with_rates(select(values, step=last)), "pass@1", "final pass@1 on test prompts")
