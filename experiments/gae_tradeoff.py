"""GAE's bias, variance and return against lambda.

Left and middle: the lambda-return from the start of `gridworld-traps`, under the uniform policy, whose true value is
known. The critic is half way to the true values from 0. Each seed has its own episodes. Right: TRPO, as in the paper,
with its default options for CartPole-v1. The return is that of its training episodes, averaged over the first 20
iterations, so it measures the speed of learning. CartPole's rewards are dense and free of noise, which favours whole
returns. Bands are 95% intervals over seeds.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_lines
from experiments.harness.trial import Trial
from experiments.harness.values import as_rows, gap
from experiments.harness.verdicts import ByConstruction, Criterion, Precondition
from rlx import kernels
from rlx.control import ENVIRONMENTS, World

CLAIM = "With an imperfect critic, a higher lambda has less bias and more variance, and learning is fastest in between."
SOURCE = "GAE, arXiv:1506.02438, section 3 and Figure 2"
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "above 0": Criterion("the return at lambda 0.95 less at 0", gap("return", {"lam": 0.95}, {"lam": 0}), above=0),
    "below 1": Criterion("the return at lambda 0.95 less at 1", gap("return", {"lam": 0.95}, {"lam": 1}), above=0),
    "bias": ByConstruction("the size of the bias, at lambda 0 less at 1", gap("bias", {"lam": 0}, {"lam": 1}), above=0),
    "variance": ByConstruction("the variance, at lambda 1 less at 0", gap("variance", {"lam": 1}, {"lam": 0}), above=0),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"lambdas": [0, 0.4, 0.7, 0.85, 0.95, 1], "episodes": 4000, "env": "CartPole-v1", "steps": 20, "seeds": 10},
    "quick": {"lambdas": [0, 1], "episodes": 50, "env": "gridworld", "steps": 1, "seeds": 1},
}
GAMMA = 0.99


def errors_of_estimates(lambdas: list[float], episodes: int, seeds: range) -> np.ndarray:
    """`[seeds, lambdas, episodes]`."""
    grid = ENVIRONMENTS["gridworld-traps"]()
    world = World.of(grid)
    true = jax.lax.fori_loop(0, 2000, lambda _, v: grid.backup(v, GAMMA).mean(-1), jnp.zeros(len(grid.first)))

    def move(at: Any, keys: jax.Array) -> Any:
        return world.step(at, world.random_action(keys[0]), keys[1])[:2]

    def episode_errors(key: jax.Array) -> jax.Array:
        _, rollout = jax.lax.scan(move, world.reset(key), jax.random.split(key, (world.horizon, 2)))
        values, onward = (seen @ true / 2 for seen in (rollout.observation, rollout.next_observation))
        ends = {"next_values": onward, "terminated": rollout.terminated, "truncated": rollout.truncated}
        every = jnp.ones(world.horizon, bool)
        returns = [kernels.gae(rollout.reward, values, every, gamma=GAMMA, lam=lam, **ends)[1][0] for lam in lambdas]
        return jnp.stack(returns) - true @ grid.first

    seed_errors = jax.jit(jax.vmap(episode_errors, out_axes=1))
    return np.stack([seed_errors(jax.random.split(jax.random.PRNGKey(seed), episodes)) for seed in seeds])


def measure(trial: Trial, lambdas: list[float], episodes: int, **options: Any) -> pd.DataFrame:
    trained = trial.sweep("trpo", {"trpo": {"algorithm": "trpo"}}, grid={"lam": lambdas}, eval_every=0, **options)
    returns = rlx.results(trained).groupby(["arm", "seed", "lam"], as_index=False)[["return"]].mean()
    errors = errors_of_estimates(lambdas, episodes, trial.seeds)
    estimates = as_rows(np.abs(errors.mean(-1)), "bias", seed=trial.seeds, lam=map(float, lambdas))
    return returns.merge(estimates.assign(variance=errors.var(-1, ddof=1).ravel()))


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(10.5, 3.3)
    labels = {"bias": "size of the bias", "variance": "variance", "return": "TRPO's mean return in training"}
    for axes, (quantity, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        draw_lines(axes, values, "lam", quantity, label)
        axes.set(xlabel="lambda")
