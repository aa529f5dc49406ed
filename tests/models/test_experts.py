"""Tiles of experts against the formula, in which every expert reads every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx.models import experts
from tests import dense

EXPERTS, ACTIVE, WIDTH = 16, 2, 32


def tiled(normalised, kernels, logits, x):
    _, chosen = jax.lax.top_k(logits, ACTIVE)
    weights = experts.gate_weights(logits, chosen, normalised)
    return jnp.einsum("nk,nko->no", weights, experts.through_experts(x, chosen, kernels, jnp.tanh))


def formula(normalised, kernels, logits, x):
    weights = jax.nn.softmax(logits) * (logits >= jnp.sort(logits)[:, -ACTIVE, None])
    weights = weights / weights.sum(-1, keepdims=True) if normalised else weights
    return jnp.einsum("ne,neh,eho->no", weights, jnp.tanh(jnp.einsum("ni,eih->neh", x, kernels[0])), kernels[1])


@pytest.mark.parametrize(
    ("tokens", "normalised", "backend"), [(3, True, "cpu"), (141, False, "cpu"), (41, True, "gpu"), (7, False, "gpu")]
)
def test_no_token_is_dropped_at_any_load_where_members_share_their_experts(tokens, normalised, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(experts, "_FEW_TOKENS", 40)
    rng = np.random.default_rng(0)
    kernels = tuple(rng.standard_normal((EXPERTS, *shape), np.float32) / 4 for shape in ((WIDTH, 24), (24, WIDTH)))
    x, logits = (rng.standard_normal(shape, np.float32) for shape in ((tokens, WIDTH), (3, tokens, EXPERTS)))
    logits[1] = logits[1, 0]  # All choose alike, as padding does.
    logits[2, 1:, :2] += 9  # One token strays.

    def with_gradients(mix, logits):
        outputs, pull_back = jax.vjp(functools.partial(mix, normalised), kernels, logits, x)
        return outputs, pull_back(x)

    with jax.default_matmul_precision("float32"):
        dense.assert_close(*(jax.jit(jax.vmap(functools.partial(with_gradients, f)))(logits) for f in (tiled, formula)))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_the_rows_that_are_multiplied_follow_the_active_experts(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    chosen = np.random.default_rng(0).random((1024, EXPERTS)).argsort()[:, :ACTIVE]
    tiles = jax.jit(lambda chosen: experts.lay_out(chosen, EXPERTS))(chosen)
    assert 1024 * ACTIVE <= tiles.used * tiles.tokens.shape[1] <= tiles.tokens.size <= 1.5 * 1024 * ACTIVE
