"""What the sampler and the trainer need of a language model, and the batches of tokens that they give it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from rlx.parallel.devices import largest_of_devices
from rlx.parallel.members import largest_of_members


class Attend(Protocol):
    def __call__(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, cache: Any, window: Any = None
    ) -> tuple[jax.Array, Any]:
        """Compute one layer's causal attention, scaled by 1 / sqrt(D). It owns the masks and the KV cache's layout.

        `queries` are `[N, T, heads, D]`, and `keys` and `values` are `[N, T, KV heads, D]`, after any rotation. It
        returns a result in the shape of `queries`, and the cache to give to the next layer's call.

        With a `window`, which may be traced, a query sees only that many keys, up to and including its own. A model
        that gives one must set `has_windows`, so that it gets a kernel that honours it.
        """


class LanguageModel(Protocol):
    """A causal model in which tokens meet only in `attend`.

    A row of its input may hold pieces of many sequences, so it must take each token's place from `positions`.
    """

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """The calls of `attend` in one pass, the KV heads, and the size of a head."""

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, cache: Any = None
    ) -> tuple[jax.Array, Any]:
        """Return the hidden states `[N, T, width]` after `tokens` `[N, T]`, and the cache from the last `attend`."""

    def output_matrix(self) -> jax.Array | None:
        """Return `[vocabulary, width]`, whose transpose takes hidden states to logits. None if they are the logits."""


class Uncached:
    """A LanguageModel around any causal function from tokens `[N, T]` to logits `[N, T, V]`.

    It is given whole sequences, so sampling reads every sequence again for each token, and no prompt is shared.
    """

    cache_shape = (1, 1, 1)  # What is cached is the token itself.

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, tokens: jax.Array, positions: jax.Array, attend: Any, cache: Any = None) -> tuple[Any, Any]:
        return attend.on_whole_sequences(self.module, tokens, cache)

    def output_matrix(self) -> None:
        return None


def compute_dtype(model: LanguageModel) -> Any:
    """Return the dtype of the model's matrix products, which is also its KV cache's."""
    matrix = model.output_matrix()
    return jnp.dtype(jnp.float32) if matrix is None else matrix.dtype


def has_windows(model: LanguageModel) -> bool:
    """Tell whether any of the model's layers gives `attend` a sliding window."""
    return getattr(model, "has_windows", False)


def is_sharded(model: LanguageModel) -> bool:
    """Tell whether a pass through the model gathers its weights from all the devices."""
    return getattr(model, "is_sharded", False)


def in_lockstep(model: LanguageModel, count: jax.Array) -> jax.Array:
    """Agree on the count or condition of a loop that calls the model, with all that must make the same calls.

    Those are a sweep's members and, with sharded weights, the other devices. One that has no work left idles along.
    """
    count = largest_of_members(count)
    return largest_of_devices(count) if is_sharded(model) else count


class Prompts(NamedTuple):
    """Token ids `[B, P]`, padded on the left, and the mask of the real ones."""

    tokens: Any
    mask: Any

    @classmethod
    def pad(cls, rows: Sequence[Sequence[int]], length: int) -> "Prompts":
        length = max(length, 2)  # The shared part, which is all but the last token, must have a size.
        tokens, mask = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
        for index, row in enumerate(rows):
            tokens[index, length - len(row) :], mask[index, length - len(row) :] = row, True
        return cls(tokens, mask)

    @property
    def shared_lengths(self) -> jax.Array:
        """The tokens `[B]` that a group shares. A prompt's last token is the first input of each completion."""
        return jnp.maximum(jnp.sum(self.mask, -1) - 1, 0)

    def at(self, prompt: jax.Array, position: jax.Array) -> jax.Array:
        """Return the token at `position` of the prompt at index `prompt`, counting from its first real token."""
        padding = self.mask.shape[-1] - jnp.sum(self.mask, -1)
        return jnp.asarray(self.tokens).at[prompt, padding[prompt] + position].get(mode="clip")


class Sequences(NamedTuple):
    """B prompts with G completions each. `mask` marks the tokens at which an output is wanted."""

    prompts: Prompts
    tokens: Any  # [B, G, T]
    mask: Any  # [B, G, T]

    def after_reading(self) -> "Sequences":
        """Move the mask on, in `[B, G, T + 1]`: from the state that predicts a token to the one that has read it."""
        rows = [(0, 0), (0, 0)]
        return Sequences(self.prompts, jnp.pad(self.tokens, [*rows, (0, 1)]), jnp.pad(self.mask, [*rows, (1, 0)]))


def extents(mask: jax.Array) -> jax.Array:
    """Count the tokens of each row up to the last that `mask` marks."""
    return jnp.where(mask, jnp.arange(mask.shape[-1]) + 1, 0).max(-1)
