"""Acting in an environment, inside a compiled loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.control.world import Position, Transition, World
from rlx.parallel.members import largest_of_members

Act = Callable[[jax.Array, jax.Array], jax.Array]  # From one observation and a key to an action.


class Actors(NamedTuple):
    """Copies of the environment that go on from one step of training to the next."""

    positions: Position
    returns: jax.Array  # Of the episodes under way.
    env_steps: jax.Array  # So far, over all copies.

    @classmethod
    def start(cls, world: World, count: int, key: jax.Array) -> "Actors":
        return cls(jax.vmap(world.reset)(jax.random.split(key, count)), jnp.zeros(count), jnp.int32(0))


class Episodes(NamedTuple):
    returns: jax.Array
    lengths: jax.Array
    successes: jax.Array | None  # Whether an episode had a step whose `info` has "success" set.


def collect(
    world: World, actors: Actors, act: Act, key: jax.Array, steps: int
) -> tuple[Actors, Transition, dict[str, jax.Array]]:
    """Transitions `[actors, steps]`, and metrics. `return` is the mean of the episodes that ended, or NaN."""
    return collect_each(world, actors, lambda _: act, None, key, steps)


def collect_each(
    world: World, actors: Actors, act_with: Callable[[Any], Act], own: Any, key: jax.Array, steps: int
) -> tuple[Actors, Transition, dict[str, jax.Array]]:
    """The same, where each actor acts with its own row of `own`."""
    count = len(actors.returns)

    def one_step(actors: Actors, keys: jax.Array) -> tuple[Actors, Any]:
        of_each = jax.vmap(lambda row, *others: _act_and_step(world, act_with(row), *others))
        positions, made, _ = of_each(own, actors.positions, keys)
        returns = actors.returns + made.reward
        going_on = Actors(positions, jnp.where(made.ended, 0, returns), actors.env_steps + count)
        return going_on, (made, jnp.where(made.ended, returns, jnp.nan))

    actors, (made, returns) = jax.lax.scan(one_step, actors, jax.random.split(key, (steps, count, 2)))
    return actors, _time_last(made), {"return": jnp.nanmean(returns), "env_steps": actors.env_steps}


def record_episodes(world: World, act: Act, key: jax.Array, count: int) -> tuple[Transition, jax.Array]:
    """Whole episodes `[count, horizon]`, and the mask of the steps that belong to them."""
    of_start, of_steps = jax.random.split(key)
    _, made, _ = collect(world, Actors.start(world, count, of_start), act, of_steps, world.horizon)
    return made, jnp.cumsum(made.ended, axis=1) - made.ended == 0


def play_episodes(world: World, act: Act, key: jax.Array, count: int) -> Episodes:
    """One episode in each of `count` copies. Stopping at the first ones to end would favour short episodes."""
    of_start, of_steps = jax.random.split(key)
    start = jax.vmap(world.reset)(jax.random.split(of_start, count))
    has_success = world.reports_success

    def one_step(carry: Any) -> Any:
        time, positions, live, (returns, lengths, successes) = carry
        keys = jax.random.split(jax.random.fold_in(of_steps, time), (count, 2))
        positions, made, info = jax.vmap(functools.partial(_act_and_step, world, act))(positions, keys)
        successes = successes | (live & info["success"]) if has_success else None
        so_far = Episodes(returns + jnp.where(live, made.reward, 0), lengths + live, successes)
        return time + 1, positions, live & ~made.ended, so_far

    def unfinished(carry: Any) -> jax.Array:
        return (carry[0] < world.horizon) & largest_of_members(carry[2].any())

    none = Episodes(jnp.zeros(count), jnp.zeros(count, int), jnp.zeros(count, bool) if has_success else None)
    return jax.lax.while_loop(unfinished, one_step, (0, start, jnp.ones(count, bool), none))[3]


def _act_and_step(world: World, act: Act, at: Position, keys: jax.Array) -> Any:
    return world.step(at, act(at.observation, keys[0]), keys[1])


def _time_last(made: Transition) -> Transition:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), made)
