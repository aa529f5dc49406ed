from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx.models import logprobs

LARGE_VOCABULARY = 151_936


def token_logprobs(hidden, matrix, tokens, temperature=1.0):
    head = logprobs.logprob_head(SimpleNamespace(output_matrix=lambda: matrix), temperature)
    return head(hidden.reshape(-1, hidden.shape[-1]), tokens.ravel()).reshape(tokens.shape)


def test_logprobs_of_a_bfloat16_model_have_float32_precision():
    hidden, matrix = np.ones((1, 2), jnp.bfloat16), np.ones((LARGE_VOCABULARY, 2), jnp.bfloat16)
    found = jax.jit(token_logprobs)(hidden, matrix, np.array([7]))
    assert found.dtype == jnp.float32
    np.testing.assert_allclose(found, [-11.931215], atol=1e-5)


# 15 tokens in one chunk, in chunks that do not divide them, and in chunks smaller than the vocabulary.
@pytest.mark.parametrize("logits_per_chunk", [10_000, 44, 7])
def test_values_and_gradients_are_those_of_a_softmax_however_it_is_chunked(logits_per_chunk, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", logits_per_chunk)
    rng, temperature = np.random.default_rng(0), 0.7
    hidden, matrix, weights = rng.normal(size=(3, 5, 4)), rng.normal(size=(11, 4)), rng.normal(size=(3, 5))
    tokens = rng.integers(11, size=(3, 5))

    @jax.jit
    def values_and_gradients(*inputs):
        values, pull_back = jax.vjp(lambda *inputs: token_logprobs(*inputs, tokens, temperature), *inputs)
        return values, *pull_back(weights.astype(np.float32))

    with jax.default_matmul_precision("float32"):
        values, of_hidden, of_matrix = values_and_gradients(hidden, matrix)

    odds, chosen = np.exp(hidden @ matrix.T / temperature), np.eye(11)[tokens]
    probabilities = odds / odds.sum(-1, keepdims=True)
    of_logits = weights[..., None] * (chosen - probabilities) / temperature
    np.testing.assert_allclose(values, np.log((probabilities * chosen).sum(-1)), atol=1e-5)
    np.testing.assert_allclose(of_hidden, of_logits @ matrix, atol=1e-5)
    np.testing.assert_allclose(of_matrix, np.einsum("btv,btw->vw", of_logits, hidden), atol=1e-5)


def test_the_gradient_of_a_large_batch_never_holds_all_the_logits():
    shapes = [((16, 1024, 8), jnp.float32), ((LARGE_VOCABULARY, 8), jnp.float32), ((16, 1024), jnp.int32)]
    gradient = jax.jit(jax.value_and_grad(lambda *inputs: token_logprobs(*inputs).sum(), argnums=(0, 1)))
    memory = gradient.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 2**30  # All of them would take 9.3 GiB.
