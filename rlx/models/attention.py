"""Attention within a block of packed tokens, in plain XLA. Its cost follows the keys that each query can see.

Queries are cut into tiles. The keys that a tile can see are two runs: its queries' prompts, and everything from
the start of its first query's row to its own end. They are read a window at a time under a running softmax, as in
FlashAttention (arXiv:2205.14135). The number of windows is traced, so the backward pass is written by hand.

Axes: C tokens of the block, M tiles in a batch, Q queries of a tile, W keys of a window, K KV heads, R query heads
for each of those, D the size of a head.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rlx.parallel.members import largest_of_members

HIDDEN = -1e30  # Finite, so that a query with nothing to attend to (padding) gives numbers and not NaN.
SAVED = "attention"  # The name of what a rematerialised layer should keep.

TILE = 32
_SHORT_ROW = 128  # Tokens. Such rows read TILE keys at a time, and longer ones twice as many.


class Visible(NamedTuple):
    """The keys that a query sees: from `own_start` up to itself, and from `prompt_start` to before `prompt_end`.

    A run that is empty starts at the block's end, and ends at 0.
    """

    own_start: jax.Array
    prompt_start: jax.Array
    prompt_end: jax.Array

    def within(self, sliding_window: Any) -> "Visible":
        """Keep only the last `sliding_window` keys of each query `[C]`. A row goes on from its prompt's end."""
        size = len(self.own_start)
        earliest = jnp.arange(size) + 1 - sliding_window
        prompt_start = jnp.maximum(self.prompt_start, self.prompt_end - (self.own_start - earliest))
        sees_prompt = prompt_start < self.prompt_end
        own_start = jnp.maximum(self.own_start, earliest)
        return Visible(own_start, jnp.where(sees_prompt, prompt_start, size), sees_prompt * self.prompt_end)


