"""An environment as the algorithms see it: flat observations, and one step's outcome as a Transition."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from rlx.control.environments.base import Discrete, Environment
from rlx.control.gym.environment import GymnasiumEnv
from rlx.control.spaces import ContinuousActions, DiscreteActions, read_space
from rlx.errors import UserError, blaming

_INTERFACE = ("reset", "step", "default_params", "action_space")


class Transition(NamedTuple):
    """One step of an environment. In a rollout, every field has the leading axes `[envs, steps]`."""

    observation: jax.Array  # [observation_size]
    action: jax.Array  # A scalar index from 0, or real numbers [action_size].
    reward: jax.Array  # A scalar, like the two flags.
    next_observation: jax.Array  # [observation_size]: where the step led, before any reset.
    terminated: jax.Array  # The environment ended the episode, so no reward follows.
    truncated: jax.Array  # By the time limit, which is no ending: what would have followed still counts.

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated


class Position(NamedTuple):
    """The place that an episode has reached."""

    observation: jax.Array  # [observation_size]
    state: Any  # The environment's own.


class World(struct.PyTreeNode):
    """One copy of an environment, with flat observations and actions. An Algorithm's methods all receive it.

    Make one with `World.of(env)`, and step many copies with `jax.vmap`. `env` is the environment itself, `params` are
    its gymnax parameters, and `data` is what the algorithm's `fixed_data` returned.
    """

    env: Any = struct.field(pytree_node=False)
    params: Any = struct.field(pytree_node=False)
    data: Any = None

    @classmethod
    def of(cls, env: Any, params: Any = None) -> "World":
        """Wrap an environment. One step is traced, so that a faulty one is named before a run starts."""
        if missing := [name for name in _INTERFACE if not hasattr(env, name)]:
            raise UserError(f"an environment needs gymnax's interface, and {env!r:.60} has no {missing[0]}")
        with blaming(f"the environment {type(env).__name__} fails in a compiled step: it"):
            world = cls(env, env.default_params if params is None else params)
            world.describe()
            world.step_shapes()
        return world

    @property
    def is_gymnasium(self) -> bool:
        return isinstance(self.env, GymnasiumEnv)

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which a program that acts in this world must be run, and its results awaited."""
        return self.env.running() if self.is_gymnasium else contextlib.nullcontext()

    @property
    def action_space(self) -> Any:
        with jax.ensure_compile_time_eval():  # Bounds that are made with jax.numpy would otherwise be traced.
            return self.env.action_space(self.params)

    @property
    def actions(self) -> DiscreteActions | ContinuousActions:
        return read_space(self.action_space)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.actions, DiscreteActions)

    @property
    def action_size(self) -> int:
        """The number of discrete actions, or the length of a continuous action."""
        return self.actions.size

    @property
    def observation_size(self) -> int:
        """The length of a flat observation."""
        return jax.eval_shape(self.reset, jax.random.PRNGKey(0)).observation.size

    @property
    def horizon(self) -> int:
        """The largest number of steps in an episode."""
        return int(self.params.max_steps_in_episode)

    @property
    def reports_success(self) -> bool:
        return "success" in self.step_shapes()[2]

    def step_shapes(self) -> tuple[Position, Transition, dict[str, Any]]:
        """Return the shapes and dtypes of what `step` returns, without computing it."""
        key = jax.random.PRNGKey(0)
        return jax.eval_shape(lambda: self.step(self.reset(key), self.random_action(key), key))

    def describe(self) -> str:
        actions = f"{self.action_size} actions" if self.is_discrete else f"actions of {self.action_size} numbers"
        return f"observations of {self.observation_size} numbers, {actions}, at most {self.horizon} steps an episode"

    def reset(self, key: jax.Array) -> Position:
        """Start an episode, and return its Position: a float32 `observation` `[observation_size]` and a `state`."""
        observation, state = self.env.reset(key, self.params)
        return Position(flatten(observation), jax.tree.map(strongly_typed, state))

    def step(self, at: Position, action: jax.Array, key: jax.Array) -> tuple[Position, Transition, dict[str, Any]]:
        """Take one action, and return the next Position, the Transition and the environment's `info`.

        `action` is a scalar index, or `[action_size]` numbers that are clipped to their bounds but recorded as chosen.
        If the episode ends, the Position is the start of a new one, and the Transition has the last observation.
        """
        taken = self.actions.to_env(action)
        observation, state, reward, terminated, truncated, info = self.env.step(key, at.state, taken, self.params)
        state = jax.tree.map(_like, state, at.state)
        info = {**info, "success": jnp.asarray(info["success"], bool).reshape(())} if "success" in info else info
        flags = (jnp.asarray(flag, bool).reshape(()) for flag in (terminated, truncated))
        outcome = (jnp.float32(reward).reshape(()), flatten(info["final_observation"]), *flags)
        return Position(flatten(observation), state), Transition(at.observation, action, *outcome), info

    def random_action(self, key: jax.Array) -> jax.Array:
        """Sample an action uniformly, in the form that `step` takes."""
        if isinstance(actions := self.actions, ContinuousActions):
            return actions.sample(key)
        return jax.random.randint(key, (), 0, actions.size)

    def within_bounds(self, action: jax.Array) -> jax.Array:
        """Clip continuous actions `[..., action_size]` as `step` does. Discrete ones are returned unchanged."""
        return actions.clip(action) if isinstance(actions := self.actions, ContinuousActions) else action


def flatten(observation: Any) -> jax.Array:
    """Join a pytree's arrays into one vector. A dict's parts are in the order of their sorted keys."""
    return jnp.concatenate([jnp.asarray(part, jnp.float32).ravel() for part in jax.tree.leaves(observation)])


def _like(new: Any, old: jax.Array) -> jax.Array:
    if jnp.issubdtype(jnp.result_type(new), jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
        raise TypeError(f"its state starts as {old.dtype} and becomes a float. Start it as one, such as 0.0")
    return jnp.asarray(new, old.dtype).reshape(old.shape)


def strongly_typed(leaf: Any) -> jax.Array:
    """Fix a leaf's dtype. A Python number would have one before a checkpoint and another after it."""
    return jnp.array(leaf, jnp.result_type(leaf))


@dataclasses.dataclass(frozen=True, eq=False)
class _FixedHorizon(Environment):
    inner: World

    def start(self, key: jax.Array) -> Any:
        return self.inner.reset(key), jnp.bool(False)

    def move(self, key: jax.Array, state: Any, action: jax.Array) -> Any:
        at, is_over = state
        moved, transition, _ = self.inner.step(at, action, key)
        moved = moved._replace(observation=jnp.where(is_over, at.observation, transition.next_observation))
        return (moved, is_over | transition.ended), jnp.where(is_over, 0, transition.reward), jnp.bool(False), {}

    def observe(self, state: Any) -> jax.Array:
        return state[0].observation


def fixed_horizon(world: World) -> World:
    """Give all episodes one length: after an ending, the last observation stays and pays nothing.

    Returns are unchanged. An ending would tell a learner what its learned reward should not: where a fall ends the
    episode, any positive reward teaches balance, and where the goal does, any negative reward teaches haste.
    """
    actions = Discrete(world.action_size) if world.is_discrete else world.action_space  # `inner` takes an index.
    held = _FixedHorizon(actions, world.horizon, world.replace(data=None))
    return World(held, held.default_params)
