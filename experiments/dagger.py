"""DAgger against cloning, at equal numbers of labels.

The task is a winding corridor in which a tenth of the moves are random, and the policy sees its coordinates. Each round
adds 80 labels and 200 updates. Cloning is the same program with the expert always driving, so the two differ only in
which states are labelled. Returns are exact, from the environment's table. The small network is meant to go on
making mistakes, and the default one to fit the labels. The two sizes and the criteria were chosen on other seeds.
"""

import functools
from typing import Any

import jax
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
    "A learner that makes mistakes does better with labels on its own states than with as many on the expert's. "
    "One that fits every label ends level with cloning."
)
SOURCE = (
    "DAgger, arXiv:1011.0686, whose bounds grow with the learner's error a step. The second sentence is our inference"
)
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "small": Criterion(
        "the small network's return, averaged over rounds, DAgger less cloning",
        gap("return", "DAgger", "cloning", network="small"),
        above=0,
    ),
    "default": Criterion(
        "the default network's last return, DAgger less cloning",
        gap("return", "DAgger", "cloning", network="default", labels=last),
        above=-1,
        below=1,
    ),
}
NETWORKS: dict[str, dict[str, Any]] = {"small": {"hidden": (16,), "lr": 1e-2}, "default": {}}
TITLES = {"small": "one layer of 16", "default": "two layers of 64"}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"networks": [*NETWORKS], "seeds": 160, "rounds": 20},
    "quick": {"networks": ["small"], "seeds": 3, "rounds": 2},
}
EXPERT_DECAYS, LABELS_A_ROUND = {"DAgger": 0.0, "cloning": 1.0}, 80


def learning_curves(network: str, seeds: range, rounds: int) -> pd.DataFrame:
    corridor = ENVIRONMENTS["slippery-corridor"]()
    world = World.of(corridor)

    def exact_return(algorithm: Any, state: Any) -> jax.Array:
        actions = jax.vmap(lambda seen: algorithm.act(world, state, seen, None))(corridor.observations)
        return corridor.expected_return(jax.nn.one_hot(actions, world.action_size))

    options = {**NETWORKS[network], "rollout_steps": LABELS_A_ROUND, "replay_transitions": LABELS_A_ROUND * rounds}
    arms = [ALGORITHMS["dagger"](**options | {"expert_decay": decay}) for decay in EXPERT_DECAYS.values()]
    returns = curves(arms, world, seeds, rounds, exact_return)[..., 1:]
    return as_rows(returns, "return", arm=EXPERT_DECAYS, seed=seeds, labels=LABELS_A_ROUND * np.arange(1, rounds + 1))


def measure(trial: Trial, networks: list[str], rounds: int) -> pd.DataFrame:
    return pd.concat(
        trial.kept(x, functools.partial(learning_curves, x, trial.seeds, rounds)).assign(network=x) for x in networks
    )


def draw(figure: Figure, values: pd.DataFrame) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (network, rows) in zip(panels, values.groupby("network", sort=False), strict=False):
        draw_lines(axes, rows, "labels", "return", "return (minus the steps to the goal)")
        axes.set(title=TITLES[str(network)], xlabel="expert labels (bands: 95% intervals over seeds)")
    panels[0].legend(loc="lower right")
