"""PPO's clipped losses for the policy and the critic. Both are elementwise, and broadcast their arguments."""

import jax
import jax.numpy as jnp

from rlx.kernels._arrays import ArrayLike, as_float32


def clipped_loss(ratio: ArrayLike, advantages: ArrayLike, *, low: ArrayLike, high: ArrayLike) -> jax.Array:
    """PPO's surrogate (arXiv:1707.06347), negated so that it is minimised.

        -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A)

    For ratios `[..., T]` and one advantage a sequence, pass `advantages[..., None]`.

    The clip limits what a move can gain, never what it can cost:

    >>> import numpy as np
    >>> print(np.array_str(clipped_loss([2.0, 2.0], [1.0, -1.0], low=0.2, high=0.28), precision=4))
    [-1.28  2.  ]
    """
    ratio, advantages = as_float32(ratio), as_float32(advantages)
    clipped = jnp.clip(ratio, 1 - as_float32(low), 1 + as_float32(high))
    return -jnp.minimum(ratio * advantages, clipped * advantages)


def value_loss(values: ArrayLike, old_values: ArrayLike, returns: ArrayLike, *, clip: ArrayLike) -> jax.Array:
    """The critic's clipped squared error, as used for RLHF (arXiv:1909.08593).

        max((V - returns)^2, (clip(V, V_old - clip, V_old + clip) - returns)^2) / 2

    `clip=float("inf")` gives the plain squared error, halved.

    >>> import numpy as np
    >>> print(np.array_str(value_loss([1.0, -1.0], [0.0, 0.0], [1.0, 1.0], clip=0.2), precision=4))
    [0.32 2.  ]
    """
    values, old_values, returns, clip = map(as_float32, (values, old_values, returns, clip))
    clipped = jnp.clip(values, old_values - clip, old_values + clip)
    return 0.5 * jnp.maximum(jnp.abs(values - returns), jnp.abs(clipped - returns)) ** 2
