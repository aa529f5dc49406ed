"""A Gymnasium environment behind gymnax's interface, so that any algorithm can step it in a compiled loop.

A simulator's state cannot be put in an array, but its episode can: the seed of the reset, and the actions since. That
is the state here. The host keeps simulators that have come just that far, and steps all copies in one callback. When
they have not, as after a resume, it replays the episodes. So `step` is a pure function, as any environment's is.
"""

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from rlx.control.environments.base import Limit
from rlx.control.gym.simulators import Outcome, Progress, Simulators
from rlx.control.spaces import ContinuousActions, read_space
from rlx.errors import UserError, blaming


class Episode(NamedTuple):
    progress: jax.Array  # See `Progress`.
    actions: jax.Array  # [horizon, ...]. Those beyond its time are left from earlier episodes.


class GymnasiumEnv:
    """Copies of the environment that `make` returns. Its observations are flattened by Gymnasium's own rules."""

    def __init__(self, make: Callable[[], Any], name: str, first: Any) -> None:
        self._make, self.name = make, name
        self._failure: Exception | None = None
        self._lock = threading.Lock()  # XLA may run two callbacks at once.
        self.observation_space, self._action_space = first.observation_space, first.action_space
        read_space(first.action_space)
        if not first.observation_space.is_np_flattenable:
            raise UserError(f"{name} has observations of no fixed size, in a {type(first.observation_space).__name__}")
        if not first.has_wrapper_attr("_max_episode_steps"):  # Only a registered one has the limit in its `spec`.
            raise UserError(f"{name} has no time limit: give --max-episode-steps, or wrap your own in a TimeLimit")
        self.default_params = Limit(first.get_wrapper_attr("_max_episode_steps"))
        self._spare = _with_array_observations(first)  # For the first observations of episodes.
        self._size = math.prod(self._spare.observation_space.shape)
        if make().unwrapped is first.unwrapped:
            raise UserError("rlx needs several copies of a Gymnasium environment: give a function that makes a new one")
        with self.blamed():
            if not np.array_equal(*self._first_observations(np.zeros(2, int))):
                raise UserError(
                    f"{name} ignores its seed: call super().reset(seed=seed), and draw from self.np_random. "
                    "In place of a wrapper that keeps statistics, use --normalize-observations"
                )

    def make(self) -> Any:
        with warnings.catch_warnings(action="ignore"):  # The first copy has given them.
            return _with_array_observations(self._make())

    def blamed(self) -> Any:
        return blaming(f"the environment {self.name}")

    def action_space(self, params: Limit | None = None) -> Any:
        return self._action_space

    def reset(self, key: jax.Array, params: Limit | None = None) -> tuple[jax.Array, Episode]:
        seed, space = jax.random.bits(key, dtype=jnp.uint32), self._action_space
        observation = self._on_host(self._first_observations, jnp.zeros(self._size), seed)
        actions = jnp.zeros((self.default_params.max_steps_in_episode, *space.shape), _action_type(space))
        return observation, Episode(jnp.stack(Progress(seed, *jnp.zeros(2, jnp.uint32))), actions)

    def step(self, key: jax.Array, episode: Episode, action: jax.Array, params: Limit | None = None) -> tuple[Any, ...]:
        # Each place in a program that steps has its own simulators, so an evaluation never disturbs training's.
        simulators = functools.cache(functools.partial(Simulators, self.make))
        seen, flag = jnp.zeros(self._size), jnp.bool(False)
        like = Outcome(episode.progress, seen, seen, jnp.float32(0), flag, flag)

        def step(progress: np.ndarray, actions: np.ndarray, seeds: np.ndarray) -> Outcome:
            if not (copies := simulators(len(seeds))).are_at(progress):
                copies.replay(progress, actions)
                if not copies.are_at(progress):
                    warnings.warn(
                        f"{self.name} did not repeat its episodes, so the run goes on inexactly", stacklevel=1
                    )
            return copies.step(actions[np.arange(len(seeds)), Progress.of(progress).time], seeds)

        if isinstance(bounds := read_space(self._action_space), ContinuousActions):
            # A run that has diverged is still stepped beside the others of its sweep, and must not break the simulator.
            action = jnp.where(jnp.isfinite(action), action, np.clip(0, *bounds))
        actions = episode.actions.at[Progress.of(episode.progress).time].set(action.astype(episode.actions.dtype))
        outcome = self._on_host(step, like, episode.progress, actions, jax.random.bits(key, dtype=jnp.uint32))
        ending = (outcome.terminated, outcome.truncated, {"final_observation": outcome.final_observation})
        return outcome.observation, Episode(outcome.progress, actions), outcome.reward, *ending

    @contextlib.contextmanager
    def running(self) -> Iterator[Any]:
        """Run the block's programs on one CPU device, which it is given, and raise what the environment raised in them.

        An accelerator would wait for the host at every step, and several devices would each ask for the same steps.
        """
        with jax.default_device(device := jax.local_devices(backend="cpu")[0]):
            try:
                yield device
            finally:
                failure, self._failure = self._failure, None
                if failure is not None:
                    with self.blamed():
                        raise failure

    def _first_observations(self, seeds: np.ndarray) -> np.ndarray:
        return np.stack([np.array(self._spare.reset(seed=seed)[0], np.float32).ravel() for seed in seeds.tolist()])

    def _on_host(self, function: Callable[..., Any], like: Any, *inputs: jax.Array) -> Any:
        """Call `function` once for all the copies and members that `vmap` adds, as rows. `like` is a row's result."""
        rank, shapes = inputs[0].ndim, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)

        def call(_: Any, out: Any, *buffers: Any) -> None:
            batch_axes, result = buffers[0].ndim - rank, None
            rows = [np.asarray(x).reshape(-1, *x.shape[batch_axes:]) for x in buffers]
            with self._lock:
                try:
                    result = function(*rows) if self._failure is None else None
                except Exception as error:  # JAX would wrap it in a page of its own.
                    self._failure = error
            leaves = jax.tree.leaves(_zeros(shapes, len(rows[0])) if result is None else result)
            for buffer, leaf in zip(jax.tree.leaves(out), leaves, strict=True):
                np.asarray(buffer)[...] = leaf.reshape(buffer.shape)

        # `jax.pure_callback` makes a JAX array of each argument, which can take as long as the simulators do.
        return buffer_callback(call, shapes, vmap_method="broadcast_all")(*inputs)


def _with_array_observations(env: Any) -> Any:
    import gymnasium

    is_array = isinstance(env.observation_space, gymnasium.spaces.Box)
    return env if is_array else gymnasium.wrappers.FlattenObservation(env)


def _action_type(space: Any) -> Any:
    return jnp.float32 if space.dtype.kind == "f" else jnp.int32


def _zeros(like: Any, count: int) -> Any:
    return jax.tree.map(lambda x: np.zeros((count, *x.shape), x.dtype), like)
