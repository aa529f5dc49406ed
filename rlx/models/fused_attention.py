"""Attention within a block of packed tokens, by an accelerator's own kernel.

These kernels cannot share a prompt between rows. So each row gets a copy of its prompt's queries, keys and values in
front of its own, and the kernel sees plain causal sequences. The projections are still computed once.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from rlx.models.base import LanguageModel, Uncached, compute_dtype

Kernel = Literal["tiled", "cudnn", "splash", "uncached"]

ALIGNMENT = {"tiled": 1, "cudnn": 64, "splash": 128, "uncached": 1}  # Of the sequences that each is given.

_HEAD_SIZES = (64, 128)


def choose_kernel(model: LanguageModel) -> Kernel:
    """Choose how the model attends on this machine. "tiled" is that of attention.py, and runs anywhere."""
    if isinstance(model, Uncached):
        return "uncached"
    if model.cache_shape[2] not in _HEAD_SIZES:
        return "tiled"
    if jax.default_backend() == "tpu":
        return "splash"
    return "cudnn" if has_cudnn() and compute_dtype(model) == jnp.bfloat16 else "tiled"


def has_cudnn() -> bool:
    """Say whether the device is an NVIDIA GPU from Ampere on, which cuDNN's attention needs."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def cudnn_attention(queries: jax.Array, keys: jax.Array, values: jax.Array, **options: Any) -> jax.Array:
    """Call cuDNN's kernel, or where there is none XLA's, which computes the same."""
    implementation: Any = "cudnn" if has_cudnn() else "xla"
    return jax.nn.dot_product_attention(queries, keys, values, implementation=implementation, **options)


class WholeRows(NamedTuple):
    """The `Attend` of one block, whose rows it lays out again as S places, each row with a prompt of its own."""

    kernel: Kernel
    longest: int  # No row has more tokens. Except for splash attention, every row takes this many places.
    sources: jax.Array  # [S]: the token of the block at each place. Past the block's end where there is none.
    segments: jax.Array  # [S]: the row at each place, or -1.
    places: jax.Array  # [C]: where each token of the block is found again.

    def __call__(self, queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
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
        mixed = cudnn_attention(*rows, is_causal=True, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        return mixed.reshape(projections[0].shape)

    def _splash(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        size, heads, head_size = queries.shape
        # The kernel skips only what a fixed mask hides, and no row reaches further back than the longest can.
        mask = splash.MultiHeadMask([splash.LocalMask((size, size), (self.longest, 0), 0)] * heads)
        kernel = splash.make_splash_mha_single_device(mask, interpret=jax.default_backend() != "tpu")
        by_head = (x.swapaxes(0, 1) for x in (queries * head_size**-0.5, keys, values))
        return kernel(*by_head, splash.SegmentIds(self.segments, self.segments)).swapaxes(0, 1)
