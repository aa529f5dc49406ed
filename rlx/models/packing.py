"""Lay a batch's real tokens end to end in blocks of one size, so that a pass costs as many blocks as they fill.

A block holds whole rows. A row is a completion's inputs: its prompt's last token, and then its own tokens up to the
last output that is wanted. After the rows comes the rest of each of their prompts, once:

    row 0 of prompt 0 | row 1 of prompt 0 | row 0 of prompt 1 | padding | prompt 0 | prompt 1 | padding

The number of blocks is traced, so one compiled program serves any lengths.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.models.attention import TILE, TiledAttention, Visible
from rlx.models.base import Attend, LanguageModel, Sequences, extents, in_lockstep
from rlx.models.fused_attention import ALIGNMENT, WholeRows, choose_kernel
from rlx.models.routing import AfterSampling
from rlx.parallel import devices

_SHORT_ROWS = 4  # For cuDNN, a block has room for this many times the rows that it holds at full length.


class Block(NamedTuple):
    """C inputs, of which the first O may be rows', and so have an output."""

    tokens: jax.Array  # [C]
    positions: jax.Array  # [C]
    attend: Attend
    places: jax.Array  # [O]: where each output belongs in the flattened `[B, G, T]`. Past its end for padding.
    targets: jax.Array  # [O]: the token that each output is for, or -1 for padding, which comes last.
    rows: jax.Array  # [C]: each input's row in the flattened `[B, G]`. A prompt's is one of its group.

    def outputs(self, model: LanguageModel, head: Callable[[jax.Array, jax.Array], Any]) -> Any:
        """Run the model and its head, and return the outputs `[O, ...]`. `AfterSampling` adds to a dict of them."""
        if isinstance(model, AfterSampling):
            both = model(self.tokens[None], self.positions[None], self.attend, self.rows[None])
            hidden, changed = (x[0, : len(self.places)] for x in both)
            return head(hidden, self.targets) | {"changed": changed}
        hidden, _ = model(self.tokens[None], self.positions[None], self.attend)
        return head(hidden[0, : len(self.places)], self.targets)

    def take(self, x: jax.Array) -> jax.Array:
        """Pick this block's entries `[O, ...]` from `[B, G, T, ...]`."""
        return jnp.asarray(x).reshape(-1, *x.shape[3:]).at[self.places].get(mode="fill", fill_value=0)

    def put(self, x: jax.Array, entries: jax.Array) -> jax.Array:
        """Write this block's `entries` into `x`."""
        return x.reshape(-1, *x.shape[3:]).at[self.places].set(entries, mode="drop").reshape(x.shape)


