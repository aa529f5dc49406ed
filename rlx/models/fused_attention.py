"""Attention within a block of packed tokens, by an accelerator's own kernel.

These kernels cannot share a prompt between rows. So each row gets a copy of its prompt's queries, keys and values in
front of its own, and the kernel sees plain causal sequences. The projections are still computed once.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from rlx.errors import UserError
from rlx.models.base import LanguageModel, Uncached, compute_dtype, has_windows

Kernel = Literal["tiled", "cudnn", "splash", "uncached"]

ALIGNMENT = {"tiled": 1, "cudnn": 64, "splash": 128, "uncached": 1}  # Of the sequences that each is given.

_HEAD_SIZES = (64, 128)


def choose_kernel(model: LanguageModel) -> Kernel:
    """Choose how the model attends on this machine. "tiled" is that of attention.py, and runs anywhere."""
    if isinstance(model, Uncached):
        return "uncached"
    if model.cache_shape[2] not in _HEAD_SIZES or has_windows(model):  # The others' masks cannot be traced.
        return "tiled"
    if jax.default_backend() == "tpu":
        return "splash"
    return "cudnn" if has_cudnn() and compute_dtype(model) == jnp.bfloat16 else "tiled"


def has_cudnn() -> bool:
    """Tell whether the device is an NVIDIA GPU from Ampere on, which cuDNN's attention needs."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def cudnn_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, *, key_value_seq_lengths: jax.Array, is_causal: bool = False
) -> jax.Array:
    """Call cuDNN's kernel, or where there is none XLA's, which computes the same.

    No length may be 0. Past a row's length, the outputs and the gradients may hold anything.
    """
    # In JAX 0.10, vmap needs both lengths to have the members' axis whenever the queries do. This lends it to them.
    lengths = jnp.where(queries[:, 0, 0, 0] > 0, key_value_seq_lengths, key_value_seq_lengths)
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        is_causal=is_causal,
        query_seq_lengths=jnp.minimum(lengths, queries.shape[1]),
        key_value_seq_lengths=lengths,
        implementation="cudnn" if has_cudnn() else "xla",
    )


class WholeRows(NamedTuple):
    """The `Attend` of one block, whose rows it lays out again as S places, each row with a prompt of its own."""

    kernel: Kernel
    longest: int  # No row has more tokens. Except for splash attention, every row takes this many places.
    sources: jax.Array  # [S]: the token of the block at each place. Past the block's end where there is none.
    segments: jax.Array  # [S]: the row at each place, or -1.
    places: jax.Array  # [C]: where each token of the block is found again.

    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, window: Any = None
    ) -> tuple[jax.Array, Any]:
        if window is not None:
            raise UserError(f"{self.kernel} attention takes no sliding window: set has_windows = True on the model")
        attend = self._splash if self.kernel == "splash" else self._cudnn
        return self._packed(attend(*map(self._copied, (queries, keys, values)))), cache

    def on_whole_sequences(self, module: Callable[..., Any], tokens: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        logits = module(self._copied(tokens).reshape(-1, self.longest))
        return self._packed(logits.reshape(-1, logits.shape[-1])), cache

    def _copied(self, x: jax.Array) -> jax.Array:
        return x[0].at[self.sources].get(mode="fill", fill_value=0)

    def _packed(self, x: jax.Array) -> jax.Array:
        return x.at[self.places].get(mode="fill", fill_value=0)[None]

    def _cudnn(self, *projections: jax.Array) -> jax.Array:
        lengths = jnp.maximum((self.segments >= 0).reshape(-1, self.longest).sum(-1), 1)
        rows = (x.reshape(-1, self.longest, *x.shape[1:]) for x in projections)
        mixed = cudnn_attention(*rows, key_value_seq_lengths=lengths, is_causal=True)
        return mixed.reshape(projections[0].shape)

    def _splash(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        by_head = (x.swapaxes(0, 1) for x in (queries * queries.shape[-1] ** -0.5, keys, values))
        return _splash_attention(self.longest, self.segments, *by_head).swapaxes(0, 1)


def _splash_kernel(longest: int, segments: jax.Array, *projections: jax.Array) -> jax.Array:
    """Attend within segments, on `[heads, S, D]`."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    heads, size, _ = projections[0].shape
    # The kernel skips only what a fixed mask hides, and no row reaches further back than the longest can.
    mask = splash.MultiHeadMask([splash.LocalMask((size, size), (longest, 0), 0)] * heads)
    kernel = splash.make_splash_mha_single_device(mask, interpret=jax.default_backend() != "tpu")
    with _own_precision(projections[0]):
        return kernel(*projections, splash.SegmentIds(segments, segments))


def _splash_forward(longest: int, segments: jax.Array, *projections: jax.Array) -> tuple[jax.Array, Any]:
    with _own_precision(projections[0]):
        return jax.vjp(functools.partial(_splash_kernel, longest, segments), *projections)


def _splash_backward(_: int, pull_back: Any, d_mixed: jax.Array) -> tuple[Any, ...]:
    with _own_precision(d_mixed):
        return None, *pull_back(d_mixed)


# The gradient is the kernel's own. It would otherwise be traced later, at the step's precision.
_splash_attention = jax.custom_vjp(_splash_kernel, nondiff_argnums=(0,))
_splash_attention.defvjp(_splash_forward, _splash_backward)


def _own_precision(x: jax.Array) -> Any:
    """Ask for the precision of `x`: a TPU's kernel compiler refuses a step's float32 products of bfloat16 factors."""
    return jax.default_matmul_precision(x.dtype.name)
