"""A mixture of experts (arXiv:1701.06538) that drops no token, and whose arithmetic follows the active experts.

Each token's choices are sorted by expert and laid into tiles, so that a tile has one expert. `jax.lax.ragged_dot` says
the same in one call, but on a CPU it multiplies every token by every expert, and `vmap` refuses it unless all its
arguments are batched.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from rlx.models.attention import SAVED
from rlx.parallel.members import largest_of_members

_TILES_PER_EXPERT = 2  # At an even load. Smaller tiles hold less padding, but each reads its expert's matrix again.
_MIN_ROWS = 8


class Routing(NamedTuple):
    """Where the K choices of each of N tokens lie, in M tiles of R rows."""

    weights: jax.Array  # [N, K]: the share of each choice in its token's output.
    rows: jax.Array  # [N, K]: the row of each choice, counted through all the tiles.
    tokens: jax.Array  # [M, R]: the token in each row, or N for none.
    experts: jax.Array  # [M]
    used: jax.Array  # The number of tiles that hold tokens. They come first.

    def dispatch(self, x: jax.Array) -> jax.Array:
        """Copy the tokens `[N, width]` into tiles `[M, R, width]`."""
        return x.at[self.tokens].get(mode="fill", fill_value=0)

    def combine(self, tiles: jax.Array) -> jax.Array:
        """Sum each token's rows of `tiles` by their weights, into `[N, width]`."""
        chosen = tiles.reshape(-1, tiles.shape[-1]).at[self.rows].get(unique_indices=True)
        return jnp.sum(chosen * self.weights[..., None], axis=1)


def route(logits: jax.Array, active: int, normalised: bool) -> Routing:
    """Send each token to the `active` experts with its largest `logits` `[N, experts]`."""
    count, experts = logits.shape
    weights, chosen = jax.lax.top_k(jax.nn.softmax(logits), active)
    if normalised:
        weights /= weights.sum(-1, keepdims=True)

    choices = chosen.reshape(-1)
    size = max(-(-len(choices) // (experts * _TILES_PER_EXPERT)), min(count, _MIN_ROWS))
    max_tiles = (len(choices) + min(experts, len(choices)) * (size - 1)) // size  # However uneven the load is.
    so_far = (choices[:, None] == jnp.arange(experts)).cumsum(0)
    tiles = -(-so_far[-1] // size)
    rows = (tiles.cumsum() - tiles)[choices] * size + so_far[jnp.arange(len(choices)), choices] - 1
    tokens = jnp.full(max_tiles * size, count).at[rows].set(jnp.arange(len(choices)) // active)
    owners = jnp.minimum((jnp.arange(max_tiles)[:, None] >= tiles.cumsum()).sum(-1), experts - 1)
    return Routing(
        weights, rows.reshape(count, active), tokens.reshape(max_tiles, size), owners, largest_of_members(tiles.sum())
    )


class ExpertLinear(nnx.Module):
    """A matrix for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int, dtype: Any) -> None:
        self.dtype = dtype
        self.kernel = nnx.Param(jnp.zeros((experts, inputs, outputs)))

    def __call__(self, tiles: jax.Array, routing: Routing) -> jax.Array:
        return grouped_product(tiles.astype(self.dtype), self.kernel[...].astype(self.dtype), routing)


def grouped_product(tiles: jax.Array, kernel: jax.Array, routing: Routing) -> jax.Array:
    """Multiply each of `tiles` `[M, R, inputs]` by its expert's matrix in `kernel` `[experts, inputs, outputs]`."""
    if jax.default_backend() == "cpu":
        return checkpoint_name(_tile_by_tile(tiles, kernel, routing.experts, routing.used), SAVED)
    return tiles @ kernel[routing.experts]  # An accelerator would be idle for most of a loop over small products.


@jax.custom_vjp
def _tile_by_tile(tiles: jax.Array, kernel: jax.Array, experts: jax.Array, used: jax.Array) -> jax.Array:
    """Skip the empty tiles, and copy out one matrix at a time. The count is traced, so the gradient is by hand."""
    tiles, kernel = jnp.asarray(tiles), jnp.asarray(kernel)
    zeros = jnp.zeros((*tiles.shape[:2], kernel.shape[-1]), tiles.dtype)
    return jax.lax.fori_loop(0, used, lambda i, outputs: outputs.at[i].set(tiles[i] @ kernel[experts[i]]), zeros)


def _backward(saved: tuple[jax.Array, ...], d_outputs: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    tiles, kernel, experts, used = map(jnp.asarray, saved)

    def to_tile(i: jax.Array, d_tiles: jax.Array) -> jax.Array:
        return d_tiles.at[i].set(jnp.einsum("ro,io->ri", d_outputs[i], kernel[experts[i]]))

    def to_kernel(i: jax.Array, d_kernel: jax.Array) -> jax.Array:
        product = jnp.matmul(jax.lax.optimization_barrier(tiles[i].T), d_outputs[i], preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(d_kernel, d_kernel[experts[i]] + product, experts[i], 0)

    d_kernel = jax.lax.fori_loop(0, used, to_kernel, jnp.zeros(kernel.shape)).astype(kernel.dtype)
    return jax.lax.fori_loop(0, used, to_tile, jnp.zeros_like(tiles)), d_kernel, None, None


_tile_by_tile.defvjp(lambda *inputs: (_tile_by_tile(*inputs), inputs), _backward)
