"""From hidden states to log-probabilities: always float32, and never all the logits at once."""

import jax
import jax.numpy as jnp

from rlx.models.transformer import Prompts, Transformer

LOGITS_PER_CHUNK = 2**25  # 128 MiB in float32.


def tempered_logits(hidden: jax.Array, output_matrix: jax.Array, temperature: jax.Array | float) -> jax.Array:
    """`[..., vocabulary]`. The sampler and the trainer both call this, so they see one distribution."""
    logits = jnp.einsum("...w,vw->...v", hidden, output_matrix, preferred_element_type=jnp.float32)
    return logits * (1 / jnp.asarray(temperature))


def token_logprobs(
    hidden: jax.Array,
    output_matrix: jax.Array,
    tokens: jax.Array,
    temperature: jax.Array | float = 1.0,
    logits_per_chunk: int = LOGITS_PER_CHUNK,
) -> jax.Array:
    """The log-probability `[...]` of each of `tokens` `[...]`, given `hidden` `[..., width]`."""

    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = tempered_logits(chunk[0], output_matrix, temperature)
        chosen = jnp.where(jnp.arange(logits.shape[-1]) == chunk[1][:, None], logits, 0).sum(-1)
        return chosen - jax.nn.logsumexp(logits, axis=-1)

    rows = (hidden.reshape(tokens.size, -1), tokens.reshape(-1))
    chunks = -(-tokens.size * output_matrix.shape[0] // logits_per_chunk)
    if chunks == 1:
        return of_chunk(rows).reshape(tokens.shape)

    def in_chunks(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -tokens.size % chunks)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(chunks, -1, *x.shape[1:])

    # The backward pass makes each chunk's logits again: keeping them would undo the saving.
    logprobs = jax.lax.map(jax.checkpoint(of_chunk, prevent_cse=False), jax.tree.map(in_chunks, rows))
    return logprobs.reshape(-1)[: tokens.size].reshape(tokens.shape)


def completion_logprobs(
    model: Transformer, prompts: Prompts, completions: jax.Array, temperature: jax.Array | float = 1.0
) -> jax.Array:
    """The log-probability `[B, G, T]` that `model` gives each token of `completions`."""
    return token_logprobs(model(prompts, completions), model.output_matrix(), completions, temperature)