def block_tokens(rows: int, prompt_tokens: int, new_tokens: int, group_size: int) -> int:
    """Count the tokens of that many full-length rows, with their prompts."""
    return -(-rows // group_size) * (prompt_tokens - 1) + rows * new_tokens


def block_rows(rows: int, group_size: int, microbatches: int) -> int:
    """Count the full-length rows that a block holds, if a device's `rows` are to make that many blocks at most."""
    each = -(-rows // microbatches)
    return each if each < group_size else _round_up(each, group_size)


class Packing:
    """This device's share of the blocks. A batch of full-length rows gives each device about `microbatches`."""

    def __init__(self, model: LanguageModel, batch: Sequences, microbatches: int) -> None:
        groups, self._group_size, self._limit = batch.tokens.shape
        self._model, self._batch, self._kernel = model, jax.tree.map(jnp.asarray, batch), choose_kernel(model)
        count, prompt_tokens = groups * self._group_size, batch.prompts.tokens.shape[-1]
        rows = block_rows(-(-count // devices.axis_size()), self._group_size, microbatches)
        self.is_one_block = rows == count and devices.axis_size() == 1
        for_prompts = block_tokens(rows, prompt_tokens, 0, self._group_size)
        self._size = _round_up(rows * self._limit, TILE) + _round_up(for_prompts, TILE)
        # Where prompts are shorter than the longest, rows take their room.
        self._outputs = min(self._size, _round_up(count * self._limit, TILE))
        self._longest = _round_up(prompt_tokens - 1 + self._limit, ALIGNMENT[self._kernel])
        self._places = self._longest * (min(_SHORT_ROWS * rows, count) if self._kernel == "cudnn" else rows)

        self._group = jnp.arange(count) // self._group_size
        self._shared = batch.prompts.shared_lengths[self._group]
        lengths = extents(batch.mask).reshape(count)
        self._lengths = jnp.where(devices.my_share(lengths + self._prompt_sizes(lengths)), lengths, 0)

    def fold(self, visit: Callable[[Block, Any], Any], carry: Any) -> Any:
        """Return `carry` after `visit(block, carry)` for each block in turn."""

        def visit_next(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            left, carry = state
            taken = jnp.where(self._fits(left), left, 0)
            return left - taken, visit(self._block(taken), carry)

        return jax.lax.while_loop(lambda x: in_lockstep(self._model, x[0].any()), visit_next, (self._lengths, carry))[1]

    def only_block(self) -> Block:
        """Return all the rows as one block, which they fit if `is_one_block`."""
        return self._block(self._lengths)

    def _prompt_sizes(self, lengths: jax.Array) -> jax.Array:
        """Count the prompt's tokens at each group's first row that has a length, and 0 at the other rows."""
        is_present = (lengths > 0).reshape(-1, self._group_size)
        return (is_present & (is_present.cumsum(-1) == 1)).reshape(-1) * self._shared

    def _row_places(self, lengths: jax.Array) -> jax.Array:
        """Count the places that each row takes in `WholeRows`."""
        return (lengths > 0) * (self._shared + lengths if self._kernel == "splash" else self._longest)

    def _fits(self, lengths: jax.Array) -> jax.Array:
        """Mark as many rows from the first on as a block holds."""
        fits = _round_up(lengths.cumsum(), TILE) + self._prompt_sizes(lengths).cumsum() <= self._size
        return fits if self._kernel == "tiled" else fits & (self._row_places(lengths).cumsum() <= self._places)

    def _block(self, lengths: jax.Array) -> Block:
        """Lay out the rows whose `lengths` are not 0."""
        (prompts, completions, _), count = self._batch, len(lengths)
        sizes = jnp.concatenate([lengths, -lengths.sum(keepdims=True) % TILE, self._prompt_sizes(lengths)])
        starts = sizes.cumsum() - sizes
        prompt_starts = starts[count + 1 + self._group * self._group_size]

        piece, offset, is_real = locate(sizes, self._size)
        row, in_row, is_real = piece % (count + 1) % count, is_real & (piece < count), is_real & (piece != count)
        positions = jnp.where(is_real, in_row * self._shared[row] + offset, 0)
        previous = completions.reshape(count, -1).at[row, jnp.maximum(offset - 1, 0)].get(mode="clip")
        tokens = jnp.where(in_row & (offset > 0), previous, prompts.at(self._group[row], positions))
        places = jnp.where(in_row, row * self._limit + offset, completions.size)[: self._outputs]
        outputs = (places, completions.reshape(-1).at[places].get(mode="fill", fill_value=-1), row)

        if self._kernel == "tiled":
            own_start = jnp.where(is_real, starts[piece], self._size)
            prompt_end = jnp.where(in_row, prompt_starts[row] + self._shared[row], 0)
            visible = Visible(own_start, jnp.where(in_row, prompt_starts[row], self._size), prompt_end)
            return Block(tokens, positions, TiledAttention(visible, self._longest), *outputs)
        widths = self._row_places(lengths)
        owner, position, is_used = locate(widths, self._places)
        past_prompt = position - self._shared[owner]
        is_used &= past_prompt < lengths[owner]
        sources = jnp.where(past_prompt < 0, prompt_starts[owner] + position, starts[owner] + past_prompt)
        sources, segments = jnp.where(is_used, sources, self._size), jnp.where(is_used, owner, -1)
        found_at = jnp.where(is_real, (widths.cumsum() - widths)[row] + positions, self._places)
        return Block(tokens, positions, WholeRows(self._kernel, self._longest, sources, segments, found_at), *outputs)


def locate(sizes: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With pieces of these sizes end to end, find each of `count` places' piece, its offset, and whether it has one."""
    ends, at = sizes.cumsum(), jnp.arange(count)
    piece = jnp.minimum(jnp.zeros(count, int).at[ends].add(1, mode="drop").cumsum(), len(sizes) - 1)
    return piece, at - (ends - sizes)[piece], at < ends[-1]


def _round_up(size: Any, multiple: int) -> Any:
    return -(-size // multiple) * multiple
