"""A transformer split into its structure and its weights, so that plain JAX transforms apply."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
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

    def init(self, key: jax.Array) -> Params:
        return nnx.to_pure_dict(nnx.state(self._build(key)))

    def bind(self, params: Params) -> Transformer:
        """The model with these weights. Matrices are cast here, once, and not at every decoded token."""

        def cast(path: Any, weight: jax.Array) -> jax.Array:
            return weight.astype(self.dtype) if path[-1].key == "kernel" else weight

        return nnx.merge(self._graph, jax.tree.map_with_path(cast, params))

    @functools.cached_property
    def shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @functools.cached_property
    def _graph(self) -> nnx.GraphDef[Transformer]:
        return nnx.graphdef(nnx.eval_shape(lambda: self._build(jax.random.key(0))))

    def _build(self, key: jax.Array) -> Transformer:
        return Transformer(self.architecture, jnp.dtype(self.dtype), self.gradient_checkpointing, nnx.Rngs(key))
