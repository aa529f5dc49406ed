"""A model split into its structure and its weights, so that plain JAX transforms apply."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from rlx.models.architecture import Architecture
from rlx.models.base import LanguageModel
from rlx.models.lora import ADAPTER_LEAVES, Lora
from rlx.models.own_architecture import OwnArchitecture
from rlx.models.transformer import Transformer
from rlx.parallel.shards import ShardedWeight, gathered, is_sharded

Params = dict[str, Any]  # Nested dicts of float32 arrays.
AnyArchitecture = Architecture | OwnArchitecture


class Weights(NamedTuple):
    """The weights that a run starts from, after any warm start."""

    params: Params
    base: Params | None = None  # Where `params` are a LoRA adapter.


@dataclasses.dataclass(frozen=True)
class Network:
    """A model without weights: its shape, its compute dtype, and whether it recomputes activations.

    Its `params` are the weights that are trained: all of them, or with `lora` the adapter. The others are its `base`.
    """

    is_shared_by_value: ClassVar[bool] = True
    architecture: AnyArchitecture
    dtype: str = "float32"
    gradient_checkpointing: bool = False
    lora: Lora | None = None
    base: Params | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.architecture, OwnArchitecture):
            return
        if self.dtype != "float32":
            raise self.architecture.refusal(f"--dtype {self.dtype}", "give its layers that dtype")
        if self.lora:
            raise self.architecture.refusal("LoRA (--lora-rank)", "train all its weights")
        if self.gradient_checkpointing:
            raise self.architecture.refusal("--gradient-checkpointing", "wrap its layers in nnx.remat")

    def init(self, seed: int) -> Params:
        """Draw random weights that keep activations near unit size. NumPy draws them, with nothing to compile."""
        if isinstance(self.architecture, OwnArchitecture):
            return self.architecture.init(seed)
        rng = np.random.default_rng(seed)

        def draw(path: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
            kind = path[-1].key
            if kind in ("scale", "bias", "lora_b"):
                return np.full(shape.shape, kind == "scale", np.float32)
            inputs = shape.shape[-1 if kind == "embedding" else -2]
            if kind == "lora_a":  # As in PEFT, so that a learning rate means the same.
                return rng.uniform(-1, 1, shape.shape).astype(np.float32) * inputs**-0.5
            return rng.standard_normal(shape.shape, np.float32) * inputs**-0.5

        return jax.tree.map_with_path(draw, self.shapes)

    def over(self, base: Params | None) -> "Network":
        """Return this network with that `base`, inside a compiled step to which `base` is an argument."""
        return dataclasses.replace(self, base=base)

    def bind(self, params: Params) -> LanguageModel:
        """Return the model with these weights. Matrices are cast here, once, and not at every decoded token.

        Sharded embeddings are gathered here too. A layer's matrices are gathered as the layer is computed.
        """
        if isinstance(self.architecture, OwnArchitecture):
            return self.architecture.bind(params)
        weights = flatten_dict(self.base or {}) | flatten_dict(params)
        for path, x in weights.items():
            x = jax.tree.map(lambda x: x.astype(self.dtype), x) if path[-1] == "kernel" else x
            weights[path] = x if path[0] == "blocks" else gathered(x)
        return nnx.merge(_structure(self.over(None))[0], unflatten_dict(weights))

    def merged(self, base: Params, adapter: Params) -> Params:
        """Add the adapter into its base, on the host, and return the weights of a model without LoRA."""
        assert self.lora is not None and isinstance(self.architecture, Architecture)
        blocks = dict(base["blocks"])
        for name, factors in adapter["blocks"].items():
            up = self.lora.side_by_side(factors["lora_b"], self.architecture.projection_widths[name])
            blocks[name] = {**blocks[name], "kernel": blocks[name]["kernel"] + factors["lora_a"] @ up}
        return {**base, "blocks": blocks}

    @property
    def shapes(self) -> Params:
        if isinstance(self.architecture, OwnArchitecture):
            return self.architecture.shapes
        every = flatten_dict(nnx.to_pure_dict(_structure(self.over(None))[1]))
        return unflatten_dict({path: x for path, x in every.items() if not self.lora or path[-1] in ADAPTER_LEAVES})

    @property
    def weight_shapes(self) -> Weights:
        return Weights(self.shapes, Network(self.architecture).shapes if self.lora else None)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes))


def mark_sharded(weights: Any) -> Any:
    """Mark a transformer's matrices and embeddings to be shared out. Its norms, an adapter and a head stay whole."""

    def mark(path: Any, x: Any) -> Any:
        names = [getattr(key, "key", None) for key in path]
        if is_sharded(x) or not (names[-1] == "embedding" or (names[-1] == "kernel" and "blocks" in names)):
            return x
        return ShardedWeight(x, axes=x.ndim - ("blocks" in names))  # Each layer is cut by itself.

    return jax.tree.map_with_path(mark, weights, is_leaf=is_sharded)


@functools.cache
def _structure(network: Network) -> tuple[nnx.GraphDef[Transformer], Any]:
    assert isinstance(network.architecture, Architecture)
    arguments = (network.architecture, jnp.dtype(network.dtype), network.gradient_checkpointing, network.lora)
    return nnx.split(nnx.eval_shape(lambda: Transformer(*arguments, nnx.Rngs(0))))
