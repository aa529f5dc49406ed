"""Sample groups of completions in one compiled program, whose cost follows the tokens that it draws.

`generate` samples whole completions. An episode is `open_episodes` and then a `take_turn` for each turn, which goes on
from the KV cache. A token's random key follows from its row's key and its position, so the order in which rows are
worked on never changes a sample.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.generation.cache import Cache, CachedAttention, DenseCache, cache_layout
from rlx.generation.decoding import Decoding, draw_token, keep_nucleus
from rlx.generation.stopping import STOPPED, Stopping
from rlx.models.base import LanguageModel, Prompts, in_lockstep
from rlx.models.logprobs import tempered_logits
from rlx.models.packing import locate
from rlx.models.routing import count_experts, empty_record, with_choices
from rlx.parallel import devices

_PIECE, _CPU_PIECES, _ACCELERATOR_PIECES = 32, 8, 256  # Prefill reads that many pieces of that many tokens at a time.
_REPLY_PIECE = 8  # A reply is often a few tokens, and the rest of its last piece is wasted.
_CPU_ROWS, _ACCELERATOR_ROWS = (128, 32, 8), 256  # Decoded at a time. A CPU takes fewer as rows end.
_STRIDE = 32  # Rows that are within one stride of each other's length are decoded together.
_FIRST_ROOM, _GROWTH = 512, 8
_GPU_TOKENS_PER_CHECK = 16


class Completions(NamedTuple):
    """Sampled tokens `[B, G, T]`, with 0 wherever `mask` is not set. A completion's end token is inside the mask."""

    tokens: jax.Array
    mask: jax.Array
    logprobs: jax.Array  # At the sampling temperature (1 if greedy), before top-p: what the trainer computes.
    entropies: jax.Array
    truncated: jax.Array  # [B, G]: reached the length limit without ending.
    turns: jax.Array | None = None  # Of episodes, as in a Rollout. Their `tokens` hold the environment's too.
    has_cut_turn: jax.Array | None = None  # Of episodes, as in a Rollout.
    tool_calls: jax.Array | None = None  # Of episodes with tools, as in a Rollout.
    experts: jax.Array | None = None  # Of a mixture of experts, as in a Rollout. A turn's cover its episode so far.


class Context(NamedTuple):
    """What each of N = B x G rows has read."""

    cache: Cache
    lengths: jax.Array  # [N]: the tokens in the cache.
    pending: jax.Array  # [N]: the latest token, which is not in the cache yet.
    room: jax.Array  # [N]: the tokens that may still be added.
    experts: jax.Array | None  # [N, positions, layers, K]: those that each token in the cache went through.

    @property
    def memory(self) -> "Memory":
        return self.cache, self.experts


Memory = tuple[Cache, jax.Array | None]  # What reading a token writes to.


def generate(
    model: LanguageModel, prompts: Prompts, key: jax.Array, decoding: Decoding, stopping: Stopping, first: Any = 0
) -> Completions:
    """Sample a group of completions for each prompt. The devices share the prompts.

    `first` is the place of the first prompt, where a larger set is sampled batch by batch.
    """
    size, limit = decoding.group_size, decoding.max_new_tokens

    def finish(decoder: "_Decoder", progress: _Progress, room: int) -> Completions:
        """Decode to the end. A cache must be cleared before use, so it grows only once a row needs the room."""
        progress = decoder.run(progress)
        if room == limit:
            return progress.completions(size)
        more, context = min(_GROWTH * room, limit) - room, progress.context

        def go_on() -> Completions:
            grown = context._replace(cache=context.cache.grow(more), room=context.room + more)  # type: ignore[union-attr]
            return finish(decoder, progress._replace(context=grown), room + more)

        is_cut = in_lockstep(model, jnp.any(progress.stop_state != STOPPED))
        return jax.lax.cond(is_cut, go_on, lambda: progress.completions(size))

    def sample_share(mine: Any) -> Completions:
        prompts, keys, temperature = mine
        room = limit if cache_layout(model) is DenseCache else min(limit, _FIRST_ROOM)
        decoder = _Decoder(model, keys, decoding.replace(temperature=temperature), stopping)
        return finish(decoder, _Progress.start(prefill(model, prompts, size, room, limit), limit), room)

    keys = row_keys(key, len(prompts.tokens), size, first)
    return devices.map_rows(sample_share, (prompts, keys, jnp.broadcast_to(decoding.temperature, keys.shape[:2])))


