"""Loops with traced counts, in code that a sweep may vmap over its members."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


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
