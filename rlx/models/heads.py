"""The head that turns a language model into a critic or a reward model."""

import jax
import numpy as np

from rlx.models.logprobs import Head
from rlx.models.network import Params


def init_scalar_head(width: int) -> Params:
    """Make its first weights. They are 0, so that a new head adds no noise to the first advantages or preferences."""
    return {"linear": {"kernel": np.zeros((width, 1), np.float32), "bias": np.zeros(1, np.float32)}}


def scalar_head(params: Params) -> Head:
    """Make the head that maps each hidden state linearly to one number."""

    def head(hidden: jax.Array, _: jax.Array) -> jax.Array:
        return (hidden @ params["linear"]["kernel"] + params["linear"]["bias"])[:, 0]

    return head