def open_episodes(model: LanguageModel, prompts: Prompts, group_size: int, room: int) -> Any:
    """Read the prompts, and return the Context of their groups. Each device keeps that of its share."""
    return devices.leave_on_device(prefill(model, devices.my_rows(prompts), group_size, room))


def take_turn(
    model: LanguageModel,
    kept: Any,
    replies: Prompts,
    is_live: jax.Array,
    key: jax.Array,
    decoding: Decoding,
    stopping: Stopping,
    first: Any = 0,
) -> tuple[Completions, Any]:
    """Read `replies` `[B, G, P]` into the Context that was `kept`, and sample a turn where `is_live` `[B, G]`."""
    count, size = is_live.shape
    whole = (replies, is_live, row_keys(key, count, size, first), jnp.broadcast_to(decoding.temperature, (count, size)))
    replies, is_live, keys, temperature = devices.my_rows(whole)
    context = extend(model, devices.pick_up(kept), Prompts(*(x.reshape(is_live.size, -1) for x in replies)))
    context = context._replace(room=context.room * is_live.reshape(-1))
    completions, context = decode(model, context, keys, decoding.replace(temperature=temperature), stopping)
    return devices.gather_rows(completions, count), devices.leave_on_device(context)


def row_keys(key: jax.Array, prompts: int, group_size: int, first: Any = 0) -> jax.Array:
    """Make each row's key `[B, G]` from its place in the whole batch, whichever device draws it."""
    rows = first * group_size + jnp.arange(prompts * group_size).reshape(prompts, group_size)
    return jax.vmap(jax.vmap(lambda row: jax.random.fold_in(key, row)))(rows)


def prefill(model: LanguageModel, prompts: Prompts, group_size: int, room: int, limit: int = 0) -> Context:
    """Read each prompt once, into a cache in which each row of its group has `room` for that many more tokens.

    `limit` is the room to which the cache may later grow.
    """
    (count, width), cache = prompts.tokens.shape, cache_layout(model).empty(model, prompts, group_size, room)
    memory = cache, empty_record(model, count * group_size, width - 1 + max(room, limit))
    cache, experts = _read(model, memory, prompts, jnp.arange(count) * group_size, jnp.zeros(count, int), _PIECE)
    experts = None if experts is None else experts[::group_size].repeat(group_size, 0)
    # A prompt that only pads a batch gets no room, and so no tokens.
    by_prompt = (prompts.shared_lengths, prompts.tokens[:, -1], room * prompts.mask[:, -1])
    lengths, pending, rooms = (jnp.repeat(x, group_size) for x in by_prompt)
    return Context(cache.share_prompts(), lengths, pending, rooms, experts)


def extend(model: LanguageModel, context: Context, replies: Prompts) -> Context:
    """Add tokens `[N, P]` that the model did not write. A row that lacks room for its reply is left with none."""
    counts = jnp.sum(replies.mask, -1)
    fits = counts <= context.room
    counts, rows, width = counts * fits, jnp.arange(len(counts)), replies.tokens.shape[1]
    tokens = jnp.pad(replies.tokens, [(0, 0), (1, 0)]).at[rows, width - counts].set(context.pending)
    joined = Prompts(tokens, jnp.arange(width + 1) >= width - counts[:, None])
    cache, experts = _read(model, context.memory, joined, rows, context.lengths, min(_REPLY_PIECE, _PIECE))
    return Context(cache, context.lengths + counts, tokens[:, -1], fits * (context.room - counts), experts)


