"""Normalise observations and rewards by running statistics, which a run's state holds and an evaluation only reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rlx.control.algorithm import State
from rlx.control.world import Transition, World

_MAX_DEVIATIONS = 10.0


class ObservationScale(NamedTuple):
    """The mean and variance of each number in all the observations so far."""

    seen: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def start(cls, size: int) -> "ObservationScale":
        return cls(jnp.zeros(()), jnp.zeros(size), jnp.ones(size))

    def add(self, observations: jax.Array) -> "ObservationScale":
        return ObservationScale(*_pooled(*self, observations))

    def apply(self, observation: jax.Array) -> jax.Array:
        return jnp.clip((observation - self.mean) / jnp.sqrt(self.variance + 1e-8), -_MAX_DEVIATIONS, _MAX_DEVIATIONS)


class RewardScale(NamedTuple):
    """The running standard deviation of discounted returns. Dividing rewards by it keeps a critic's targets near 1.

    The mean is tracked but never subtracted: a shift of the rewards would change which policy is best.
    """

    sums: jax.Array  # Discounted, of each copy's episode so far.
    seen: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def start(cls, envs: int) -> "RewardScale":
        return cls(jnp.zeros(envs), *jnp.zeros(3))

    def add(self, rollout: Transition, gamma: float) -> "RewardScale":
        def one_step(sums: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            reward, ended = step
            sums = gamma * sums + reward
            return jnp.where(ended, 0, sums), sums

        sums, new = jax.lax.scan(one_step, self.sums, (rollout.reward.T, rollout.ended.T))
        return RewardScale(sums, *_pooled(self.seen, self.mean, self.variance, new))

    def apply(self, rollout: Transition) -> Transition:
        """Divide the rewards, unless the returns have no spread beyond rounding."""
        spread = jnp.sqrt(self.variance)
        return rollout._replace(reward=rollout.reward / jnp.where(spread > 1e-4 * jnp.abs(self.mean), spread, 1))


def _pooled(seen: jax.Array, mean: jax.Array, variance: jax.Array, new: jax.Array) -> tuple[jax.Array, ...]:
    """Return the count, mean and variance of the earlier samples together with the `new` ones `[A, B, ...]`."""
    count = new.shape[0] * new.shape[1]
    share, gap = count / (seen + count), new.mean((0, 1)) - mean
    return seen + count, mean + share * gap, (1 - share) * (variance + share * gap**2) + share * new.var((0, 1))


def first_scales(world: World, envs: int, observations: bool, rewards: bool) -> State:
    """Return the state's entries for whichever of the two are normalised."""
    scales: State = {"observation_scale": ObservationScale.start(world.observation_size)} if observations else {}
    return scales | ({"reward_scale": RewardScale.start(envs)} if rewards else {})


def updated_scales(state: State, rollout: Transition, gamma: float) -> State:
    """Add a rollout `[envs, steps]` to whichever statistics the state has, and return those entries."""
    scales: State = {}
    if "observation_scale" in state:
        scales["observation_scale"] = state["observation_scale"].add(rollout.observation)
    if "reward_scale" in state:
        scales["reward_scale"] = state["reward_scale"].add(rollout, gamma)
    return scales


def scaled_observation(state: State, observation: jax.Array) -> jax.Array:
    return state["observation_scale"].apply(observation) if "observation_scale" in state else observation


def scaled(state: State, moves: Transition) -> Transition:
    """Return transitions as the networks see them."""
    moves = state["reward_scale"].apply(moves) if "reward_scale" in state else moves
    now, following = (scaled_observation(state, x) for x in (moves.observation, moves.next_observation))
    return moves._replace(observation=now, next_observation=following)
