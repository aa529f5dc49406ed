"""One transformer layer. How it attends is left to the caller, so training and decoding share it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from rlx.models.architecture import Architecture
from rlx.models.base import Attend
from rlx.models.lora import AdaptedLinear, Lora
from rlx.models.projection import dot_general
from rlx.models.rope import Rotation


def make_norm(architecture: Architecture, dtype: Any, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    kind = nnx.RMSNorm if architecture.norm == "rms" else nnx.LayerNorm
    return kind(architecture.width, epsilon=architecture.norm_eps, dtype=dtype, use_fast_variance=False, rngs=rngs)


class Layer(nnx.Module):
    """Pre-norm attention and MLP. Projections of one input are fused into one matrix."""

    def __init__(self, architecture: Architecture, dtype: Any, lora: Lora | None, rngs: nnx.Rngs) -> None:
        self.architecture = a = architecture

        def linear(name: str, inputs: int, bias: bool) -> nnx.Linear:
            widths = a.projection_widths[name]
            options: Any = {"use_bias": bias, "dtype": dtype, "dot_general": dot_general, "rngs": rngs}
            return (
                AdaptedLinear(inputs, widths, lora, **options) if lora else nnx.Linear(inputs, sum(widths), **options)
            )

        self.attention_norm = make_norm(a, dtype, rngs)
        self.qkv = linear("qkv", a.width, a.qkv_bias)
        if a.qk_norm:
            self.query_norm = nnx.RMSNorm(a.head_size, epsilon=a.norm_eps, dtype=dtype, rngs=rngs)
            self.key_norm = nnx.RMSNorm(a.head_size, epsilon=a.norm_eps, dtype=dtype, rngs=rngs)
        self.attention_out = linear("attention_out", a.heads * a.head_size, a.output_bias)
        self.mlp_norm = make_norm(a, dtype, rngs)
        self.mlp_in = linear("mlp_in", a.width, a.mlp_bias)
        self.mlp_out = linear("mlp_out", a.mlp_width, a.mlp_bias)

    def __call__(self, x: jax.Array, rotate: Rotation | None, attend: Attend, cache: Any) -> tuple[jax.Array, Any]:
        """`x` `[B, N, width]` stays float32, so that rounding does not pile up along the residual path."""
        a = self.architecture
        rows = x.shape[:2]
        heads = self.qkv(self.attention_norm(x)).reshape(*rows, -1, a.head_size)
        queries, keys, values = jnp.split(heads, [a.heads, a.heads + a.kv_heads], axis=2)
        if a.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotate is not None:
            queries, keys = rotate(queries), rotate(keys)
        mixed, cache = attend(queries, keys, values, cache)
        x += self.attention_out(mixed.reshape(*rows, -1))

        hidden = self.mlp_in(self.mlp_norm(x))
        if a.mlp == "swiglu":
            gate, up = jnp.split(hidden, 2, axis=-1)
            hidden = jax.nn.silu(gate) * up
        else:
            hidden = jax.nn.gelu(hidden, approximate=True)
        return x + self.mlp_out(hidden), cache
