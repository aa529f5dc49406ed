"""Note which experts a model's routers choose, and make it use those that the sampler chose.

A record of experts is `[..., layers, K]`, with an entry for each token that was read, at its position from the
prompt's first token.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rlx.models.architecture import Architecture
from rlx.models.base import Attend, LanguageModel, has_windows, is_sharded


class Choices(struct.PyTreeNode):
    """What the layers pass on in place of their cache. Each puts its router's choice into `experts`."""

    cache: Any
    experts: jax.Array  # [layers, tokens, K]. The layer whose turn it is comes first.
    replays: bool = struct.field(pytree_node=False)

    def swap(self, chosen: jax.Array) -> tuple[jax.Array, Self]:
        """Note a router's choice `[tokens, K]`, and return the experts that its layer is to use."""
        noted = jnp.concatenate([self.experts[1:], chosen[None].astype(self.experts.dtype)])
        return self.experts[0].astype(chosen.dtype) if self.replays else chosen, self.replace(experts=noted)


def count_experts(model: LanguageModel) -> int:
    """Count the experts in each of the model's layers, which is 0 for a dense model."""
    architecture = getattr(model, "architecture", None)
    return architecture.experts if isinstance(architecture, Architecture) else 0


def empty_record(model: Any, *shape: int) -> jax.Array | None:
    """Make a record for tokens of that shape, or None for a dense model."""
    if not count_experts(model):
        return None
    a = model.architecture
    return jnp.zeros((*shape, a.layers, a.active_experts), np.min_scalar_type(a.experts - 1))


def with_choices(
    forward: Callable[..., Any],
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: Any,
    record: jax.Array,
    replays: bool = False,
) -> tuple[jax.Array, Any, jax.Array]:
    """Call a model, and also return its routers' choices in the shape of `record`, which it uses if it `replays`."""

    def attend_within(queries: Any, keys: Any, values: Any, choices: Choices, **window: Any) -> tuple[Any, Choices]:
        mixed, cache = attend(queries, keys, values, choices.cache, **window)
        return mixed, choices.replace(cache=cache)

    by_layer = record.reshape(-1, *record.shape[-2:]).swapaxes(0, 1)
    hidden, choices = forward(tokens, positions, attend_within, Choices(cache, by_layer, replays))
    return hidden, choices.cache, choices.experts.swapaxes(0, 1).reshape(record.shape)


class AfterSampling:
    """A model for a pass over a rollout, with the sampler's `record` `[B, G, positions, layers, K]`. It cannot sample.

    If it `replays`, its layers use the recorded experts, and weigh them by their present routers.
    """

    def __init__(self, model: LanguageModel, record: jax.Array, replays: bool) -> None:
        self._model, self._record, self._replays = model, jnp.reshape(record, (-1, *record.shape[2:])), replays
        self.cache_shape, self.output_matrix = model.cache_shape, model.output_matrix
        self.has_windows, self.is_sharded = has_windows(model), is_sharded(model)

    def __call__(self, tokens: jax.Array, positions: jax.Array, attend: Attend, rows: Any = None) -> tuple[Any, Any]:
        """Return the hidden states, and the share of each token's sampled experts that the routers no longer choose.

        In place of a cache it takes each token's row of the flattened `[B, G]`.
        """
        sampled = self._record[rows, positions]
        hidden, _, chosen = with_choices(self._model, tokens, positions, attend, None, sampled, self._replays)
        return hidden, (sampled[..., None] != chosen[..., None, :]).all(-1).mean((-2, -1))
