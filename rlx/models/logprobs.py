"""Compute a model's output at each real token of a batch, with a head that gives a log-probability or a value."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlx.models.base import LanguageModel, Prompts, Sequences, Uncached, has_windows, is_sharded
from rlx.models.network import Params
from rlx.models.packing import Block, Packing
from rlx.models.projection import times_transposed
from rlx.parallel import devices
from rlx.parallel.members import largest_of_members

LOGITS_PER_CHUNK = 2**25  # 128 MiB in float32.

# From hidden states `[N, width]` and the tokens `[N]` that follow them, to a tree of float32 arrays `[N, ...]`.
# The last tokens may be -1, for padding.
Head = Callable[[jax.Array, jax.Array], Any]


def logprobs(
    model: LanguageModel,
    prompts: Prompts,
    tokens: jax.Array,
    mask: jax.Array,
    temperature: Any = 1.0,
    microbatches: int = 1,
) -> jax.Array:
    """Compute the log-probability `[B, G, T]` of each of `tokens`, and 0 where `mask` is not set."""
    return token_outputs(model, logprob_head(model, temperature), Sequences(prompts, tokens, mask), microbatches)


def hidden_states(model: LanguageModel, batch: Sequences, microbatches: int = 1) -> jax.Array:
    """Compute the state `[B, G, T, width]` that predicts each token, and 0 where the mask is not set."""
    return token_outputs(model, lambda hidden, _: hidden.astype(jnp.float32), batch, microbatches)


def token_outputs(model: LanguageModel, head: Head, batch: Sequences, microbatches: int = 1) -> Any:
    """Compute `head` at each token, as `[B, G, T, ...]` with 0 where the mask is not set. The devices share the work.

    JAX can differentiate this only for one microbatch on one device. `training.update` does so for any.
    """
    packing = Packing(model, batch, microbatches)

    def put(block: Block, outputs: Any) -> Any:
        return jax.tree.map(block.put, outputs, block.outputs(model, head))

    if packing.is_one_block:
        block = packing.only_block()
        entries = block.outputs(model, head)
        return masked(jax.tree.map(block.put, _zeros(entries, batch), entries), batch.mask)
    zeros = _zeros(jax.eval_shape(lambda: packing.only_block().outputs(model, head)), batch)
    return masked(devices.sum_over_devices(packing.fold(put, zeros)), batch.mask)


def masked(outputs: Any, mask: jax.Array) -> Any:
    """Set a tree of arrays `[B, G, T, ...]` to 0 where `mask` is not set."""
    return jax.tree.map(lambda x: jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - 3)), x, 0), outputs)


def tempered_logits(hidden: jax.Array, output_matrix: jax.Array | None, temperature: Any) -> jax.Array:
    """Compute float32 logits `[..., vocabulary]`. Both the sampler and the trainer call this, so they agree."""
    logits = hidden.astype(jnp.float32) if output_matrix is None else times_transposed(hidden, output_matrix)
    return logits * (1 / jnp.asarray(temperature))


def logprob_head(model: LanguageModel, temperature: Any = 1.0) -> Head:
    """Make the head that gives each token's log-probability."""
    return _head(_logprob, model, temperature)


def logprob_and_entropy_head(model: LanguageModel, temperature: Any) -> Head:
    """Make the head that also gives the entropy of the distribution from which each token came."""

    return _head(_logprob_and_entropy, model, temperature)


def with_old_policy(
    model: LanguageModel, old: LanguageModel, temperature: Any, compare: Callable[[jax.Array, jax.Array], Any]
) -> tuple[LanguageModel, Head]:
    """Make a model and a head that run two policies on the same tokens, so that neither's distributions are stored.

    The head gives the first's log-probability and entropy, and `compare` of both's log-probabilities `[N, V]`.
    """

    def outputs(logits: jax.Array, old_logits: jax.Array, tokens: jax.Array) -> Any:
        both = (jax.nn.log_softmax(x) for x in (logits, jax.lax.stop_gradient(old_logits)))
        return *_logprob_and_entropy(logits, tokens), compare(*both)

    head = _head(outputs, model, temperature, old)
    if isinstance(model, Uncached) and isinstance(old, Uncached):
        return Uncached(lambda tokens: jnp.concatenate([model.module(tokens), old.module(tokens)], -1)), head
    return _SideBySide(model, old), head


