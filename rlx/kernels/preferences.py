"""Losses on pairs of a chosen and a rejected answer. Arguments are `[...]`, and give one loss a pair."""

import jax

from rlx.kernels._arrays import ArrayLike, as_float32


def bradley_terry_loss(chosen: ArrayLike, rejected: ArrayLike) -> jax.Array:
    """A reward model's loss on its two scores: `-log sigmoid(chosen - rejected)`.

    >>> import numpy as np
    >>> loss = bradley_terry_loss([2, 1, 0], [1, 1, 2])
    >>> print(np.array_str(loss, precision=4))
    [0.3133 0.6931 2.1269]
    >>> print(np.array_str(np.exp(-loss), precision=4))  # The probability that the chosen answer wins.
    [0.7311 0.5    0.1192]
    """
    return jax.nn.softplus(as_float32(rejected) - as_float32(chosen))


def dpo_loss(
    chosen: ArrayLike, rejected: ArrayLike, ref_chosen: ArrayLike, ref_rejected: ArrayLike, *, beta: ArrayLike
) -> jax.Array:
    """DPO (arXiv:2305.18290): Bradley-Terry on the implicit rewards `beta * (logp - ref_logp)`.

    Each log-probability is a sum over the answer's tokens, not a mean.

    A policy that equals its reference has a loss of ln 2:

    >>> import numpy as np
    >>> print(np.array_str(dpo_loss([-10.0], [-12.0], [-10.0], [-12.0], beta=0.1), precision=4))
    [0.6931]
    """
    chosen, rejected, ref_chosen, ref_rejected, beta = map(
        as_float32, (chosen, rejected, ref_chosen, ref_rejected, beta)
    )
    return bradley_terry_loss(beta * (chosen - ref_chosen), beta * (rejected - ref_rejected))
