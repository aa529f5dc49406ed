"""The plain computation that packing, tiling, caching and devices must not change.

Every row is its prompt and then its completion. Every position is computed, attention is the whole square of scores,
and a gradient is `jax.grad` of the whole loss.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rlx.models.architecture import Architecture
from rlx.models.base import Prompts, Sequences
from rlx.models.network import Network

VOCABULARY = 13


def attend(queries, keys, values, cache, window=None):
    _, length, heads, size = queries.shape
    keys, values = (x.repeat(heads // x.shape[2], axis=2) for x in (keys, values))
    scores = jnp.einsum("nqhd,nkhd->nhqk", queries, keys) / size**0.5
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    sees = (distance >= 0) & (distance < (length if window is None else window))
    weights = jax.nn.softmax(jnp.where(sees, scores, -jnp.inf))
    return jnp.einsum("nhqk,nkhd->nqhd", weights, values), cache


def hidden(model, prompts, tokens):
    """The state `[B, G, T, width]` that predicts each of `tokens`."""
    (groups, size, limit), width = tokens.shape, prompts.tokens.shape[1]
    padding = width - prompts.mask.sum(-1)
    rows = jnp.concatenate([prompts.tokens[:, None].repeat(size, 1), tokens], -1)
    rows = jax.vmap(lambda x, shift: jnp.roll(x, -shift, -1))(rows, padding).reshape(groups * size, -1)
    with jax.default_matmul_precision("float32"):
        states, _ = model(rows, jnp.broadcast_to(jnp.arange(width + limit), rows.shape), attend)
    at = (width - padding - 1)[:, None] + jnp.arange(limit)
    return jnp.take_along_axis(states.reshape(groups, size, width + limit, -1), at[:, None, :, None], axis=2)


def distributions(model, prompts, tokens, temperature=1.0):
    """The log-probabilities `[B, G, T, vocabulary]` of every token that could have stood at each place."""
    logits = jnp.matmul(hidden(model, prompts, tokens), model.output_matrix().T, precision="highest")
    return jax.nn.log_softmax(logits / temperature)


def logprobs(model, prompts, tokens, mask, temperature=1.0):
    every = distributions(model, prompts, tokens, temperature)
    return jnp.where(mask, jnp.take_along_axis(every, tokens[..., None], -1)[..., 0], 0)


@functools.partial(jax.jit, static_argnums=0)
def scores(network, params, batch, temperature=1.0):
    """Each token's log-probability, and the entropy of its distribution."""
    every = distributions(network.bind(params), batch.prompts, batch.tokens, temperature)
    chosen = jnp.take_along_axis(every, batch.tokens[..., None], -1)[..., 0]
    return jnp.where(batch.mask, chosen, 0), jnp.where(batch.mask, -(jnp.exp(every) * every).sum(-1), 0)


@functools.partial(jax.jit, static_argnums=0)
def values(network, trunk, head, batch):
    """A linear head's output in the state that predicts each token."""
    states = hidden(network.bind(trunk), batch.prompts, batch.tokens)
    return jnp.where(batch.mask, (states * head["linear"]["kernel"][:, 0]).sum(-1) + head["linear"]["bias"], 0)


def small_network(layers=2, head_size=4, dtype="float32", **changes):
    """Two query heads share each key. Only from the second layer on does it matter what a prompt's tokens attend to."""
    return Network(Architecture(VOCABULARY, layers, 16, 24, 4, 2, head_size, context=256, **changes), dtype)


def random_head(width, seed=0):
    kernel = np.random.default_rng(seed).standard_normal((width, 1), np.float32) / width**0.5
    return {"linear": {"kernel": kernel, "bias": np.float32([0.1])}}


def ragged_prompts(seed=0, lengths=(4, 41, 1, 33, 17, 2, 34, 9), width=41):
    """They differ more than tenfold, and end before, at and after the edge of a tile."""
    rng = np.random.default_rng(seed)
    return Prompts.pad([rng.integers(1, VOCABULARY, length) for length in rng.permutation(lengths)], width)


def ragged_batch(seed=0, group_size=3, limit=37):
    """Eight groups. Masks have holes, rows are empty or full, a whole group is empty, and what is masked is not 0."""
    rng, shape = np.random.default_rng(seed), (8, group_size, limit)
    lengths = rng.integers(1, limit, shape[:2])
    lengths[0, 0], lengths[1], lengths[2, -1], lengths[3, 1], lengths[5] = 0, limit, 0, 1, 0
    mask = np.arange(limit) < lengths[..., None]
    mask[2::2] &= rng.random(mask[2::2].shape) < 0.7
    return Sequences(ragged_prompts(seed), rng.integers(VOCABULARY, size=shape, dtype=np.int32), mask)


def assert_close(found, expected, tolerance=1e-4):
    """Both trees have the same leaves, and each is within `tolerance` of its own largest entry, or of rounding."""
    chex.assert_trees_all_equal_structs(found, expected)
    for (path, wanted), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=True):
        got, wanted = np.asarray(got, float), np.asarray(wanted, float)
        allowed = tolerance * np.abs(wanted).max(initial=0) + 2e-6
        np.testing.assert_allclose(got, wanted, 0, allowed, equal_nan=False, err_msg=jax.tree_util.keystr(path))