class _SideBySide:
    """Two models of one shape, with their hidden states joined on the last axis. It cannot sample."""

    def __init__(self, *models: LanguageModel) -> None:
        self.models, self.cache_shape, self.output_matrix = models, models[0].cache_shape, models[0].output_matrix
        self.has_windows, self.is_sharded = has_windows(models[0]), is_sharded(models[0])

    def __call__(self, tokens: jax.Array, positions: jax.Array, attend: Any, cache: Any = None) -> tuple[Any, Any]:
        states, caches = zip(*(model(tokens, positions, attend, cache) for model in self.models), strict=True)
        return jnp.concatenate(states, -1), caches[0]


def logprob_and_hit_head(model: LanguageModel) -> Head:
    """Make the head that also gives 1 for each token that was the likeliest, and 0 for the others."""

    def both(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _logprob(logits, tokens), (_chosen(logits, tokens) >= logits.max(-1)).astype(jnp.float32)

    return _head(both, model, 1.0)


def init_scalar_head(width: int) -> Params:
    """Make a scalar head's initial weights. They are 0, and so add no noise to the first advantages or preferences."""
    return {"linear": {"kernel": np.zeros((width, 1), np.float32), "bias": np.zeros(1, np.float32)}}


def scalar_head(params: Params) -> Head:
    """Make the head that maps each hidden state linearly to one number."""

    def head(hidden: jax.Array, _: jax.Array) -> jax.Array:
        return (hidden @ params["linear"]["kernel"] + params["linear"]["bias"])[:, 0]

    return head


def _zeros(entries: Any, batch: Sequences) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(batch.mask.shape + x.shape[1:], x.dtype), entries)


def _chosen(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(logits.shape[-1]) == tokens[:, None], logits, 0).sum(-1)


def _logprob(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return _chosen(logits, tokens) - jax.nn.logsumexp(logits, axis=-1)


def _logprob_and_entropy(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    logprobs = jax.nn.log_softmax(logits)
    return _logprob(logits, tokens), -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)


def _head(function: Callable[..., Any], model: LanguageModel, temperature: Any, *beside: LanguageModel) -> Head:
    """Make a head of `function(each model's logits [N, V], tokens [N])` that never holds all the logits at once."""
    matrices = [each.output_matrix() for each in (model, *beside)]

    def on_chunk(chunk: tuple[jax.Array, jax.Array]) -> Any:
        states = zip(jnp.split(chunk[0], len(matrices), -1), matrices, strict=True)
        return function(*(tempered_logits(hidden, matrix, temperature) for hidden, matrix in states), chunk[1])

    def unless_padding(chunk: tuple[jax.Array, jax.Array]) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_chunk, chunk))
        return jax.lax.cond(largest_of_members(chunk[1][0] >= 0), on_chunk, lambda _: zeros, chunk)

    def head(hidden: jax.Array, tokens: jax.Array) -> Any:
        chunks = -(-len(tokens) * sum(len(x) for x in matrices if x is not None) // LOGITS_PER_CHUNK) or 1
        if chunks == 1:
            return on_chunk((hidden, tokens))

        def split(x: jax.Array) -> jax.Array:
            padded = jnp.pad(x, [(0, -len(tokens) % chunks)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(chunks, -1, *x.shape[1:])

        # The backward pass makes each chunk's logits again: keeping them would undo the saving.
        results = jax.lax.map(jax.checkpoint(unless_padding, prevent_cse=False), (split(hidden), split(tokens)))
        return jax.tree.map(lambda x: x.reshape(-1)[: len(tokens)], results)

    return head
