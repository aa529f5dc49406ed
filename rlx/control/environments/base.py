"""The base classes of environments. They have gymnax's interface without gymnax, which holds JAX's version back."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlx.errors import require_extra


class Discrete(NamedTuple):
    """A space of `n` actions, which are the whole numbers from 0 to `n - 1`."""

    n: int


class Box(NamedTuple):
    """A space of real arrays of this `shape`. `low` and `high` are numbers, or arrays that broadcast to it."""

    low: Any
    high: Any
    shape: tuple[int, ...]


class Limit(NamedTuple):
    """The `params` of an Environment, which hold only its time limit."""

    max_steps_in_episode: int


class Timed(NamedTuple):
    """An Environment's own state, with the number of steps that its episode has taken."""

    state: Any
    time: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Environment:
    """An environment in JAX. Write `start`, `move` and `observe` as pure functions of one episode's state.

    Make one as `MyEnvironment(actions, horizon)`, where `actions` is its action space and `horizon` is the largest
    number of steps in an episode. This class adds the time limit, the resets and the rest of gymnax's interface.
    """

    actions: Discrete | Box
    horizon: int

    def start(self, key: jax.Array) -> Any:
        """Return an episode's first state. It is any pytree of arrays, whose shapes and dtypes never change."""
        raise NotImplementedError

    def move(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array, jax.Array, dict[str, Any]]:
        """Apply an action, and return `(next_state, reward, terminated, info)`.

        `action` is a scalar index for `Discrete`. For a `Box` it has the box's shape, and is clipped to its bounds.
        `reward` and `terminated` are scalars. If the dict `info` has a scalar "success", evaluations report it.
        """
        raise NotImplementedError

    def observe(self, state: Any) -> jax.Array:
        """Return what the agent sees of a state: an array, or a dict or tuple of arrays, which rlx flattens."""
        raise NotImplementedError

    @property
    def default_params(self) -> Limit:
        return Limit(self.horizon)

    def action_space(self, params: Limit | None = None) -> Discrete | Box:
        return self.actions

    def reset(self, key: jax.Array, params: Limit | None = None) -> tuple[jax.Array, Timed]:
        """Start an episode, and return `(observation, state)` as gymnax does."""
        state = self.start(key)
        return self.observe(state), Timed(state, jnp.int32(0))

    def step(self, key: jax.Array, timed: Timed, action: jax.Array, params: Limit | None = None) -> tuple[Any, ...]:
        """Return `(observation, state, reward, terminated, truncated, info)` as gymnax does, resetting at an end."""
        move_key, reset_key = jax.random.split(key)
        state, reward, terminated, info = self.move(move_key, timed.state, action)
        moved = (self.observe(state), Timed(state, timed.time + 1))
        truncated = timed.time + 1 >= (params or self.default_params).max_steps_in_episode
        after = jax.tree.map(lambda new, old: jnp.where(terminated | truncated, new, old), self.reset(reset_key), moved)
        return *after, reward, terminated, truncated, {**info, "final_observation": moved[0]}


def gymnax_factory(name: str) -> Callable[[], Any]:
    """Return a function that makes one of gymnax's problems, and imports gymnax only then."""

    def make() -> Any:
        require_extra("control", "gymnax", name)
        import gymnax

        return gymnax.make(name)

    return make


@dataclasses.dataclass(frozen=True, eq=False)
class FiniteMDP(Environment):
    """An environment given by tables, so that its exact values can be computed. A state is an index below S."""

    first: np.ndarray  # [S]: the probability of starting there.
    transitions: np.ndarray  # [S, A, S]
    rewards: np.ndarray  # [S, A, S]
    terminal: np.ndarray  # [S]
    goals: np.ndarray  # [S]: entering one is a success.
    observations: np.ndarray  # [S, size]

    @property
    def is_fully_observed(self) -> bool:
        return len(np.unique(self.observations, axis=0)) == len(self.observations)

    def start(self, key: jax.Array) -> jax.Array:
        return _draw(key, jnp.asarray(self.first))

    def move(self, key: jax.Array, state: jax.Array, action: jax.Array) -> Any:
        reached = _draw(key, jnp.asarray(self.transitions)[state, action])
        reward = jnp.asarray(self.rewards)[state, action, reached]
        return reached, reward, jnp.asarray(self.terminal)[reached], {"success": jnp.asarray(self.goals)[reached]}

    def observe(self, state: jax.Array) -> jax.Array:
        return jnp.asarray(self.observations)[state]

    def backup(self, values: jax.Array, gamma: float) -> jax.Array:
        """Compute Q `[S, A]` from V `[S]` by the Bellman equation. A terminal state is worth 0."""
        next_value = jnp.where(self.terminal, 0, values)
        return jnp.where(self.terminal[:, None], 0, (self.transitions * (self.rewards + gamma * next_value)).sum(-1))

    def expected_return(self, policy: jax.Array) -> jax.Array:
        """Compute an episode's exact undiscounted return under `policy` `[S, A]`."""
        zeros = jnp.zeros(len(self.first))
        values = jax.lax.fori_loop(0, self.horizon, lambda _, values: (policy * self.backup(values, 1)).sum(-1), zeros)
        return values @ self.first


def _draw(key: jax.Array, probabilities: jax.Array) -> jax.Array:
    """Sample with one random number, where `jax.random.categorical` takes one for each state."""
    return jax.random.choice(key, len(probabilities), p=probabilities)