class Softmax(NamedTuple):
    """A softmax-weighted mean of values, part way through the keys."""

    peak: jax.Array
    total: jax.Array
    mixed: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        return cls(jnp.full((*shape[:-1], 1), HIDDEN), jnp.zeros((*shape[:-1], 1)), jnp.zeros(shape))

    def add(self, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "Softmax":
        """Take in more `scores`. `mix` multiplies their weights by their values."""
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        return Softmax(peak, self.total * fade + weights.sum(-1, keepdims=True), self.mixed * fade + mix(weights))

    @property
    def mean(self) -> jax.Array:
        return self.mixed / jnp.maximum(self.total, 1)


class _Tiles(NamedTuple):
    """A batch of tiles that need about as many windows. A block's have one more axis, in front."""

    queries: jax.Array  # [M, Q]: their places in the block.
    visible: Visible  # [M, Q]
    runs: Visible  # [M, 1]: what any of a tile's queries sees.
    windows: jax.Array
    offsets: jax.Array  # [W]: from 0 up.

    def window(self, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the places `[M, W]` of a window's keys, and which of them each query sees, `[M, 1, 1, Q, W]`."""
        at = number * len(self.offsets) + self.offsets
        past_prompts = at - jnp.maximum(self.runs.prompt_end - self.runs.prompt_start, 0)
        places = jnp.where(past_prompts < 0, self.runs.prompt_start + at, self.runs.own_start + past_prompts)
        keys, (own_start, prompt_start, prompt_end) = places[:, None], (x[..., None] for x in self.visible)
        in_prompt, in_own = (
            (prompt_start <= keys) & (keys < prompt_end),
            (own_start <= keys) & (keys <= self.queries[..., None]),
        )
        return places, jnp.where(past_prompts[:, None] < 0, in_prompt, in_own)[:, None, None]


class TiledAttention:
    """The `Attend` of one block, whose size is a multiple of TILE. No tile holds both a row and a prompt."""

    def __init__(self, visible: Visible, longest: int) -> None:
        self._visible, self._longest, size = visible, longest, len(visible.own_start)
        # Every tile of a batch pays for the windows of its longest. Long rows differ most, and so get small batches.
        window, tiles = (TILE, 20) if longest <= _SHORT_ROW else (2 * TILE, 6)
        batches = -(-size // (TILE * (tiles if jax.default_backend() == "cpu" else 128)))
        queries = jnp.arange(-(-size // (TILE * batches)) * batches * TILE).reshape(-1, TILE)
        visible = Visible(
            *(x.at[queries].get(mode="fill", fill_value=end) for x, end in zip(visible, (size, size, 0), strict=True))
        )
        runs = Visible(visible.own_start.min(-1), visible.prompt_start.min(-1), visible.prompt_end.max(-1))
        keys = jnp.maximum(runs.prompt_end - runs.prompt_start, 0) + queries[:, -1] + 1 - runs.own_start
        windows = jnp.where(runs.own_start < size, -(-keys // window), 0)
        order = jnp.argsort(windows).reshape(batches, -1)
        sorted_tiles = jax.tree.map(lambda x: x[order], (queries, visible, Visible(*(x[:, None] for x in runs))))
        offsets = jnp.broadcast_to(jnp.arange(window), (batches, window))
        self._tiles = _Tiles._make([*sorted_tiles, largest_of_members(windows[order].max(-1)), offsets])
        self._order, self._back = order, jnp.argsort(order.reshape(-1))[: size // TILE]

    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, window: Any = None
    ) -> tuple[jax.Array, Any]:
        if window is not None:
            return TiledAttention(self._visible.within(window), self._longest)(queries, keys, values, cache)
        kv_heads, head_size = keys.shape[-2:]
        by_tile = (queries * head_size**-0.5).reshape(len(self._back), TILE, kv_heads, -1, head_size)
        batches = by_tile.at[self._order].get(mode="fill", fill_value=0, unique_indices=True)
        mixed = _attend(jnp.moveaxis(batches, 2, 4), keys[0], values[0], self._tiles)
        mixed = jnp.moveaxis(mixed, 4, 2).reshape(-1, *by_tile.shape[1:]).at[self._back].get(unique_indices=True)
        return mixed.reshape(queries.shape), cache


def _product(axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(axes, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _read(x: jax.Array, places: jax.Array) -> jax.Array:
    return x.at[places].get(mode="clip").swapaxes(1, 2)


@jax.custom_vjp
def _attend(queries: jax.Array, keys: jax.Array, values: jax.Array, tiles: _Tiles) -> jax.Array:
    """Attend with queries `[batches, M, K, R, Q, D]` to keys and values `[C, K, D]`."""
    return _forward(queries, keys, values, tiles)[0]


def _forward(queries: jax.Array, keys: jax.Array, values: jax.Array, tiles: _Tiles) -> tuple[jax.Array, Any]:
    def attend_batch(batch: tuple[jax.Array, _Tiles]) -> tuple[jax.Array, jax.Array]:
        queries, tiles = batch

        def add_window(number: jax.Array, softmax: Softmax) -> Softmax:
            places, sees = tiles.window(number)
            scores = jnp.where(sees, _product("mkrqd,mkwd->mkrqw", queries, _read(keys, places)), HIDDEN)
            return softmax.add(scores, lambda weights: _product("mkrqw,mkwd->mkrqd", weights, _read(values, places)))

        softmax = jax.lax.fori_loop(0, tiles.windows, add_window, Softmax.empty(queries.shape))
        return softmax.mean.astype(queries.dtype), softmax.peak + jnp.log(jnp.maximum(softmax.total, 1))

    mixed, log_totals = (checkpoint_name(x, SAVED) for x in jax.lax.map(attend_batch, (queries, tiles)))
    return mixed, (queries, keys, values, tiles, mixed, log_totals)


def _backward(saved: Any, d_mixed: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    queries, keys, values, tiles, mixed, log_totals = saved
    baselines = jnp.sum(d_mixed * mixed, -1, keepdims=True, dtype=jnp.float32)

    def add_batch(d_keys_values: tuple[jax.Array, jax.Array], batch: Any) -> Any:
        queries, tiles, d_mixed, log_totals, baselines = batch
        # Transposed once here, or a CPU would transpose the scores of every window.
        queries_t, d_mixed_t = jax.lax.optimization_barrier([jnp.moveaxis(x, -1, 2) for x in (queries, d_mixed)])

        def summed_over_queries(left: jax.Array, right: jax.Array) -> jax.Array:
            return jnp.moveaxis(_product("mkdrq,mkrqw->mkdw", left, right.astype(left.dtype)), -1, 1)

        def add_window(number: jax.Array, sums: Any) -> Any:
            d_queries, d_keys, d_values = sums
            places, sees = tiles.window(number)
            window = _read(keys, places)
            weights = jnp.where(sees, jnp.exp(_product("mkrqd,mkwd->mkrqw", queries, window) - log_totals), 0)
            d_scores = weights * (_product("mkrqd,mkwd->mkrqw", d_mixed, _read(values, places)) - baselines)
            return (
                d_queries + _product("mkrqw,mkwd->mkrqd", d_scores, window),
                d_keys.at[places].add(summed_over_queries(queries_t, d_scores), mode="drop"),
                d_values.at[places].add(summed_over_queries(d_mixed_t, weights), mode="drop"),
            )

        sums = jax.lax.fori_loop(0, tiles.windows, add_window, (jnp.zeros(queries.shape), *d_keys_values))
        return sums[1:], sums[0]

    zeros = jnp.zeros(keys.shape)
    (d_keys, d_values), d_queries = jax.lax.scan(
        add_batch, (zeros, zeros), (queries, tiles, d_mixed, log_totals, baselines)
    )
    return d_queries.astype(queries.dtype), d_keys.astype(keys.dtype), d_values.astype(values.dtype), None


_attend.defvjp(_forward, _backward)