def decode(
    model: LanguageModel, context: Context, keys: jax.Array, decoding: Decoding, stopping: Stopping
) -> tuple[Completions, Context]:
    """Sample each row until it stops, reaches `max_new_tokens`, or has no room. `keys` are from `row_keys`."""
    progress = _Decoder(model, keys, decoding, stopping).run(_Progress.start(context, decoding.max_new_tokens))
    return progress.completions(keys.shape[1]), progress.context


def _read(model: LanguageModel, memory: Memory, texts: Prompts, rows: Any, starts: Any, size: int) -> Memory:
    """Write all but the last token of each text into the cache's `rows`, from their positions `starts`.

    Texts are cut into pieces of `size`, and only those that hold tokens are read, so a long text costs others nothing.
    """
    piece, lengths = max(min(size, texts.tokens.shape[1] - 1), 2), texts.shared_lengths
    max_pieces = len(rows) * -(-(texts.tokens.shape[1] - 1) // piece)
    at_once = _PIECE // size * (_CPU_PIECES if jax.default_backend() == "cpu" else _ACCELERATOR_PIECES)
    at_once = min(max_pieces, at_once)
    pieces = -(-lengths // piece)
    table = [x.reshape(-1, at_once) for x in locate(pieces, -(-max_pieces // at_once) * at_once)]
    forward = _unrolled(model, at_once * piece) if isinstance(memory[0], DenseCache) else model

    def read_block(index: jax.Array, memory: Memory) -> Memory:
        text, number, is_real = (x[index, :, None] for x in table)
        offsets = number * piece + jnp.arange(piece)
        positions = jnp.where(is_real & (offsets < lengths[text]), starts[text] + offsets, -1)
        attend = CachedAttention(rows[text[:, 0]], positions)
        return _read_tokens(forward, texts.at(text, offsets), attend, *memory)[1]

    return jax.lax.fori_loop(0, in_lockstep(model, -(-pieces.sum() // at_once)), read_block, memory)


def _read_tokens(model: Any, tokens: Any, attend: CachedAttention, cache: Cache, experts: Any) -> tuple[Any, Memory]:
    """Read `tokens` into the cache and into any record of `experts`, and return their hidden states."""
    inputs = (tokens, jnp.maximum(attend.positions, 0), attend, cache)
    if experts is None:
        hidden, cache = model(*inputs)
        return hidden, (cache, None)
    record = experts.at[jnp.where(attend.positions >= 0, attend.rows[:, None], len(experts)), attend.positions]
    hidden, cache, chosen = with_choices(model, *inputs, record.get(mode="clip"))
    return hidden, (cache, record.set(chosen, mode="drop"))


def _unrolled(model: Any, rows: int) -> Callable[..., Any]:
    return model.unrolled(rows) if hasattr(model, "unrolled") else model


class _Progress(NamedTuple):
    context: Context
    drawn: jax.Array  # [N]: the tokens so far.
    stop_state: jax.Array  # [N]
    record: tuple[jax.Array, ...]  # [N, T]: tokens, log-probabilities and entropies.

    @classmethod
    def start(cls, context: Context, limit: int) -> "_Progress":
        rows = len(context.room)
        record = tuple(jnp.zeros((rows, limit), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32))
        is_padding = (context.room == 0) & (context.lengths == 0)  # Any other row with no room has been cut off.
        return cls(context, jnp.zeros(rows, int), jnp.where(is_padding, STOPPED, 0), record)

    @property
    def is_live(self) -> jax.Array:
        return (self.stop_state != STOPPED) & (self.context.room > 0) & (self.drawn < self.record[0].shape[1])

    def completions(self, group_size: int) -> Completions:
        tokens, logprobs, entropies = self.record
        arrays = (tokens, jnp.arange(tokens.shape[1]) < self.drawn[:, None], logprobs, entropies)
        by_row = Completions(*arrays, self.stop_state != STOPPED, experts=self.context.experts)
        return jax.tree.map(lambda x: x.reshape(-1, group_size, *x.shape[1:]), by_row)


def _stages(count: int, limit: int, has_experts: bool) -> list[tuple[int, int]]:
    """List the sizes of block in which `count` rows are decoded, each with the live rows at which it gives way."""
    if jax.default_backend() != "cpu":
        # A GPU decodes few rows no faster than many, and its kernel skips the rows that have ended.
        return [(count if jax.default_backend() == "gpu" else min(count, _ACCELERATOR_ROWS), 0)]
    many, some, few = _CPU_ROWS
    if limit <= 2 * _STRIDE or count <= 2 * few:  # Each size is compiled, which short completions would not repay.
        return [(min(count, many if has_experts else some), 0)]  # A block of any size reads most of the experts.
    return [(many, many - some)] * (count >= many) + [(min(count, some), few), (few, 0)]


class _Decoder:
    """A loop that decodes a block of live rows at a time. A row that ends gives its place to one that waits."""

    def __init__(self, model: LanguageModel, keys: jax.Array, decoding: Decoding, stopping: Stopping) -> None:
        count, backend = keys.shape[0] * keys.shape[1], jax.default_backend()
        self._model, self._stages = model, _stages(count, decoding.max_new_tokens, count_experts(model) > 0)
        self._tokens_per_check = _GPU_TOKENS_PER_CHECK if backend == "gpu" else 1
        self._forward, self._output_matrix = _unrolled(model, self._stages[-1][0]), model.output_matrix()
        self._keys, self._top_p = keys.reshape(count, *keys.shape[2:]), decoding.top_p
        self._temperatures = jnp.broadcast_to(decoding.temperature, keys.shape[:2]).reshape(count)
        self._transitions = jnp.asarray(stopping.transitions)

    def run(self, progress: _Progress) -> _Progress:
        for size, left in self._stages:
            progress = self._until(left, size, progress)
        return progress

    def _until(self, left: int, size: int, progress: _Progress) -> _Progress:
        """Decode `size` rows at a time, until no more than `left` are live."""

        def some_tokens(progress: _Progress) -> _Progress:
            # A GPU asks the host whether a loop goes on, unless its count is fixed.
            return jax.lax.fori_loop(0, self._tokens_per_check, lambda _, x: self._next_tokens(size, x), progress)

        return jax.lax.while_loop(lambda x: in_lockstep(self._model, x.is_live.sum()) > left, some_tokens, progress)

    def _next_tokens(self, size: int, progress: _Progress) -> _Progress:
        context, count = progress.context, len(progress.drawn)
        rows = jnp.arange(count)
        if size < count:  # The shortest first. Within a stride the same rows go on, and their cache stays near.
            rows = jax.lax.top_k(jnp.where(progress.is_live, -(context.lengths // _STRIDE), -jnp.inf), size)[1]
        is_live, drawn = progress.is_live[rows], progress.drawn[rows]
        positions = jnp.where(is_live, context.lengths[rows], -1)[:, None]
        attend = CachedAttention(rows, positions)
        hidden, (cache, experts) = _read_tokens(self._forward, context.pending[rows, None], attend, *context.memory)

        is_greedy = self._temperatures[rows] == 0
        temperature = jnp.where(is_greedy, 1.0, self._temperatures[rows])[:, None]
        logprobs = jax.nn.log_softmax(tempered_logits(hidden[:, 0], self._output_matrix, temperature))
        allowed = logprobs if self._top_p is None else keep_nucleus(logprobs, self._top_p)
        tokens = jax.vmap(draw_token)(jax.vmap(jax.random.fold_in)(self._keys[rows], drawn), allowed, is_greedy)
        chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=-1)[:, 0]
        entries = (tokens, chosen, -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1))

        live = jnp.where(is_live, rows, count)  # What is written past the last row is dropped.
        moved = jnp.zeros(count, int).at[live].set(1, mode="drop")
        pending = context.pending.at[live].set(tokens, mode="drop")
        return _Progress(
            Context(cache, context.lengths + moved, pending, context.room - moved, experts),
            progress.drawn + moved,
            progress.stop_state.at[live].set(self._transitions[progress.stop_state[rows], tokens], mode="drop"),
            tuple(x.at[live, drawn].set(new, mode="drop") for x, new in zip(progress.record, entries, strict=True)),
        )
