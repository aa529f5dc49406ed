"""The KV cache, in two layouts. Each is read only as far as it is filled.

A cache has a row for each of N completions. `attend` writes one layer's new keys and values, attends to all that their
rows hold, and moves on to the next layer. Its `rows` `[n]` are those of the queries, and `positions` `[n, Q]` are -1
for padding. A layer with a sliding `window` keeps all its keys, and reads only those within it. Other axes: K KV heads,
D the size of a head, W the tokens of a page.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from rlx.models.attention import HIDDEN, Softmax
from rlx.models.base import LanguageModel, Prompts, Uncached, compute_dtype
from rlx.models.fused_attention import choose_kernel, cudnn_attention
from rlx.parallel.members import largest_of_members

_CPU_PAGE, _TPU_PAGE = 32, 128  # Tokens. On a CPU, heads smaller than 64 are read faster in pages of half the size.


class PagedCache(struct.PyTreeNode):
    """A pool of pages, for CPUs and TPUs. A group's rows share their prompt's pages, and then go on in their own.

    The prompts' pages come first. Then come every row's first page of its own, every row's second, and so on.
    """

    keys: jax.Array  # [layers, pages, K, D, W]
    values: jax.Array  # [layers, pages, K, W, D]
    shared: jax.Array  # [N]: how many of a row's tokens are in its prompt's pages.
    layer: jax.Array
    group_size: int = struct.field(pytree_node=False)
    prompt_pages: int = struct.field(pytree_node=False)  # Of each prompt.

    @classmethod
    def empty(cls, model: LanguageModel, prompts: Prompts, group_size: int, room: int) -> Self:
        (layers, heads, size), dtype = model.cache_shape, compute_dtype(model)
        on_cpu, (count, width) = _CPU_PAGE // (2 if size < 64 else 1), prompts.tokens.shape
        page = on_cpu if jax.default_backend() == "cpu" else _TPU_PAGE
        prompt_pages = -(-(width - 1) // page)
        pool = (layers, count * (prompt_pages + group_size * -(-room // page)), heads)
        keys, values = jnp.zeros((*pool, size, page), dtype), jnp.zeros((*pool, page, size), dtype)
        return cls(keys, values, prompts.shared_lengths.repeat(group_size), jnp.int32(0), group_size, prompt_pages)

    def share_prompts(self) -> Self:
        """Give every row the prompt that its group's first row has read. It is theirs already."""
        return self

    def grow(self, tokens: int) -> Self:
        """Make room for that many more tokens in each row."""
        padding = [(0, 0), (0, len(self.shared) * -(-tokens // self._page)), (0, 0), (0, 0), (0, 0)]
        return self.replace(keys=jnp.pad(self.keys, padding), values=jnp.pad(self.values, padding))

    def attend(
        self, rows: jax.Array, positions: jax.Array, *projections: jax.Array, window: Any
    ) -> tuple[jax.Array, Self]:
        (queries, keys, values), layer, page = projections, self.layer, self._page
        # A row's slots run through its pages in turn. Those between its prompt's end and its own first page are empty.
        rows, shared = rows[:, None], self.shared[rows, None]
        first_own = -(-shared // page) * page

        def slots_at(positions: jax.Array) -> jax.Array:
            return jnp.where(positions < shared, positions, positions - shared + first_own)

        def pages_at(slots: jax.Array) -> jax.Array:
            in_prompt = rows // self.group_size * self.prompt_pages + slots // page
            all_prompts = len(self.shared) // self.group_size * self.prompt_pages
            own = all_prompts + (slots - first_own) // page * len(self.shared) + rows
            return jnp.where(slots < first_own, in_prompt, own)

        slots = slots_at(positions)
        pages = jnp.where(slots >= 0, pages_at(slots), self.keys.shape[1])
        keys = self.keys.at[layer, pages, :, :, slots % page].set(keys.astype(self.keys.dtype), mode="drop")
        values = self.values.at[layer, pages, :, slots % page].set(values.astype(self.keys.dtype), mode="drop")

        (count, length, heads, size), kv_heads = queries.shape, keys.shape[2]
        by_head = (queries * size**-0.5).swapaxes(1, 2).reshape(count, kv_heads, -1, size)
        last_seen = jnp.tile(slots, heads // kv_heads)[..., None]
        first_page: Any = 0
        if window is not None:
            earliest = slots_at(jnp.maximum(positions + 1 - window, 0))
            first_seen = jnp.tile(earliest, heads // kv_heads)[..., None]
            first_page = -largest_of_members(-jnp.where(slots >= 0, earliest, earliest.max()).min()) // page

        def add_page(number: jax.Array, softmax: Softmax) -> Softmax:
            # A row that has no such page reads the pool's first, which costs no trip to memory.
            pages = jnp.where(number * page <= slots.max(-1), pages_at(number * page)[:, 0], 0)
            at = number * page + jnp.arange(page)
            sees = (at <= last_seen) & ((at < shared) | (at >= first_own))[:, None]
            if window is not None:
                sees &= at >= first_seen
            scores = jnp.where(sees[:, None], _product(by_head, keys, layer, pages), HIDDEN)
            return softmax.add(scores, lambda weights: _product(weights, values, layer, pages))

        filled = largest_of_members(slots.max()) // page + 1
        mixed = jax.lax.fori_loop(first_page, filled, add_page, Softmax.empty(by_head.shape)).mean
        mixed = mixed.astype(queries.dtype).reshape(count, heads, length, size).swapaxes(1, 2)
        return mixed, self.replace(keys=keys, values=values, layer=(layer + 1) % len(keys))

    @property
    def _page(self) -> int:
        return self.keys.shape[-1]


def _product(left: jax.Array, pool: jax.Array, layer: jax.Array, pages: jax.Array) -> jax.Array:
    """Compute `left @ pool[layer, pages]` in float32."""
    if jax.default_backend() != "cpu" or left.shape[-2] > 1 or left.shape[-1] % 2:
        right = pool.at[layer, pages].get(mode="clip")
        return jnp.matmul(left.astype(right.dtype), right, preferred_element_type=jnp.float32)
    # With one query, XLA reads the pages in place for two sums taken together. For a matrix product it would copy
    # them out first, and it gives a lone sum to a library that is ten times slower here.
    half = left.shape[-1] // 2
    terms = tuple(
        left[..., part, None].astype(jnp.float32) * pool.at[layer, pages, :, part].get(mode="clip")[:, :, None]
        for part in (slice(half), slice(half, None))
    )
    first, second = jax.lax.reduce(terms, (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (left.ndim - 1,))
    return first + second


class DenseCache(struct.PyTreeNode):
    """An array `[N, tokens, K, D]` for each layer, which cuDNN reads up to each row's length.

    A loop over pages would have a GPU ask the host at each of them whether to go on.
    """

    layers: tuple[tuple[jax.Array, jax.Array], ...]  # Keys and values. The layer whose turn it is comes first.
    group_size: int = struct.field(pytree_node=False)
    is_fused: bool = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, model: LanguageModel, prompts: Prompts, group_size: int, room: int) -> Self:
        (layers, heads, size), (count, width) = model.cache_shape, prompts.tokens.shape
        zeros = jnp.zeros((count * group_size, width - 1 + room, heads, size), compute_dtype(model))
        return cls(((zeros, zeros),) * layers, group_size, choose_kernel(model) == "cudnn")

    def share_prompts(self) -> Self:
        """Give every row the prompt that its group's first row has read."""
        return jax.tree.map(lambda x: x[:: self.group_size].repeat(self.group_size, 0), self)

    def attend(
        self, rows: jax.Array, positions: jax.Array, *projections: jax.Array, window: Any
    ) -> tuple[jax.Array, Self]:
        queries, cache = projections[0], self.write(rows, positions, *projections[1:])
        (keys, values), typed = cache.layers[-1], queries.astype(cache.layers[-1][0].dtype)
        is_every_row = positions.shape == (len(keys), 1)  # A token for each, which the engine gives in their order.
        if is_every_row and window is None:
            attend = cudnn_attention if self.is_fused else jax.nn.dot_product_attention
            mixed = attend(typed, keys, values, key_value_seq_lengths=jnp.maximum(positions[:, 0], 0) + 1)
        else:
            at, last_seen = jnp.arange(keys.shape[1]), positions[:, None, :, None]
            sees = at <= last_seen if window is None else (at <= last_seen) & (at > last_seen - window)
            keys, values = (keys, values) if is_every_row else (keys[rows], values[rows])
            mixed = jax.nn.dot_product_attention(typed, keys, values, mask=sees)
        return mixed.astype(queries.dtype), cache

    def write(self, rows: jax.Array, positions: jax.Array, *new: jax.Array) -> Self:
        at = (jnp.where(positions >= 0, rows[:, None], len(self.layers[0][0])), positions)
        written = tuple(x.at[at].set(y.astype(x.dtype), mode="drop") for x, y in zip(self.layers[0], new, strict=True))
        return self.replace(layers=(*self.layers[1:], written))


Cache = PagedCache | DenseCache


def cache_layout(model: LanguageModel) -> type[Cache]:
    """Choose the layout for this model on this machine."""
    return DenseCache if jax.default_backend() == "gpu" or isinstance(model, Uncached) else PagedCache


@dataclasses.dataclass(frozen=True, eq=False)
class CachedAttention:
    """The `Attend` for new tokens at `positions` of the cache's `rows`."""

    rows: jax.Array
    positions: jax.Array

    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Cache, window: Any = None
    ) -> tuple[jax.Array, Cache]:
        return cache.attend(self.rows, self.positions, queries, keys, values, window=window)

    def on_whole_sequences(self, module: Callable[..., Any], tokens: jax.Array, cache: DenseCache) -> tuple[Any, Cache]:
        cache = cache.write(self.rows, self.positions, tokens[..., None, None], tokens[..., None, None])
        logits = module(cache.layers[0][0][self.rows, :, 0, 0].astype(jnp.int32))
        return jnp.take_along_axis(logits, jnp.maximum(self.positions, 0)[..., None], axis=1), cache
