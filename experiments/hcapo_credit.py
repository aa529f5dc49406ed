"""HCAPO against GRPO on key-and-door, and against itself with the hindsight ratio fixed at 1.

The discount alone gives later turns more credit, so the third arm is the control for hindsight. The corridor has ten
cells. The model is tiny, and half of its warm start had the outcome in the prompt. Each arm gets its own learning rate,
and all one KL term. Success and turns are judged by their means over the evaluations after the start.
The first model's greedy play already succeeds, and its samples copy the random actions of the demonstrations. So this
measures how fast RL removes useless turns, and not whether it finds a new skill. A first setting, of 16 steps on other
seeds, left no headroom and so tested nothing.

Credit is the advantage that each arm would give at the first step, in episodes that succeed, less that episode's mean.
It is measured on five of the seeds. Key turns take the key or open the door. Useless ones sing or wait. The ratio also
marks down whatever the policy finds unlikely anyway, so one check rescores with the outcome left out.
"""

import dataclasses
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_curves, draw_points, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import Measure, after, best_arm, gap, last
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "Hindsight gives key turns more credit than useless ones, and HCAPO then succeeds more often, in fewer turns."
SOURCE = "HCAPO, arXiv:2603.08754"
PRECONDITIONS = {
    "headroom": Precondition("the best arm's final test success", best_arm("pass@1", step=last), below=0.9),
    "tuned": TUNED,
}
_TRAINED, _SEEDS_FOR_CREDIT = after(0), 5


def with_credit(values: pd.DataFrame) -> pd.DataFrame:
    return values[(values["step"] == 0) & (values["seed"] < values["seed"].min() + _SEEDS_FOR_CREDIT)]


def more_credit_than(other: str) -> Measure:
    return lambda values: gap("credit", "HCAPO", other)(with_credit(values))


CRITERIA = {
    "success": Criterion(
        "mean test success under HCAPO less under GRPO",
        gap("pass@1", "HCAPO", "GRPO", step=_TRAINED),
        above=0,
        matters=0.05,
    ),
    "turns": Criterion(
        "mean turns in a test episode under HCAPO less under GRPO",
        gap("episodes/mean_turns", "HCAPO", "GRPO", step=_TRAINED),
        below=0,
        matters=1,
    ),
    "credit": Criterion(
        "credit of key turns over useless ones, under HCAPO less with its ratio at 1",
        more_credit_than("HCAPO-ratio-1"),
        above=0,
    ),
    "outcome": Criterion(
        "that credit under HCAPO less when it rescores without the outcome", more_credit_than("no-outcome"), above=0
    ),
    "hindsight": Criterion(
        "mean test success under HCAPO less with its ratio at 1",
        gap("pass@1", "HCAPO", "HCAPO-ratio-1", step=_TRAINED),
        above=0,
        matters=0.05,
    ),
}
ARMS: dict[str, dict[str, Any]] = {
    "GRPO": {"algorithm": "grpo"},
    "HCAPO": {"algorithm": "hcapo"},
    "HCAPO-ratio-1": {"algorithm": "hcapo", "hindsight_clip": 0},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "names": [*ARMS], "rates": [1e-4, 3e-4, 1e-3], "seeds": 10, "steps": 8, "eval_samples": 2}
    | {"base": {"task": "key-door", "difficulty": 10}},
    "quick": {**QUICK, "names": ["HCAPO"], "base": {"task": "key-door", "max_turns": 2, "warm_start_steps": 0}},
    "large": {**LARGE, "names": [*ARMS], "base": {"model": "small", "task": "key-door", "difficulty": 10}},
}
RESULTS = {"pass@1": "test success", "episodes/mean_turns": "turns in a test episode"}


def key_over_useless(turns: pd.DataFrame) -> float:
    won = turns[turns["success"]]
    credit = won["advantage"] - won.groupby("episode")["advantage"].transform("mean")
    holds_key = won["observation"].str.endswith("k")
    is_key = (holds_key & (holds_key.groupby(won["episode"]).cumsum() == 1)) | (won["observation"] == "in")
    return credit[is_key].mean() - credit[won["action"].isin(["S", "W"])].mean()


def measure(
    trial: Trial, base: dict[str, Any], names: list[str], prompts_per_step: int, **options: Any
) -> pd.DataFrame:
    arms = {name: ARMS[name] for name in names}
    shared = {"model": trial.base_model(**base), "kl_coef": 0.01, "prompts_per_step": prompts_per_step}
    values = trial.compare(arms, [*RESULTS], evaluations=4, **shared, **options)
    arms |= {"no-outcome": {"algorithm": "hcapo", "hindsight_template": "{prompt}"}} if len(arms) > 1 else {}
    fewer = dataclasses.replace(trial, seeds=trial.seeds[:_SEEDS_FOR_CREDIT])
    untrained = fewer.sweep("credit", arms, **shared, steps=0, eval_prompts=1, runs_per_batch=1)
    runs = untrained.results
    credit = [key_over_useless(rlx.credit(untrained.path / run)) for run in runs["run"]]
    return values.merge(runs[["arm", "seed"]].assign(step=0, credit=credit), how="outer")


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(12, 3.6)
    *curves, credit = figure.subplots(1, 3)
    for axes, (column, label) in zip(curves, RESULTS.items(), strict=True):
        draw_curves(axes, with_rates(values.dropna(subset="lr")), column, label)
    curves[0].legend(loc="upper left")
    draw_points(credit, with_credit(values), "credit", "credit: key turns less useless ones")
