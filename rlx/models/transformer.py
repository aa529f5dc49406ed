"""The transformer. How it attends is left to the caller, so training and decoding share it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rlx.models import attention
from rlx.models.architecture import Architecture
from rlx.models.base import Attend
from rlx.models.experts import ExpertMatrices, gate_weights, through_experts
from rlx.models.lora import AdaptedLinear, Lora
from rlx.models.projection import dot_general, prefers_weights_on_the_left, times_transposed
from rlx.models.rope import Rotation, rotation_at
from rlx.models.routing import Choices
from rlx.parallel.members import largest_of_members
from rlx.parallel.shards import gathered, is_cut

_NO_WINDOW = 2**30  # Longer than any sequence.


class OffsetRMSNorm(nnx.Module):
    """Gemma's RMSNorm, which multiplies by 1 + its weight."""

    def __init__(self, size: int, epsilon: float, dtype: Any) -> None:
        self.epsilon, self.dtype, self.scale = epsilon, dtype, nnx.Param(jnp.zeros(size))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        normalised = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return (normalised * (1 + self.scale[...])).astype(self.dtype)


def _norm(a: Architecture, size: int, dtype: Any, rngs: nnx.Rngs) -> Callable[[jax.Array], jax.Array]:
    if a.norm == "offset_rms":
        return OffsetRMSNorm(size, a.norm_eps, dtype)
    kind = nnx.RMSNorm if a.norm == "rms" else nnx.LayerNorm
    return kind(size, epsilon=a.norm_eps, dtype=dtype, use_fast_variance=False, rngs=rngs)


class _LayerKinds:
    """What attention differs in from layer to layer. Each distinct rotation is worked out once.

    One traced layer serves them all, so a layer's kind is an index into these tables, or None where all are alike.
    """

    def __init__(self, a: Architecture, positions: jax.Array) -> None:
        by_layer = [(layer in a.sliding_layers, layer not in a.no_rope_layers) for layer in range(a.layers)]
        kinds = sorted(set(by_layer))
        self.indices = np.array(list(map(kinds.index, by_layer))) if len(kinds) > 1 else None
        self._kinds = [
            (
                None if a.rope_theta is None else rotation_at(positions, a, sliding=sliding, rotates=rotates),
                {"window": a.sliding_window if sliding else _NO_WINDOW} if a.sliding_layers else {},
            )
            for sliding, rotates in kinds
        ]
        self._tables = None if self.indices is None else jax.tree.map(lambda *x: jnp.stack(x), *self._kinds)

    def pick(self, index: Any, attend: Attend) -> tuple[Rotation | None, Attend]:
        """Return the rotation of a kind of layer, and `attend` within its window."""
        rotation, options = self._kinds[0] if index is None else jax.tree.map(lambda x: x[index], self._tables)
        return rotation, functools.partial(attend, **options)


