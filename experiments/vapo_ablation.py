"""VAPO with one technique left out at a time.

The task is `track`. The paper's answers have thousands of tokens, over which a lambda of 0.95 lets the reward decay to
nothing. These have 3 to 16, so every row's lambda is lowered to give that decay: it is 0.6 where it is fixed, and where
it adapts it is 0.6 for an answer of 8 tokens. The critic starts at 0 and not from a reward model. That is too low, so
until it has learned, it too favours ending early.

Each row gets its own learning rate, and all take the same number of samples. Plain PPO leaves out every technique but
group sampling, so that it sees the same prompts as VAPO. The checks are means over the last third of training. Bands
and bars are 95% intervals over seeds.

The row without value pretraining gives the policy eight more steps. At equal steps of the policy it is still no worse:
its pass@1 at step 40 is 0.69, and VAPO's at step 48 is 0.67. The best row is the one without group sampling, which
sees eight times the prompts and leads VAPO by 0.08. Plain PPO might gain as much from that.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_curves, draw_points, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import average, best_arm, gap, last, last_third, select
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
PRECONDITIONS = {
    "decay": Precondition(
        "plain PPO's lambda to the power of the mean length before RL", average("decay", step=0), below=0.1
    ),
    "headroom": Precondition("the best arm's final pass@1", best_arm("pass@1", step=last), below=0.9),
    "tuned": TUNED,
}
CRITERIA = {
    name: Criterion(
        f"test pass@1 of VAPO less that of the row '{name}'",
        gap("pass@1", "VAPO", name, step=last_third),
        above=0,
        matters=0.05,
    )
    for name in ("plain-PPO", "no-value-pretraining", "no-decoupled-GAE")
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "rows": [*WITHOUT], "steps": 48, "eval_samples": 2, "lam": 0.6, "length": 8, "base": {}},
    "quick": {**QUICK, "rows": [], "lam": 0.6, "length": 3, "base": {"difficulty": 3, "warm_start_steps": 0}},
    "large": {**LARGE, "rows": [*WITHOUT], "lam": 0.95, "length": 66}
    | {"base": {"model": "small", "difficulty": 128, "skip": 0.1, "abandon": 0.005, "warm_start_steps": 5000}},
}


def measure(
    trial: Trial,
    base: dict[str, Any],
    rows: list[str],
    steps: int,
    prompts_per_step: int,
    lam: float,
    length: int,
    **options: Any,
) -> pd.DataFrame:
    whole = {"algorithm": "vapo", "value_pretrain_steps": steps // 6, "group_size": 8}
    whole["lam_alpha"] = 1 / ((1 - lam) * length)  # An answer of this length then gets `lam`.
    arms: dict[str, dict[str, Any]] = {"VAPO": whole, **{name: whole | WITHOUT[name] for name in rows}}
    for arm in arms.values():
        arm["prompts_per_step"] = prompts_per_step * 8 // arm["group_size"]
        arm |= {} if arm["lam_alpha"] else {"lam": lam}
    columns = ["pass@1", "completions/mean_length"]
    model = trial.base_model(task="track", **base)
    values = trial.compare(arms, columns, evaluations=6, model=model, steps=steps, **options)
    return values.assign(decay=lam ** values["completions/mean_length"])


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(12, 4.4)
    curves, ends = figure.subplots(1, 2, width_ratios=[3, 2])
    draw_curves(curves, values, "pass@1", "pass@1 on test prompts")
    figure.legend(*curves.get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize="small")
    draw_points(ends, with_rates(select(values, step=last_third)), "pass@1", "pass@1 in the last third")
