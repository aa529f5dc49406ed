"""Eleven recipes and REINFORCE without a baseline, at an equal number of samples.

The task is `track`, on which RL teaches the model to write its steps. All start from one warm-started model, and none
has a KL term. Each gets its own learning rate, chosen on validation prompts, and is then run on fresh seeds and scored
on test prompts. A recipe with a ratio makes four updates from a rollout. REINFORCE and RLOO have none, so they take
four times the steps, each with a quarter of the prompts. Every other option is the recipe's default for this task. The
checks are means over the last third of training. Bands and bars are 95% intervals over seeds.

The run is short, so it measures how fast each method starts and not how stable it is.
With rewards of 0 or 1, REINFORCE without a baseline simply imitates its own right answers.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_curves, draw_points, with_rates
from experiments.harness.trial import LARGE, LARGE_TRACK, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import average, best_arm, gap, last, last_third, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "At an equal number of samples, each method learns more than the one whose weakness it repairs."
SOURCE = (
    "Williams (1992); RLOO, arXiv:2402.14740; DAPO, arXiv:2503.14476; GSPO, arXiv:2507.18071; VAPO, arXiv:2504.05118"
)
UNEQUAL = {
    "dapo:prompts": "dynamic sampling draws more, so DAPO is judged where its curve has drawn as many as the others.",
    "dapo:samples": "as for its prompts.",
    "vapo:updates": "a sixth of VAPO's steps go to the critic alone, as in its default run.",
}
PRECONDITIONS = {
    "skill": Precondition("greedy accuracy before RL", average("greedy_accuracy", step=0), below=0.3),
    "headroom": Precondition("the best arm's final pass@1", best_arm("pass@1", step=last), below=0.9),
    "tuned": TUNED,
}
RUNGS = {"reinforce": "no-baseline", "rloo": "reinforce", "dapo": "grpo", "gspo": "grpo", "vapo": "ppo"}
CRITERIA = {
    new: Criterion(
        f"test pass@1 of {new} less that of {old}",
        gap("at_equal_samples", new, old, step=last_third),
        above=0,
        matters=0.05,
    )
    for new, old in RUNGS.items()
}
_ALL = ["no-baseline", "reinforce", "rloo", "reinforce++", "ppo", "vapo", "grpo"]
_ALL += ["dr-grpo", "dapo", "gspo", "cispo", "sapo"]
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "names": _ALL, "steps": 36, "eval_samples": 2, "base": {}},
    "quick": {**QUICK, "names": ["dapo"], "prompts_per_step": 4, "base": {"difficulty": 3, "warm_start_steps": 0}},
    "large": {
        **LARGE,
        "names": _ALL,
        "base": LARGE_TRACK,
    },
}
WITHOUT_RATIO, UPDATES = ("no-baseline", "reinforce", "rloo"), 4


def measure(
    trial: Trial, base: dict[str, Any], names: list[str], steps: int, prompts_per_step: int, **options: Any
) -> pd.DataFrame:
    own: dict[str, dict[str, Any]] = {name: {"kl_coef": 0} for name in ("rloo", "reinforce++", "ppo", "grpo")}
    own |= {"no-baseline": {"algorithm": "reinforce", "baseline": False}, "vapo": {"value_pretrain_steps": steps // 6}}
    several = {"steps": steps, "prompts_per_step": prompts_per_step, "epochs": 1, "minibatches": UPDATES}
    one = {"steps": steps * UPDATES, "prompts_per_step": prompts_per_step // UPDATES}
    arms = {x: {"algorithm": x, **(one if x in WITHOUT_RATIO else several), **own.get(x, {})} for x in names}
    columns = ["pass@1", "greedy_accuracy", "train/sampling/rounds"]
    values = trial.compare(arms, columns, evaluations=6, model=trial.base_model(task="track", **base), **options)
    values["step"] *= np.where(values["arm"].isin(WITHOUT_RATIO), 1, UPDATES)  # Steps become updates.

    def at_equal_samples(run: pd.DataFrame) -> pd.Series:
        drawn = (run["step"].diff() * run["train/sampling/rounds"].fillna(1)).fillna(0).cumsum()
        return pd.Series(np.interp(run["step"], drawn, run["pass@1"]), run.index)

    return values.assign(
        at_equal_samples=pd.concat(at_equal_samples(run) for _, run in values.groupby(["arm", "seed"]))
    )


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(12, 4.8)
    curves, ends = figure.subplots(1, 2, width_ratios=[3, 2])
    draw_curves(curves, values, "at_equal_samples", "pass@1 on test prompts")
    curves.set(xlabel="minibatches sampled")
    figure.legend(*curves.get_legend_handles_labels(), loc="outside lower center", ncols=7, fontsize="small")
    draw_points(ends, with_rates(select(values, step=last_third)), "at_equal_samples", "pass@1 in the last third")
