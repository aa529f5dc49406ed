"""Distinct advantage groups under GRPO and GDPO.

Every way to give a group of completions binary rewards is enumerated, and two groups count as one if their sorted
advantages agree. GRPO normalises the sum of the rewards, and GDPO sums the normalised rewards. The paper's Figure 3
plots such counts, but its values were not available for comparison and it may count differently: only Figure 2's two
numbers and the trends are checked. Dropping GRPO's division by the standard deviation also keeps more groups apart,
and is shown for comparison.
"""

import itertools

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.trial import Trial
from experiments.harness.values import Measure, average, exact
from experiments.harness.verdicts import Identity, Precondition
from rlx.kernels import decoupled_normalize, group_normalize

CLAIM = (
    "GRPO collapses different combinations of rewards into the same advantages. GDPO keeps more of them distinct "
    "(3 against 2, with two rewards and two completions), and its lead grows with the group and the number of rewards."
)
SOURCE = "GDPO, arXiv:2601.05242, Figures 2 and 3"
HELD = {"rewards": 2, "group_size": 4}  # While the other varies, as in the paper.


def example(method: str) -> Measure:
    return exact(average(method, rewards=2, group_size=2))


def least_growth(held: str) -> Measure:
    return exact(lambda values: (values["GDPO"] - values["GRPO"])[values[held] == HELD[held]].diff().min())


PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "gdpo_example": Identity("GDPO's count with two rewards and two completions", example("GDPO"), above=2, below=4),
    "grpo_example": Identity("GRPO's count with two rewards and two completions", example("GRPO"), above=1, below=3),
    "group_size": Identity(
        "least growth of GDPO's lead over GRPO from one group size to the next", least_growth("rewards"), above=0
    ),
    "rewards": Identity(
        "least growth of GDPO's lead over GRPO from one reward count to the next", least_growth("group_size"), above=0
    ),
}
SETTINGS = {"quick": {"largest_group": 4, "most_rewards": 2}, "full": {"largest_group": 16, "most_rewards": 5}}


@jax.jit
def advantages(rewards: jax.Array) -> dict[str, jax.Array]:
    """`[groups, G, K] -> [groups, G]`. GDPO's batch step scales all groups alike, so it changes no count."""
    return {
        "GDPO": decoupled_normalize(rewards, ddof=1, eps=0),
        "GRPO": group_normalize(rewards.sum(axis=-1), ddof=1, eps=0),
        "GRPO, no std": group_normalize(rewards.sum(axis=-1), scale=False),
    }


def distinct(groups: jax.Array) -> int:
    # Rounding would part two float32 copies of one number that fall either side of a digit. Split at gaps instead.
    values = np.unique(groups)
    starts = values[1:][np.diff(values) > 1e-5]
    return len(np.unique(np.sort(np.searchsorted(starts, groups, side="right")), axis=0))


def counts(rewards: int, group_size: int) -> dict[str, int]:
    outcomes = itertools.product((0, 1), repeat=rewards)
    groups = np.array(list(itertools.combinations_with_replacement(outcomes, group_size)))
    return {method: distinct(found) for method, found in advantages(groups).items()}


def measure(trial: Trial, largest_group: int, most_rewards: int) -> pd.DataFrame:
    sizes = {(HELD["rewards"], group_size) for group_size in range(2, largest_group + 1)}
    sizes |= {(rewards, HELD["group_size"]) for rewards in range(1, most_rewards + 1)}
    return pd.DataFrame([{"rewards": k, "group_size": g, **counts(k, g)} for k, g in sorted(sizes)])


def draw(figure: Figure, values: pd.DataFrame) -> None:
    left, right = figure.subplots(1, 2)
    for axes, varied, held in ((left, "group_size", "rewards"), (right, "rewards", "group_size")):
        rows = values[values[held] == HELD[held]]
        for method, style in (("GDPO", "o-"), ("GRPO", "s-"), ("GRPO, no std", "^--")):
            axes.plot(rows[varied], rows[method], style, label=method)
        axes.set(ylabel="distinct advantage groups", ylim=(0, None))
        axes.locator_params(integer=True)
    left.set(title=f"{HELD['rewards']} binary rewards", xlabel="group size (completions)")
    right.set(title=f"groups of {HELD['group_size']} completions", xlabel="number of binary rewards")
    left.legend()
