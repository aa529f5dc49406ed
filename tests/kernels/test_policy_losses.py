"""Ratios, clipped losses and token weights, alone and composed as a trainer composes them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from rlx import kernels

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
token_weights = jax.jit(kernels.token_weights, static_argnames="mode")
MODES = ["token", "sequence", "constant"]
RATIOS = ["token", "sequence"]


@partial(jax.jit, static_argnames=("ratio", "mode"))
@jax.value_and_grad
def policy_loss(logp, old_logp, mask, advantages, ratio, mode):
    if ratio == "token":
        ratios = kernels.token_ratio(logp, old_logp, mask)
    else:
        ratios = kernels.sequence_ratio(logp, old_logp, mask)[:, None]
    losses = kernels.clipped_loss(ratios, advantages[:, None], low=0.2, high=0.2)
    return jnp.sum(kernels.token_weights(mask, mode) * losses)


@jax.jit
@jax.value_and_grad
def weighted_loss(losses, weights):
    return jnp.sum(weights * jnp.where(weights > 0, losses, 0))


ZEROS = np.zeros((2, 3), np.float32)
SHORT_AND_LONG = np.array([[1, 0, 0], [1, 1, 1]], bool)
WIN_AND_LOSS = np.float32([1, -1])


def test_token_mean_is_not_a_mean_of_means_when_the_batch_is_split():
    losses = np.float32([[4, 0, 0], [0, 0, 0]])
    weights = np.asarray(token_weights(SHORT_AND_LONG, "token"))
    parts, gradients = zip(*map(weighted_loss, losses, weights), strict=True)
    assert sum(parts) == pytest.approx(1.0)
    assert_allclose(gradients, SHORT_AND_LONG / 4, atol=1e-6)


@pytest.mark.parametrize("mode", ["token", "sequence"])
def test_masked_tokens_and_empty_rows_are_not_in_the_denominator(mode):
    weights = token_weights(np.array([[1, 1, 0], [0, 0, 0]], bool), mode)
    loss, _ = weighted_loss(np.float32([[2, 4, 0], [9, 9, 9]]), weights)
    assert float(loss) == pytest.approx(3.0)


def test_infinity_under_the_mask_does_not_reach_the_mean():
    loss, gradient = weighted_loss(np.float32([-1, -3, -inf]), token_weights(np.array([1, 1, 0]), "token"))
    assert float(loss) == pytest.approx(-2)
    assert_allclose(gradient, [0.5, 0.5, 0], atol=1e-6)


def test_constant_weights_follow_the_budget_not_the_padding():
    padded = np.pad(SHORT_AND_LONG, [(0, 0), (0, 2)])
    assert_allclose(token_weights(padded, "constant"), padded / (2 * 5), atol=1e-6)
    assert_allclose(token_weights(padded, "constant", budget=3), padded / (2 * 3), atol=1e-6)


@seeded
@given(arrays(bool, (2, 2, 3), fill=st.nothing()))
def test_weights_count_rows_over_every_leading_axis(mask):
    lengths = mask.sum(axis=-1)
    row_shares = {
        "token": lengths / max(lengths.sum(), 1),
        "sequence": (lengths > 0) / max(np.count_nonzero(lengths), 1),
        "constant": lengths / mask.size,
    }
    for mode, shares in row_shares.items():
        expected = mask * (shares / np.maximum(lengths, 1))[..., None]
        assert_allclose(token_weights(mask, mode), expected, atol=1e-6)


@pytest.mark.parametrize(("ratio", "mode"), [("sequence", "sequence"), *(("token", mode) for mode in MODES)])
def test_everything_masked_gives_zero_loss_and_gradient(ratio, mode):
    loss, gradient = policy_loss(ZEROS + nan, ZEROS - inf, ZEROS > 0, WIN_AND_LOSS, ratio, mode)
    assert loss == 0
    assert_array_equal(gradient, 0)


@pytest.mark.parametrize("ratio", RATIOS)
@pytest.mark.parametrize("padding", [0, nan, inf, -inf])
def test_on_policy_loss_is_zero_but_its_gradient_is_not_whatever_the_padding(ratio, padding):
    logp = np.where(SHORT_AND_LONG, ZEROS - 1, padding)
    loss, gradient = policy_loss(logp, logp, SHORT_AND_LONG, WIN_AND_LOSS, ratio, "sequence")
    assert float(loss) == pytest.approx(0, abs=1e-6)
    assert_allclose(gradient, [[-1 / 2, 0, 0], [1 / 6, 1 / 6, 1 / 6]], atol=1e-6)


def test_gspo_is_not_weighted_by_length():
    logp = np.float32([[0.1, 0, 0], [-0.1, -0.1, -0.1]])
    loss, _ = policy_loss(logp, ZEROS, SHORT_AND_LONG, WIN_AND_LOSS, "sequence", "sequence")
    assert float(loss) == pytest.approx(-0.100167, abs=1e-6)


@pytest.mark.parametrize("ratio", RATIOS)
@pytest.mark.parametrize("log_ratio", [100, 1e30])
def test_a_huge_ratio_is_capped_instead_of_overflowing(ratio, log_ratio):
    loss, gradient = policy_loss(ZEROS, ZEROS - log_ratio, SHORT_AND_LONG, WIN_AND_LOSS, ratio, "sequence")
    assert float(loss) == pytest.approx((np.exp(20) - 1.2) / 2, rel=1e-5)
    assert_array_equal(gradient, 0)


def test_sequence_ratio_caps_the_mean_not_each_token():
    ratio = jax.jit(kernels.sequence_ratio)(*np.float32([[0, -30], [-32, 0], [1, 1]]))
    assert float(ratio) == pytest.approx(np.e, rel=1e-5)


def test_the_clip_removes_only_gradients_that_push_further_out():
    ratios, advantages = np.float32([[0.7, 0.9, 1.25, 1.4] * 2, [1] * 4 + [-1] * 4])
    slopes = jax.jit(jax.vmap(jax.grad(partial(kernels.clipped_loss, low=0.2, high=0.28))))(ratios, advantages)
    assert_allclose(slopes, [-1, -1, -1, 0, 0, 1, 1, 1])


def test_value_loss_with_an_infinite_clip_is_half_the_squared_error():
    loss, slope = jax.jit(jax.value_and_grad(kernels.value_loss))(5.0, 0.0, 2.0, clip=inf)
    assert_allclose([loss, slope], [4.5, 3])


def test_k3_does_not_overflow():
    k3 = jax.jit(jax.vmap(jax.value_and_grad(partial(kernels.kl_estimate, kind="k3"))))
    values, gradients = k3(np.float32([-0.5, -100, 0]), np.float32([0, 0, -100]))
    assert_allclose(values, [0.148721, np.exp(20) - 21, 99], rtol=1e-5)
    assert_allclose(gradients, [-0.648721, 0, 1], rtol=1e-5)


@seeded
@given(arrays(np.float64, (2, 5), elements=st.floats(-3, 3), fill=st.nothing()), st.sampled_from(["k1", "k3"]))
def test_k1_and_k3_average_to_the_exact_kl(logits, kind):
    logp, ref_logp = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    estimates = np.asarray(kernels.kl_estimate(logp, ref_logp, kind))
    assert np.exp(logp) @ estimates == pytest.approx(np.exp(logp) @ (logp - ref_logp), abs=1e-5)


def test_an_unknown_option_names_the_choices():
    with pytest.raises(ValueError, match=r"'mean'.*'token', 'sequence' or 'constant'"):
        kernels.token_weights([1], "mean")
    with pytest.raises(ValueError, match=r"'k4'.*'k1', 'k2' or 'k3'"):
        kernels.kl_estimate([0], [0], "k4")
