"""A transformer split into its structure and its weights, so that plain JAX transforms apply."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rlx.models.architecture import Architecture
from rlx.models.transformer import Transformer

Params = dict[str, Any]  # Nested dicts of float32 arrays.


@dataclasses.dataclass(frozen=True)
class Network:
    """A transformer without weights: its shape, its compute type, and whether it recomputes activations."""

    architecture: Architecture
    dtype: str = "float32"
    gradient_checkpointing: bool = False

    def init(self, seed: int) -> Params:
        """Random weights that keep activations near unit size. NumPy draws them, with nothing to compile."""
        rng = np.random.default_rng(seed)

        def draw(path: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
            kind = path[-1].key
            if kind in ("scale", "bias"):
                return np.full(shape.shape, kind == "scale", np.float32)
            inputs = shape.shape[-2 if kind == "kernel" else -1]
            return rng.standard_normal(shape.shape, np.float32) * inputs**-0.5

        return jax.tree.map_with_path(draw, self.shapes)

    def bind(self, params: Params) -> Transformer:
        """The model with these weights. Matrices are cast here, once, and not at every decoded token."""

        def cast(path: Any, weight: jax.Array) -> jax.Array:
            return weight.astype(self.dtype) if path[-1].key == "kernel" else weight

        return nnx.merge(_structure(self)[0], jax.tree.map_with_path(cast, params))

    @property
    def shapes(self) -> Params:
        return nnx.to_pure_dict(_structure(self)[1])

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes))


@functools.cache
def _structure(network: Network) -> tuple[nnx.GraphDef[Transformer], Any]:
    arguments = (network.architecture, jnp.dtype(network.dtype), network.gradient_checkpointing)
    return nnx.split(nnx.eval_shape(lambda: Transformer(*arguments, nnx.Rngs(0))))
