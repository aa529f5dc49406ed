"""A mixture of experts (arXiv:1701.06538) that drops no token, and whose arithmetic follows the active experts.

Each token's choices are sorted by expert and laid into tiles, so that a tile has one expert. `jax.lax.ragged_dot` says
the same in one call, but on a CPU it multiplies every token by every expert, and `vmap` refuses it unless all its
arguments are batched.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from rlx.models.attention import SAVED
from rlx.parallel.members import largest_of_members

_COPY_ROWS = 16  # A CPU copies out an expert's matrices in about the time that it multiplies this many rows by them.
_FEW_TOKENS = 1024  # An accelerator does some 300 operations for each byte that it reads, so copies would cost more.

Activation = Callable[[jax.Array], jax.Array]
Kernels = tuple[jax.Array, jax.Array]  # `[experts, width, hidden]`, and `[experts, activated, width]`.


class ExpertMatrices(nnx.Module):
    """A matrix for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        self.kernel = nnx.Param(jnp.zeros((experts, inputs, outputs)))


class Tiles(NamedTuple):
    """Where the K choices of each of N tokens lie, in M tiles of R rows."""

    rows: jax.Array  # [N, K]: the row of each choice, counted through all the tiles.
    tokens: jax.Array  # [M, R]: the token in each row, or N for none.
    experts: jax.Array  # [M]
    used: jax.Array  # The number of tiles that hold tokens. They come first.


def gate_weights(logits: jax.Array, chosen: jax.Array, normalised: bool) -> jax.Array:
    """Weigh the `chosen` experts `[N, K]` by a softmax of `logits`, over them alone if `normalised`, else over all."""
    scores = jnp.take_along_axis(logits if normalised else jax.nn.softmax(logits), chosen, -1)
    return jax.nn.softmax(scores) if normalised else scores


def through_experts(x: jax.Array, chosen: jax.Array, kernels: Kernels, activate: Activation) -> jax.Array:
    """Send each token of `x` `[N, width]` through the MLPs of its `chosen` experts, into `[N, K, width]`."""
    is_cpu = jax.default_backend() == "cpu"
    if not is_cpu and len(x) <= _FEW_TOKENS:  # As in decoding. Every expert reads every token, with nothing copied.
        at = chosen, jnp.arange(len(x))[:, None]
        return jax.checkpoint(lambda x, first, second: (activate(x @ first) @ second)[at])(x, *kernels)
    tiles = lay_out(chosen, len(kernels[0]))
    inputs = x.at[tiles.tokens].get(mode="fill", fill_value=0)
    if is_cpu:
        outputs = _tile_by_tile(activate, inputs, kernels, tiles.experts, tiles.used)
    else:  # An accelerator would be idle for most of a loop over small products.
        outputs = activate(inputs @ kernels[0][tiles.experts]) @ kernels[1][tiles.experts]
    return outputs.reshape(-1, x.shape[-1]).at[tiles.rows].get(unique_indices=True)


def lay_out(chosen: jax.Array, experts: int) -> Tiles:
    """Sort the choices `[N, K]` into tiles. Smaller ones hold less padding, but each copies its expert's matrices."""
    (count, active), choices = chosen.shape, chosen.reshape(-1)
    load = len(choices) / experts  # An expert costs (load / size + 1/2) (size + _COPY_ROWS) on a CPU.
    best = math.sqrt(2 * load * _COPY_ROWS) if jax.default_backend() == "cpu" else load / 2
    size = min(count, 8 * math.ceil(best / 8))
    max_tiles = (len(choices) + min(experts, len(choices)) * (size - 1)) // size  # However uneven the load is.
    so_far = (choices[:, None] == jnp.arange(experts)).cumsum(0)
    tiles = -(-so_far[-1] // size)
    rows = (tiles.cumsum() - tiles)[choices] * size + so_far[jnp.arange(len(choices)), choices] - 1
    tokens = jnp.full(max_tiles * size, count).at[rows].set(jnp.arange(len(choices)) // active)
    owners = jnp.minimum((jnp.arange(max_tiles)[:, None] >= tiles.cumsum()).sum(-1), experts - 1)
    return Tiles(rows.reshape(count, active), tokens.reshape(max_tiles, size), owners, largest_of_members(tiles.sum()))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tile_by_tile(activate: Activation, inputs: jax.Array, kernels: Kernels, experts: Any, used: Any) -> jax.Array:
    """Skip empty tiles, and finish each while it is in the cache. The count is traced, so the gradient is by hand."""
    return _forward(activate, inputs, kernels, experts, used)[0]


def _forward(activate: Activation, *arguments: Any) -> tuple[jax.Array, Any]:
    inputs, (first, second), experts, used = jax.tree.map(jnp.asarray, arguments)

    def add_tile(i: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        hidden = inputs[i] @ first[experts[i]]
        return results[0].at[i].set(activate(hidden) @ second[experts[i]]), results[1].at[i].set(hidden)

    zeros = jnp.zeros_like(inputs), jnp.zeros((*inputs.shape[:2], first.shape[-1]), inputs.dtype)
    outputs, hidden = (checkpoint_name(x, SAVED) for x in jax.lax.fori_loop(0, used, add_tile, zeros))
    return outputs, (hidden, *arguments)


def _backward(activate: Activation, saved: Any, d_outputs: jax.Array) -> tuple[jax.Array, Kernels, None, None]:
    hidden, inputs, kernels, experts, used = jax.tree.map(jnp.asarray, saved)

    def add_tile(i: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        def pull_back(x: jax.Array, kernel: jax.Array, d_kernel: jax.Array, d_y: jax.Array) -> tuple[Any, Any]:
            product = jnp.matmul(jax.lax.optimization_barrier(x.T), d_y, preferred_element_type=jnp.float32)
            d_kernel = jax.lax.dynamic_update_index_in_dim(d_kernel, d_kernel[experts[i]] + product, experts[i], 0)
            return jnp.einsum("ro,io->ri", d_y, kernel[experts[i]]), d_kernel

        activated, through_activation = jax.vjp(activate, hidden[i])
        d_activated, d_second = pull_back(activated, kernels[1], sums[2], d_outputs[i])
        d_tile, d_first = pull_back(inputs[i], kernels[0], sums[1], *through_activation(d_activated))
        return sums[0].at[i].set(d_tile), d_first, d_second

    zeros = jnp.zeros_like(inputs), *(jnp.zeros(x.shape) for x in kernels)
    d_inputs, d_first, d_second = jax.lax.fori_loop(0, used, add_tile, zeros)
    return d_inputs, (d_first.astype(inputs.dtype), d_second.astype(inputs.dtype)), None, None


_tile_by_tile.defvjp(_forward, _backward)
