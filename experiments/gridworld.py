"""Values and policies on two grids.

Entering the goal G pays 1, entering a trap X costs 1, and both end the episode. Any other step costs 0.04, and the
discount is 0.99. Arrows mark every action that is best under the values shown: for one who must go on at random, that
is often a trap. Q-learning has 500 episodes from the start S and no model. Its panels are of the first seed, and its
check is over all seeds. It learns the values along its path, and leaves the states that it seldom visits unsettled.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.many_runs import curves
from experiments.harness.trial import Trial
from experiments.harness.values import Measure, exact, level, select
from experiments.harness.verdicts import Identity, Precondition
from rlx.control import ALGORITHMS, ENVIRONMENTS, World

CLAIM = (
    "Sweeps of the Bellman equation reach the exact values of the uniform policy and of the optimal one. "
    "Q-learning finds a shortest path with no model."
)
SOURCE = "Sutton and Barto, Reinforcement Learning: An Introduction, sections 4.1, 4.4 and 6.5"


def largest_error(method: str) -> Measure:
    return exact(lambda values: (values["value"] - values["solved"])[values["method"] == method].abs().max())


PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "evaluation": Identity(
        "largest error of policy evaluation, against a linear solve",
        largest_error("policy evaluation (uniform)"),
        below=1e-4,
    ),
    "iteration": Identity(
        "largest error of value iteration, against a linear solve for its policy",
        largest_error("value iteration"),
        below=1e-4,
    ),
    "optimal": Identity(
        "most moves from start to goal under value iteration's policy, where 6 is least",
        exact(lambda values: select(values, method="value iteration")["moves"].max()),
        below=7,
    ),
    # Q-learning is proved to converge on a table, so this checks the code as the others do.
    "q_learning": Identity(
        "share of Q-learning's runs whose greedy path has 6 moves, over both grids",
        level("is_shortest", method="Q-learning"),
        above=0.95,
    ),
}
SETTINGS = {"full": {"seeds": 100, "episodes": 500}, "quick": {"seeds": 3, "episodes": 20}}
GRIDS, GAMMA = ("gridworld", "gridworld-traps"), 0.99
ARROWS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}  # In the order of the actions.


def solved(grid: Any, policy: np.ndarray) -> np.ndarray:
    """V = (I - gamma P)^-1 r."""
    moves = policy[..., None] * grid.transitions * ~grid.terminal[:, None, None]
    return np.linalg.solve(np.eye(len(policy)) - GAMMA * moves.sum(1), (moves * grid.rewards).sum((1, 2)))


def moves_to_goal(grid: Any, q: np.ndarray) -> int:
    """The time limit, if the greedy path never arrives."""
    state = grid.first.argmax()
    for moves in range(grid.horizon):
        if grid.terminal[state]:
            return moves if grid.goals[state] else grid.horizon
        state = grid.transitions[state, q[state].argmax()].argmax()
    return grid.horizon


def last_tables(name: str, world: World, seeds: range, steps: int, **options: Any) -> np.ndarray:
    algorithm = ALGORITHMS[name](**options | {"gamma": GAMMA})
    return curves([algorithm], world, seeds, steps, lambda _, state: state["params"])[0, :, -1]


def measure(trial: Trial, episodes: int) -> pd.DataFrame:
    """Return a row for each cell of each panel, and one for each of Q-learning's runs."""
    parts: list[dict[str, Any]] = []
    for name in GRIDS:
        grid = ENVIRONMENTS[name]()
        world = World.of(grid)
        cells = {"grid": name, "row": grid.cells[:, 0], "column": grid.cells[:, 1], "sign": list("".join(grid.layout))}
        for method, policy in (("policy evaluation (uniform)", "uniform"), ("value iteration", "optimal")):
            values = last_tables("value-iteration", world, range(1), 100, policy=policy)[0]
            q = np.asarray(grid.backup(values, GAMMA))
            actions = np.full(q.shape, 1 / 4) if policy == "uniform" else np.eye(4)[q.argmax(-1)]
            checked = {"solved": solved(grid, actions), "moves": moves_to_goal(grid, q)}
            parts.append({**cells, "method": method, "value": values, **dict(zip(ARROWS, q.T, strict=True)), **checked})
        learned = last_tables("q-learning", world, trial.seeds, episodes)
        q, is_shortest = learned[0], [int(moves_to_goal(grid, q) == 6) for q in learned]
        parts.append({**cells, "method": "Q-learning", "value": q.max(-1), **dict(zip(ARROWS, q.T, strict=True))})
        parts.append({"grid": name, "method": "Q-learning", "seed": trial.seeds, "is_shortest": is_shortest})
    return pd.concat(map(pd.DataFrame, parts))


def draw(figure: Figure, table: pd.DataFrame) -> None:
    table = table.dropna(subset="row")
    figure.set_size_inches(10.5, 6.8)
    panels = figure.subplots(2, 3)
    for axes, ((grid, method), cells) in zip(panels.flat, table.groupby(["grid", "method"], sort=False), strict=True):
        values = cells["value"].mask(cells["sign"].isin(["G", "X"])).to_numpy().reshape(4, 4)
        image = axes.imshow(values, cmap="RdBu", vmin=-1.5, vmax=1.5, alpha=0.6)
        axes.set(title=method, ylabel=grid if axes in panels[:, 0] else None, xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
        cell: Any
        for cell in cells.itertuples():
            if cell.sign in "GX":
                axes.text(cell.column, cell.row, cell.sign, ha="center", va="center", size=18)
                continue
            axes.text(cell.column, cell.row, f"{cell.value:.2f}", ha="center", va="center")
            axes.text(cell.column - 0.42, cell.row - 0.26, cell.sign.strip("."), weight="bold")
            q = np.array([getattr(cell, action) for action in ARROWS])
            for right, down in np.array([*ARROWS.values()])[q > q.max() - 1e-5]:
                axes.arrow(
                    cell.column + 0.3 * right, cell.row + 0.3 * down, right / 20, down / 20, head_width=0.08, color="k"
                )
    figure.colorbar(image, ax=panels, label="value", shrink=0.7)
