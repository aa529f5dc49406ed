"""How much each token counts in a batch's loss."""

import math

import jax
import jax.numpy as jnp

from rlx.kernels._arrays import ArrayLike, as_bool, as_float32


def token_weights(mask: ArrayLike, mode: str, budget: ArrayLike | None = None) -> jax.Array:
    """Weights such that the loss is `sum(weights * token_loss)` over all axes.

    Compute them for a whole minibatch, then split them along with it: the losses and gradients of devices
    and microbatches then simply add, however unequal their lengths.

    Args:
        mask: `[..., T]`. Every leading axis counts towards the rows.
        mode: what an unmasked token weighs.
            "token": 1 / all unmasked tokens (DAPO).
            "sequence": 1 / (its row's tokens * non-empty rows) (GRPO).
            "constant": 1 / (rows * `budget`), empty rows included (Dr. GRPO).
        budget: the generation limit, T by default. Only "constant" reads it.

    Returns:
        Weights, `[..., T]`; 0 at masked positions, so an empty mask gives a loss of 0.

    >>> print(token_weights([[1, 0], [1, 1]], "sequence"))
    [[0.5  0.  ]
     [0.25 0.25]]
    """
    mask = as_bool(mask)
    lengths = mask.sum(axis=-1, keepdims=True)
    if mode == "token":
        divisor = as_float32(lengths.sum())
    elif mode == "sequence":
        divisor = as_float32(lengths) * as_float32(jnp.count_nonzero(lengths))
    elif mode == "constant":
        divisor = math.prod(mask.shape[:-1]) * as_float32(mask.shape[-1] if budget is None else budget)
    else:
        raise ValueError(f"unknown token weighting {mode!r}: choose 'token', 'sequence' or 'constant'")
    return as_float32(mask) / jnp.where(mask, divisor, 1)
