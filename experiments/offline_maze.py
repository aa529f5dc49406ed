"""Offline RL on data of mixed quality, and naive Q-learning's overestimate.

The data is 100 episodes in a U-maze, some by an exact expert and the rest at random. The goal pays 10, a quarter of the
moves are random, and the discount is 0.9. Methods that share a seed share their data, and each has its default options.
None acts while it learns, but for RECAP's two rounds, which add 64 episodes, 16 of them with corrections. On the right,
the expert's episodes alone leave most actions untried, and those are what Q-learning's maximum finds.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_lines, over_seeds
from experiments.harness.trial import Trial
from experiments.harness.values import gap, last, level, select
from experiments.harness.verdicts import Criterion, Precondition
from rlx.control import ENVIRONMENTS

CLAIM = (
    "From one good episode among 99 random ones, AWR, AWAC, IQL and RECAP each learn a better policy than cloning. "
    "On narrow data Q-learning expects more than any policy can earn, and more than IQL expects."
)
SOURCE = "IQL and its U-maze, arXiv:2110.06169; AWR, arXiv:1910.00177; AWAC, arXiv:2006.09359; RECAP, arXiv:2511.14759"
UNEQUAL = {"recap:updates": "RECAP is judged after its offline round, which has a third of the others' updates."}
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    name: Criterion(
        f"return with one expert episode, {name} offline less bc", gap("return", name, "bc", expert_episodes=1), above=0
    )
    for name in ("awr", "awac", "iql", "recap")
}
CRITERIA |= {
    "impossible": Criterion(
        "with only expert episodes, naive-q's estimate less the optimal value",
        level("excess", arm="naive-q", expert_episodes=last),
        above=0,
    ),
    "avoided": Criterion(
        "with only expert episodes, naive-q's estimate less iql's",
        gap("estimated_return", "naive-q", "iql", expert_episodes=last),
        above=0,
    ),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {
        "steps": {"bc": 30, "awr": 30, "awac": 30, "iql": 30, "recap": 3, "naive-q": 30},
        "expert_episodes": [1, 10, 100],
        "seeds": 20,
    },
    "quick": {"steps": {"naive-q": 1}, "expert_episodes": [100], "seeds": 1},
}
EPISODES, GAMMA = 100, 0.9
QUANTITIES = ["return", "estimated_return", "discounted_return"]


def optimal_value() -> float:
    maze = ENVIRONMENTS["u-maze"]()
    values = np.zeros(len(maze.first))
    for _ in range(200):
        values = maze.backup(values, GAMMA).max(-1)
    return float(values @ maze.first)


def measure(trial: Trial, steps: dict[str, int], expert_episodes: list[int]) -> pd.DataFrame:
    arms = {
        name: {"algorithm": name, "steps": n, "eval_every": 1 if name == "recap" else n} for name, n in steps.items()
    }
    grid = {"random_share": [round(1 - n / EPISODES, 2) for n in expert_episodes]}
    rows = rlx.results(trial.sweep("methods", arms, grid=grid))
    at_end = rows[rows["step"] == rows["arm"].map(steps)].replace({"arm": {"recap": "recap, after its rounds"}})
    runs = pd.concat([at_end, rows[(rows["arm"] == "recap") & (rows["step"] == 1)]])
    shares = runs.get("random_share", grid["random_share"][0])
    runs = runs.assign(
        expert_episodes=np.rint((1 - shares) * EPISODES).astype(int), **{x: runs[f"eval/{x}"] for x in QUANTITIES}
    ).sort_values("expert_episodes", kind="stable")
    values = runs[["arm", "expert_episodes", "seed", *QUANTITIES]]
    return values.assign(excess=values["estimated_return"] - optimal_value())


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(11, 4)
    left, right = figure.subplots(1, 2)
    draw_lines(left, values, "expert_episodes", "return", "return (10 x the share of successes)")
    left.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, fontsize="small")
    for name in [name for name in ("naive-q", "iql") if name in set(values["arm"])]:
        colour = next(line.get_color() for line in left.lines if line.get_label() == name)
        for quantity, style, verb in (("estimated_return", "o-", "expects"), ("discounted_return", "x:", "earns")):
            rows = over_seeds(select(values, arm=name), "expert_episodes", quantity)
            right.plot(rows.index, rows["value"], style, color=colour, label=f"{name} {verb}")
            right.fill_between(rows.index, rows["low"], rows["high"], color=colour, alpha=0.15, lw=0)
    right.axhline(optimal_value(), color="grey", linewidth=1, label="the most that any policy earns")
    right.set(ylabel="discounted return from the start")
    right.legend(loc="upper left", fontsize="small")
    left.set(ylim=(-0.5, 10.5))
    for axes in (left, right):
        axes.set(xscale="log", xlabel="expert episodes among 100 (bands: 95% intervals over seeds)")
        axes.set_xticks(ticks := values["expert_episodes"].unique(), map(str, ticks))
