"""Rotary position embeddings (RoPE, arXiv:2104.09864), with their scalings and their variants by layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlx.models.architecture import Architecture


class Rotation(NamedTuple):
    """A rotation that pairs element i of a head with element i + D/2. Both arrays are `[B, N, 1, D]`."""

    cos: jax.Array
    signed_sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotate `x` `[B, N, heads, D]`."""
        swapped = jnp.flip(x.reshape(*x.shape[:-1], 2, -1), -2).reshape(x.shape)
        return (x * self.cos + swapped * self.signed_sin).astype(x.dtype)


def rotation_at(positions: jax.Array, a: Architecture, *, sliding: bool = False, rotates: bool = True) -> Rotation:
    """Compute the rotation at `positions` `[B, N]`, for a layer of that kind."""
    half = a.head_size // 2
    theta = a.sliding_rope_theta if sliding else a.rope_theta
    assert theta is not None
    frequencies = theta ** (-jnp.arange(half, dtype=jnp.float32) / half) if rotates else jnp.zeros(half)
    if a.rope_factor != 1 and not sliding:
        frequencies /= a.rope_factor
    if (scaling := a.rope_scaling) is not None and not sliding:
        turns = frequencies * scaling.original_context / (2 * np.pi)
        kept = jnp.clip((turns - scaling.slow_turns) / (scaling.fast_turns - scaling.slow_turns), 0, 1)
        frequencies *= kept + (1 - kept) / scaling.factor
    angles = positions[..., None, None] * frequencies
    # Matrix products lay the angles out for both halves. After a join, XLA on a CPU would work out each sine again
    # for every head, in scalar code.
    one = np.eye(half, dtype=np.float32)
    return Rotation(
        jnp.matmul(jnp.cos(angles), np.hstack([one, one]), precision="highest"),
        jnp.matmul(jnp.sin(angles), np.hstack([-one, one]), precision="highest"),
    )
