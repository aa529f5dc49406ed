import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from rlx import kernels

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
group_normalize = jax.jit(kernels.group_normalize, static_argnames=("ddof", "scale"))
leave_one_out = jax.jit(kernels.leave_one_out)
decoupled_normalize = jax.jit(kernels.decoupled_normalize, static_argnames="ddof")

ESTIMATORS = {
    "z-score": lambda rewards: kernels.group_normalize(rewards, ddof=1, eps=0),
    "centred": lambda rewards: kernels.group_normalize(rewards, scale=False),
    "leave-one-out": kernels.leave_one_out,
    "decoupled": lambda rewards: kernels.decoupled_normalize(rewards[..., None], ddof=1, eps=0),
}
SCORES = st.integers(-12, 12).map(lambda quarters: quarters / 4)
SCORES_OR_UNSCORED = st.one_of(SCORES, st.just(nan))


def z_scores(rewards, ddof):
    scored = rewards[~np.isnan(rewards)]
    if len(set(scored)) < 2:
        return np.zeros_like(rewards)
    return np.nan_to_num((rewards - scored.mean()) / scored.std(ddof=ddof))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_groups_without_signal_give_exactly_zero_and_a_finite_gradient(name):
    rewards = np.float32(
        [
            [0.7] * 7,
            [10000.3] * 6 + [nan],
            [1] + [nan] * 6,
            [nan] * 7,
            [0.1, 0.7, nan, 0.3, 0.9, 0.2, 0.6],
        ]
    )

    def total(rewards):
        advantages = ESTIMATORS[name](rewards)
        return jnp.sum(advantages * jnp.arange(7)), advantages

    gradient, advantages = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(rewards))

    assert_array_equal(advantages[:4], 0)
    assert np.count_nonzero(advantages[4]) == 6
    assert np.isfinite(gradient).all()
    assert_array_equal(gradient[np.isnan(rewards)], 0)


@pytest.mark.parametrize("rewards", [[0.7] * 7, [10000.3] * 6, [5.0]])
def test_rounding_noise_is_not_divided_by_rounding_noise(rewards):
    assert_array_equal(group_normalize(np.float32(rewards), ddof=1), 0)


def test_unscored_is_not_counted_as_zero():
    advantages = group_normalize(np.float32([[1, nan, 0, 1], [1, nan, nan, nan]]), ddof=1, eps=0)
    assert_allclose(advantages, [[0.577350, 0, -1.154701, 0.577350], [0, 0, 0, 0]], atol=1e-5)


def test_groups_do_not_share_statistics():
    advantages = group_normalize(np.float32([[1, 1, 1, 0], [0, 0, 0, 1]]), ddof=1, eps=0)
    assert_allclose(advantages, [[0.5, 0.5, 0.5, -1.5], [-0.5, -0.5, -0.5, 1.5]], atol=1e-5)


@pytest.mark.parametrize("rewards", [np.array([3, 3.015625], jnp.bfloat16), np.array([3, 4]), np.array([False, True])])
def test_statistics_are_not_computed_in_the_input_type(rewards):
    assert_allclose(group_normalize(rewards, ddof=1, eps=0), [-0.707107, 0.707107], atol=1e-5)


def test_a_large_offset_does_not_round_away_the_differences():
    advantages = group_normalize(np.float32([1, 1, 1, 0]) + 2**23, ddof=1, eps=0)
    assert_allclose(advantages, [0.5, 0.5, 0.5, -1.5], atol=1e-5)


def test_eps_is_added_to_the_standard_deviation_not_the_variance():
    assert_allclose(group_normalize(np.float32([0, 4]), eps=2), [-0.5, 0.5], atol=1e-6)


@seeded
@given(arrays(np.float64, 6, elements=SCORES_OR_UNSCORED, fill=st.nothing()), st.sampled_from([0, 1]))
def test_group_normalize_is_the_z_score_of_the_scored(rewards, ddof):
    assert_allclose(group_normalize(rewards, ddof=ddof, eps=0), z_scores(rewards, ddof), atol=1e-5)


@seeded
@given(arrays(np.float64, 6, elements=SCORES_OR_UNSCORED, fill=st.nothing()))
def test_leave_one_out_subtracts_the_mean_of_the_scored_others(rewards):
    expected = np.zeros(6)
    for member, reward in enumerate(rewards):
        others = [other for other in np.delete(rewards, member) if not np.isnan(other)]
        if others and not np.isnan(reward):
            expected[member] = reward - np.mean(others)
    assert_allclose(leave_one_out(rewards), expected, atol=1e-5)


def test_one_missing_component_does_not_poison_the_batch():
    rewards = np.float32([[1, 0, 0, 1], [1, nan, 0, 0]]).T[None]
    expected = [[1.322876, -0.566947, -0.944911, 0.188982]]
    assert_allclose(decoupled_normalize(rewards, ddof=1), expected, atol=1e-5)


def test_a_completion_with_no_scored_component_is_left_out_of_the_batch_step():
    rewards = np.float32([[[0, 0], [1, 1], [nan, nan]], [[nan, nan]] * 3])
    assert_allclose(decoupled_normalize(rewards), [[-1, 1, 0], [0, 0, 0]], atol=1e-5)


@pytest.mark.parametrize("win", [1, 0.7, 3])
def test_components_that_cancel_are_not_inflated_by_the_batch_step(win):
    rewards = np.float32([[1, 1, 0], [0, 0, win]]).T[None]
    assert_array_equal(decoupled_normalize(rewards), 0)


def test_decoupling_tells_apart_more_groups_than_summing():
    """Figure 2 of the GDPO paper: with two binary rewards and G = 2, there are three kinds against two."""
    rewards = np.float32(list(itertools.product([0, 1], repeat=4))).reshape(16, 2, 2)

    def kinds(advantages):
        return len(np.unique(np.sort(advantages).round(3), axis=0))

    assert kinds(group_normalize(rewards.sum(axis=-1))) == 2
    assert kinds(decoupled_normalize(rewards)) == 3


@seeded
@given(arrays(np.float64, (2, 4, 2), elements=SCORES, fill=st.nothing()), st.integers(1, 100), st.integers(-9, 9))
def test_decoupled_weights_apply_after_normalising_so_a_component_s_units_do_not_matter(rewards, unit, zero):
    weights = np.array([1, 0.3])
    summed = np.apply_along_axis(z_scores, 1, rewards, 0) @ weights
    expected = z_scores(summed.ravel(), 0).reshape(2, 4)

    rescaled = rewards * [unit, 1] + [zero, 0]

    assert_allclose(decoupled_normalize(rescaled, weights, eps=0), expected, atol=1e-4)


def test_decoupled_normalize_refuses_weights_that_would_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        decoupled_normalize(np.zeros((2, 4, 3)), np.ones(1))
