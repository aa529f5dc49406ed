"""Tiles of experts against the formula, in which every expert reads every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx.models.experts import grouped_product, route
from tests import dense

EXPERTS, ACTIVE, WIDTH = 16, 2, 32


def tiled(normalised, kernel, logits, x):
    routing = route(logits, ACTIVE, normalised)
    return routing.combine(grouped_product(routing.dispatch(x), kernel, routing))


def formula(normalised, kernel, logits, x):
    weights = jax.nn.softmax(logits) * (logits >= jnp.sort(logits)[:, -ACTIVE, None])
    return jnp.einsum("ne,ni,eio->no", weights / weights.sum(-1, keepdims=True) if normalised else weights, x, kernel)


@pytest.mark.parametrize(
    ("tokens", "normalised", "backend"), [(3, True, "cpu"), (141, False, "cpu"), (41, True, "gpu")]
)
def test_no_token_is_dropped_at_any_load_where_members_share_their_experts(tokens, normalised, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    kernel, x = (rng.standard_normal(shape, np.float32) for shape in ((EXPERTS, WIDTH, WIDTH), (tokens, WIDTH)))
    logits = rng.standard_normal((3, tokens, EXPERTS), np.float32)
    logits[1] = logits[1, 0]  # All choose alike, as padding does.
    logits[2, 1:, :2] += 9  # One token strays.

    def with_gradients(mix, logits):
        outputs, pull_back = jax.vjp(functools.partial(mix, normalised), kernel, logits, x)
        return outputs, pull_back(x)

    with jax.default_matmul_precision("float32"):
        dense.assert_close(*(jax.jit(jax.vmap(functools.partial(with_gradients, f)))(logits) for f in (tiled, formula)))


def test_the_rows_that_are_multiplied_follow_the_active_experts():
    logits = np.random.default_rng(0).standard_normal((1024, EXPERTS), np.float32)
    routing = jax.jit(lambda logits: route(logits, ACTIVE, True))(logits)
    assert 1024 * ACTIVE <= routing.used * routing.tokens.shape[1] <= routing.tokens.size <= 1.5 * 1024 * ACTIVE
