"""What the kernels accept, and its conversion to the types they compute in."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]


def as_float32(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, dtype=jnp.float32)


def as_bool(x: ArrayLike) -> jax.Array:
    return jnp.asarray(x, dtype=bool)
