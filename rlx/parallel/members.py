"""Loops with traced counts, in code that a sweep may vmap over its members."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from rlx.parallel.devices import PyTree


@jax.custom_batching.custom_vmap
def largest_of_members(value: jax.Array) -> jax.Array:
    """Return `value`, or under `vmap` its largest over the members.

    A loop's count or condition must pass through this. If it differed by member, JAX would turn every iteration into a
    copy of the loop's state.
    """
    return value


@largest_of_members.def_vmap
def _over_members(_: int, is_batched: Sequence[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    return largest_of_members(jnp.max(value, axis=0) if is_batched[0] else value), False


def repeat(
    one_step: Callable[[PyTree], tuple[PyTree, PyTree]], state: PyTree, count: jax.Array, max_count: int
) -> tuple[PyTree, PyTree]:
    """Return the state after `count` steps, and each result `[max_count, ...]` with its first `count` entries filled.

    The count is traced, so one program serves any number of steps and gives the same bits.
    """
    one_step = jax.jit(one_step)  # Traced once, for its shapes and for the loop.

    def step_and_record(index: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        state, metrics = one_step(carry[0])
        return state, jax.tree.map(lambda past, new: past.at[index].set(new), carry[1], metrics)

    record = jax.tree.map(lambda x: jnp.zeros((max_count, *x.shape), x.dtype), jax.eval_shape(one_step, state)[1])
    return jax.lax.fori_loop(0, largest_of_members(count), step_and_record, (state, record))
