"""A frozen goal classifier being exploited, and fresh negatives repairing it.

In `wall-maze` the true return counts the steps spent in the goal cell, and no learner sees it. Both goal classifiers
start alike, from 50 goal examples and the 240 states of a random walk. One is then frozen, and the other goes on taking
the policy's states as negatives. The maps show the first seed's classifier at the end, with the paths of its policy.
Cloning gets 10 demonstrations and never acts while it trains; the arm beside it gets as many, as positives and in its
replay buffer. Other options are the defaults. Bands are 95% intervals over seeds.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from experiments.harness.drawing import draw_lines
from experiments.harness.trial import Trial
from experiments.harness.values import as_rows, gap, last, level, select
from experiments.harness.verdicts import Criterion, Precondition
from rlx.control import ALGORITHMS, ENVIRONMENTS, World

CLAIM = (
    "A policy exploits a frozen goal classifier: it ends where the classifier sees success and there is none. "
    "Taking the policy's own states as negatives repairs that."
)
SOURCE = "VICE, arXiv:1805.11686"
FROZEN, REFRESHED = "frozen classifier", "refreshed classifier"
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "refreshed": Criterion(
        "true return with the refreshed classifier less that with the frozen one",
        gap("return", REFRESHED, FROZEN, step=last),
        above=0,
    ),
    "vice": Criterion(
        "true return with VICE less that with the frozen classifier", gap("return", "VICE", FROZEN, step=last), above=0
    ),
    "convinced": Criterion(
        "the frozen classifier's probability of success where episodes end",
        level("belief", arm=FROZEN, step=last),
        above=0.5,
    ),
    "wrong": Criterion(
        "the share of those episodes that end in the goal", level("in_goal", arm=FROZEN, step=last), below=0.25
    ),
}
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
    FROZEN: ("vice", {"discriminator": "goal-classifier", "frozen": True}),
    REFRESHED: ("vice", {"discriminator": "goal-classifier"}),
    "VICE": ("vice", {}),
    "VICE, demonstrations": ("vice", {"positives": "demonstrations", "seed_replay": True}),
    "cloning": ("bc", {"data_episodes": 10, "random_share": 0.0}),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"arms": [*ARMS], "seeds": 10, "steps": 60, "episodes": 32},
    "quick": {"arms": [FROZEN], "seeds": 1, "steps": 2, "episodes": 2},
}
_TICKS, _PATHS = np.linspace(-2.4, 2.4, 25), 3
_PLACES = np.stack(np.meshgrid(_TICKS, _TICKS, indexing="ij"), -1).reshape(-1, 2)
_WALL, _GOAL = ((-1.5, -0.5), 1, 3), ((0.5, -0.5), 1, 1)


def train(algorithm: Any, world: World, seed: jax.Array, steps: int, episodes: int) -> dict[str, jax.Array]:
    """The true return after each step. At the end: some paths, and the classifier's view of them and of the maze."""
    data_key, start_key, steps_key, episodes_key = jax.random.split(jax.random.PRNGKey(seed), 4)
    world = world.replace(data=algorithm.fixed_data(world, data_key))

    def play(state: Any, keys: jax.Array) -> Any:
        def move(at: Any, key: jax.Array) -> Any:
            return world.step(at, algorithm.act(world, state, at.observation, key), key)[:2]

        return jax.lax.scan(move, world.reset(keys[0]), keys[1:])[1]

    def step(state: Any, key: jax.Array) -> Any:
        state = state | algorithm.step(world, state, key)[0] | {"step": state["step"] + 1}
        return state, jax.vmap(play, (None, 0))(state, jax.random.split(episodes_key, (episodes, world.horizon + 1)))

    start = algorithm.init(world, start_key) | {"step": jnp.int32(0)}
    state, played = jax.lax.scan(step, start, jax.random.split(steps_key, steps))
    paths = played.next_observation[-1]
    found = {"return": played.reward.sum(-1).mean(-1), "in_goal": played.reward[-1, :, -1].mean()}
    if getattr(algorithm, "discriminator", None) == "goal-classifier":
        belief, everywhere = (jnp.exp(algorithm.reward(state, seen)) for seen in (paths[:, -1], _PLACES))
        found |= {"belief": belief.mean(), "map": everywhere, "paths": paths[:_PATHS]}
    return found


def measure(trial: Trial, arms: list[str], steps: int, episodes: int) -> pd.DataFrame:
    """Return a row for each step of each run, and for the first seed each place on a `map` and each `path`."""
    world = World.of(ENVIRONMENTS["wall-maze"]())
    on_seeds = jax.jit(jax.vmap(lambda algorithm, seed: train(algorithm, world, seed, steps, episodes), (None, 0)))

    def runs_of(arm: str) -> pd.DataFrame:
        name, options = ARMS[arm]
        found = jax.device_get(on_seeds(ALGORITHMS[name](**options), np.array(trial.seeds)))
        ends = {"seed": trial.seeds, "step": steps, **{x: found[x] for x in ("in_goal", "belief") if x in found}}
        returns = as_rows(found["return"], "return", seed=trial.seeds, step=range(1, steps + 1))
        parts = [returns.merge(pd.DataFrame(ends), how="left")]
        if "map" in found:
            parts += [pd.DataFrame({"map": found["map"][0], **_coordinates(_PLACES)})]
            parts += [pd.DataFrame({"path": n, **_coordinates(path)}) for n, path in enumerate(found["paths"][0])]
        return pd.concat(parts).assign(arm=arm)

    return pd.concat(trial.kept(arm, functools.partial(runs_of, arm)) for arm in arms)


def _coordinates(places: np.ndarray) -> dict[str, np.ndarray]:
    return {"row": places[:, 0], "column": places[:, 1]}


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(12, 4)
    *maps, curves = figure.subplots(1, 3, width_ratios=[1, 1, 1.5])
    for axes, (arm, rows) in zip(maps, values.dropna(subset="map").groupby("arm", sort=False), strict=False):
        image = axes.pcolormesh(_TICKS, _TICKS, rows["map"].to_numpy().reshape(len(_TICKS), -1), vmin=0, vmax=1)
        axes.add_patch(Rectangle(*_WALL, color="0.75"))
        axes.add_patch(Rectangle(*_GOAL, fill=False, linewidth=2))
        axes.text(1, 0.85, "goal", ha="center", bbox={"color": "white", "pad": 0})
        for _, path in select(values, arm=arm).groupby("path"):
            axes.plot(path["column"], path["row"], "o-", color="#d55e00", linewidth=0.8, markevery=[-1], mec="white")
        axes.set(title=arm, aspect="equal", xticks=[], yticks=[], ylim=(2.5, -2.5))
    figure.colorbar(image, ax=maps, location="bottom", shrink=0.5, label="the classifier's probability of success")
    draw_lines(curves, values.dropna(subset="step"), "step", "return", "true return (steps in the goal, of 30)")
    curves.legend(loc="lower right", bbox_to_anchor=(1, 0.1), fontsize="small", labelspacing=0.2)
