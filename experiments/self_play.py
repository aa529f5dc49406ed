"""Asymmetric self-play in the hallway.

The solver must go from one of 25 places to another and stop there, within 30 steps. Its success is computed exactly
over all 625 tasks, and bands are 95% intervals over runs. Self-play is in reverse mode, and never sees those tasks.
Every arm has the paper's learning rate and batch. The count bonus takes the weight that did best after an eighth of the
episodes, on other seeds. REINFORCE too is near 1 by the end, so ending level says less here than in the paper.

Two things that the paper leaves open were settled after a shorter trial on other seeds. Gradients are summed over a
batch. And each player has 30 steps of its own, as the paper's random proposer must. Its Algorithm 1 instead gives the
two one limit between them, under which no task longer than 14 moves can be both set and solved. That is
`--shared-time`, and is shown as well: it would fail both of the checks on self-play.
"""

import functools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_lines
from experiments.harness.many_runs import curves
from experiments.harness.trial import Trial
from experiments.harness.values import as_rows, gap, last
from experiments.harness.verdicts import Criterion, Precondition
from rlx.control import ALGORITHMS, ENVIRONMENTS, World

CLAIM = (
    "Where each player has its own time limit, unlike the paper's Algorithm 1, self-play learns the hallway faster "
    "than REINFORCE, as does a count bonus, and the two end level. A random proposer ends up worse than none."
)
SOURCE = "Asymmetric self-play, arXiv:1703.05407, Figure 2 (left)"
UNEQUAL = {"count bonus:tuning": "its weight is the best of eleven, and no other arm is tuned."}


def early(episodes: pd.Series) -> pd.Series:
    return episodes == episodes.max() // 8


PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "faster": Criterion(
        "success after an eighth of the episodes, self-play less REINFORCE",
        gap("success", "self-play", "REINFORCE", episodes=early),
        above=0,
    ),
    "bonus": Criterion(
        "success after an eighth of the episodes, the count bonus less REINFORCE",
        gap("success", "count bonus", "REINFORCE", episodes=early),
        above=0,
    ),
    "level": Criterion(
        "final success, self-play less the count bonus",
        gap("success", "self-play", "count bonus", episodes=last),
        above=-0.03,
        below=0.03,
    ),
    "random": Criterion(
        "final success, the random proposer less REINFORCE",
        gap("success", "random proposer", "REINFORCE", episodes=last),
        below=0,
    ),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {
        "episodes": 1_600_000,
        "points": 40,
        "seeds": 10,
        "pilot_seeds": 3,
        "bonuses": [n / 10 for n in range(11)],
    },
    "quick": {"episodes": 1280, "points": 8, "seeds": 3, "pilot_seeds": 1, "bonuses": [1.0]},
}
ARMS: dict[str, dict[str, Any]] = {
    "self-play": {},
    "REINFORCE": {"proposer": "none"},
    "count bonus": {"proposer": "none"},
    "random proposer": {"proposer": "random"},
    "self-play, one limit for both": {"shared_time": True},
}
BATCH = 16


def measure(trial: Trial, episodes: int, points: int, bonuses: list[float]) -> pd.DataFrame:
    world = World.of(ENVIRONMENTS["hallway"]())
    sizes = {"batch_episodes": BATCH, "updates_per_step": episodes // points // BATCH}

    def success(settings: list[dict[str, Any]], seeds: range, steps: int) -> np.ndarray:
        algorithms = [ALGORITHMS["self-play"](**sizes, **setting) for setting in settings]
        return curves(algorithms, world, seeds, steps, lambda run, state: run.expected_success(world, state))

    def runs_of(arm: str) -> pd.DataFrame:
        setting = ARMS[arm]
        if arm == "count bonus":
            tried = [setting | {"count_bonus": bonus} for bonus in bonuses]
            setting = tried[success(tried, trial.pilot_seeds, points // 8)[..., -1].mean(-1).argmax()]
        found, along = success([setting], trial.seeds, points), range(0, episodes + 1, episodes // points)
        rows = as_rows(found, "success", arm=[arm], seed=trial.seeds, episodes=along)
        return rows.assign(bonus=setting.get("count_bonus", 0))

    return pd.concat(trial.kept(arm, functools.partial(runs_of, arm)) for arm in ARMS)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(7.5, 4.2)
    axes, names = figure.subplots(), {"count bonus": f"count bonus (weight {values['bonus'].max():g})"}
    draw_lines(axes, values.replace({"arm": names}).assign(x=values["episodes"] / 1e6), "x", "success", "success")
    axes.set(xlabel="training episodes (millions)", ylabel="success on a random start and goal", ylim=(0, 1.02))
    axes.legend(loc="lower right")