class Layer(nnx.Module):
    """One layer: pre-norm attention, and an MLP or experts. Projections of one input are fused into one matrix."""

    def __init__(self, architecture: Architecture, dtype: Any, lora: Lora | None, rngs: nnx.Rngs) -> None:
        self.architecture = a = architecture

        def linear(name: str, inputs: int, bias: bool) -> nnx.Linear:
            widths = a.projection_widths[name]
            options: Any = {"use_bias": bias, "dtype": dtype, "dot_general": dot_general, "rngs": rngs}
            return (
                AdaptedLinear(inputs, widths, lora, **options) if lora else nnx.Linear(inputs, sum(widths), **options)
            )

        self.attention_norm = _norm(a, a.width, dtype, rngs)
        self.qkv = linear("qkv", a.width, a.qkv_bias)
        if a.qk_norm:
            self.query_norm, self.key_norm = (_norm(a, a.head_size, dtype, rngs) for _ in range(2))
        self.attention_out = linear("attention_out", a.heads * a.head_size, a.output_bias)
        self.mlp_norm = _norm(a, a.width, dtype, rngs)
        if a.post_norms:
            self.post_attention_norm, self.post_mlp_norm = (_norm(a, a.width, dtype, rngs) for _ in range(2))
        if a.experts:
            # In float32, since a rounded logit can change which experts are chosen.
            self.router = nnx.Linear(a.width, a.experts, use_bias=False, dtype=jnp.float32, rngs=rngs)
            self.mlp_in: Any = ExpertMatrices(a.experts, a.width, sum(a.projection_widths["mlp_in"]))
            self.mlp_out: Any = ExpertMatrices(a.experts, a.mlp_width, a.width)
        else:
            self.mlp_in = linear("mlp_in", a.width, a.mlp_bias)
            self.mlp_out = linear("mlp_out", a.mlp_width, a.mlp_bias)

    def __call__(self, x: jax.Array, rotate: Rotation | None, attend: Attend, cache: Any) -> tuple[jax.Array, Any]:
        """Apply the layer. `x` `[B, N, width]` stays float32, so that rounding does not pile up in the residual."""
        a = self.architecture
        rows = x.shape[:2]
        heads = self.qkv(self.attention_norm(x)).reshape(*rows, -1, a.head_size)
        queries, keys, values = jnp.split(heads, [a.heads, a.heads + a.kv_heads], axis=2)
        if a.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotate is not None:
            queries, keys = rotate(queries), rotate(keys)
        if a.query_scalar not in (0, a.head_size):
            queries *= (a.head_size / a.query_scalar) ** 0.5
        mixed, cache = attend(queries, keys, values, cache)
        attended = self.attention_out(mixed.reshape(*rows, -1))
        x += self.post_attention_norm(attended) if a.post_norms else attended

        normed = self.mlp_norm(x)
        output, cache = self._experts(normed, cache) if a.experts else (self._mlp(normed), cache)
        return x + (self.post_mlp_norm(output) if a.post_norms else output), cache

    def _mlp(self, x: jax.Array) -> jax.Array:
        return self.mlp_out(_activate(self.architecture.mlp, self.mlp_in(x)))

    def _experts(self, x: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        a, tokens = self.architecture, x.reshape(-1, x.shape[-1])
        logits = self.router(tokens)
        _, chosen = jax.lax.top_k(logits, a.active_experts)
        if isinstance(cache, Choices):
            chosen, cache = cache.swap(chosen)
        kernels = self.mlp_in.kernel[...].astype(x.dtype), self.mlp_out.kernel[...].astype(x.dtype)
        outputs = through_experts(tokens, chosen, kernels, functools.partial(_activate, a.mlp))
        weights = gate_weights(logits, chosen, a.normalised_routing)
        return jnp.sum(outputs * weights[..., None], axis=1).reshape(x.shape), cache


def _activate(mlp: str, hidden: jax.Array) -> jax.Array:
    if mlp == "gelu":
        return jax.nn.gelu(hidden, approximate=True)
    gate, up = jnp.split(hidden, 2, axis=-1)
    return (jax.nn.silu(gate) if mlp == "swiglu" else jax.nn.gelu(gate, approximate=True)) * up


class Transformer(nnx.Module):
    """The built-in sizes and every pretrained family. The layers' weights are stacked on a leading axis."""

    def __init__(
        self, architecture: Architecture, dtype: Any, recompute: bool, lora: Lora | None, rngs: nnx.Rngs
    ) -> None:
        self.architecture = a = architecture
        self.dtype = dtype
        self.recompute = recompute
        self.embed = nnx.Embed(a.vocab_size, a.width, rngs=rngs)
        if a.rope_theta is None:
            self.position_embed = nnx.Embed(a.context, a.width, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Layer(a, dtype, lora, nnx.Rngs(key)))(jax.random.split(rngs(), a.layers))
        self.final_norm = _norm(a, a.width, dtype, rngs)
        if not a.tied_embeddings:
            self.unembed = nnx.Embed(a.vocab_size, a.width, rngs=rngs)

    def output_matrix(self) -> jax.Array:
        """Return `[vocabulary, width]`, whose transpose takes hidden states to logits."""
        table = self.embed if self.architecture.tied_embeddings else self.unembed
        return table.embedding[...].astype(self.dtype)

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        return self.architecture.layers, self.architecture.kv_heads, self.architecture.head_size

    @property
    def has_windows(self) -> bool:
        return bool(self.architecture.sliding_layers)

    @property
    def is_sharded(self) -> bool:
        return is_cut(self.blocks.qkv.kernel.get_value())

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, cache: Any = None
    ) -> tuple[jax.Array, Any]:
        graph, weights = nnx.split(self.blocks)
        kinds = _LayerKinds(self.architecture, positions)

        def layer(carry: tuple[jax.Array, Any], own: Any) -> tuple[Any, None]:
            weights, kind = own
            return nnx.merge(graph, gathered(weights))(carry[0], *kinds.pick(kind, attend), carry[1]), None

        # The backward pass of a scan gathers each layer again, and so keeps none whole.
        unroll, policies = self.architecture.is_unrolled and not self.is_sharded, jax.checkpoint_policies
        if self.recompute:
            layer = jax.checkpoint(layer, prevent_cse=unroll)
        elif not unroll:
            # A scan stores all that the backward pass reads. What follows from the products is quicker to make again.
            kept = policies.save_from_both_policies(
                policies.dots_saveable, policies.save_only_these_names(attention.SAVED)
            )
            layer = jax.checkpoint(layer, prevent_cse=False, policy=kept)
        start = (self._embed(tokens, positions), cache)
        (x, cache), _ = jax.lax.scan(layer, start, (weights, kinds.indices), unroll=unroll)
        return self.final_norm(x), cache

    def unrolled(self, rows: int) -> Callable[..., tuple[jax.Array, Any]]:
        """Return the same function with its layers taken apart, for a loop that decodes `rows` tokens at a time.

        A scan would copy each layer's weights out of the stack at every token, which takes longer than the arithmetic.
        """
        on_the_left = prefers_weights_on_the_left(rows) and not self.is_sharded
        graph, weights = nnx.split(_for_transposed_kernels(self.blocks) if on_the_left else self.blocks)
        layers = _each_layer(weights)
        layers = jax.tree.map_with_path(_transpose_kernel, layers) if on_the_left else layers

        def forward(tokens: jax.Array, positions: jax.Array, attend: Attend, cache: Any) -> tuple[jax.Array, Any]:
            x, kinds = self._embed(tokens, positions), _LayerKinds(self.architecture, positions)

            @jax.jit  # Traced once, however many layers there are.
            def layer(weights: Any, kind: Any, x: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
                return nnx.merge(graph, gathered(weights))(x, *kinds.pick(kind, attend), cache)

            for index, own in enumerate(layers):
                own = _layer_after(x, weights, index) if self.is_sharded else own
                x, cache = layer(own, None if kinds.indices is None else kinds.indices[index], x, cache)
            return self.final_norm(x), cache

        return forward

    def _embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        if self.architecture.scaled_embeddings:
            x *= self.architecture.width**0.5
        return x + self.position_embed(positions) if self.architecture.rope_theta is None else x


def _each_layer(stacked: Any) -> list[Any]:
    """Take the stack apart, with one compiled copying loop for each weight.

    XLA would compile one for each layer too if it knew the indices, so they pass through a loop that never runs. Its
    body rotates them, since XLA sees through anything simpler.
    """
    first = jax.tree.leaves(stacked)[0]
    never = largest_of_members(first.reshape(-1)[0] > jnp.inf)
    indices = list(map(jnp.uint32, range(len(first))))
    indices = jax.lax.while_loop(lambda _: never, lambda x: [*x[1:], x[0]], indices)
    return [jax.tree.map(lambda x, i=i: jax.lax.dynamic_index_in_dim(x, i, keepdims=False), stacked) for i in indices]


def _layer_after(x: jax.Array, stacked: Any, index: int) -> Any:
    """Take a layer's weights only once `x` is known. XLA would gather all layers first, even across a barrier."""
    zero = x[0, 0, 0] > jnp.inf
    return jax.tree.map(lambda stack: stack[index + zero], stacked)


def _transpose_kernel(path: Any, x: jax.Array) -> jax.Array:
    # The barrier keeps XLA from fusing this with the slice before it, into a loop that is three times as slow.
    return jax.lax.optimization_barrier(x).T if jax.tree_util.DictKey("kernel") in path and x.ndim == 2 else x


def _for_transposed_kernels(layers: Layer) -> Layer:
    """Return layers that take each matrix transposed, as the left factor of its product."""

    def product(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return times_transposed(x, kernel).astype(x.dtype)

    layers = nnx.clone(layers)
    for _, module in nnx.iter_modules(layers):
        if isinstance(module, nnx.Linear):
            module.dot_general = product
    return layers
