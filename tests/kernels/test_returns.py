import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from rlx import kernels

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
gae = jax.jit(kernels.gae)

STEPS = 6
NUMBERS = arrays(np.float64, STEPS, elements=st.floats(-3, 3), fill=st.nothing())
FLAGS = arrays(bool, STEPS, fill=st.nothing())
RATES = st.floats(0, 1)


def sums_of_td_errors(deltas, ends, decay):
    """GAE by its definition, a forward sum to the episode's end, with no recursion."""
    sums = np.zeros(len(deltas))
    for start in range(len(deltas)):
        for step in range(start, len(deltas)):
            sums[start] += decay ** (step - start) * deltas[step]
            if ends[step]:
                break
    return sums


def test_values_at_padding_do_not_leak():
    advantages, returns = gae(*np.float32([[0, 1, 0], [0.5, 0.25, 7], [1, 1, 0]]), gamma=1, lam=0.9)
    assert_allclose(advantages, [0.425, 0.75, 0], atol=1e-6)
    assert_allclose(returns, [0.925, 1, 0], atol=1e-6)


def test_environment_tokens_do_not_discount_credit():
    advantages, _ = gae(*np.float32([[0, 0, 0, 1], [0.2, 5, 5, 0.6], [1, 0, 0, 1]]), gamma=0.9, lam=0.8)
    assert_allclose(advantages, [0.628, 0, 0, 0.4], atol=1e-6)


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        ([], [2.852, 1.6]),
        (["truncated"], [2.852, 1.6]),
        (["terminated"], [0.26, -2]),
        (["terminated", "truncated"], [0.26, -2]),
    ],
)
def test_a_time_limit_is_not_taken_for_an_ending(endings, expected):
    rewards, values, mask, next_values = np.float32([[1, 1], [2, 3], [1, 1], [3, 4]])
    flags = {ending: np.array([False, ending in endings]) for ending in ("terminated", "truncated")}
    advantages, _ = gae(rewards, values, mask, gamma=0.9, lam=0.8, next_values=next_values, **flags)
    assert_allclose(advantages, expected, atol=1e-5)


def test_termination_needs_no_next_values():
    rewards, values, mask, terminated = np.float32([[1, 1], [2, 3], [1, 1], [1, 0]])
    advantages, _ = gae(rewards, values, mask, gamma=0.9, lam=0.8, terminated=terminated)
    assert_allclose(advantages, [1 - 2, 1 - 3])


def test_truncation_without_the_final_value_is_refused():
    with pytest.raises(ValueError, match="next_values"):
        kernels.gae([1, 1], [2, 3], [1, 1], gamma=0.9, lam=0.8, truncated=[1, 0])


def test_lam_is_per_sequence_even_when_the_batch_is_square():
    rewards, values = np.tile([0, 0, 0, 1], (4, 1)), np.tile([0.5, 0.6, 0.7, 0.9], (4, 1))
    advantages, _ = gae(rewards, values, np.ones((4, 4)), gamma=0.99, lam=np.array([0, 0.95, 1, 0]))
    td_errors = [0.094, 0.093, 0.191, 0.1]
    monte_carlo = [0.470299, 0.3801, 0.29, 0.1]
    assert_allclose(advantages, [td_errors, [0.4336, 0.36109, 0.28505, 0.1], monte_carlo, td_errors], atol=1e-5)


def test_nothing_under_the_mask_reaches_a_value_or_a_gradient():
    mask = np.array([[1, 0, 1, 0], [0, 0, 0, 0]], bool)

    @jax.jit
    @jax.value_and_grad
    def total(inputs):
        filled = {"rewards": inputs["rewards"], "values": inputs["values"], "mask": mask}
        rates = {"gamma": inputs["gamma"], "lam": inputs["lam"]}
        results = (*gae(**filled, **rates), *gae(**filled, **rates, next_values=inputs["next_values"]))
        return sum(result.sum() for result in results)

    def with_padding(filler):
        steps = {name: np.where(mask, 0.5, filler) for name in ("rewards", "values", "next_values")}
        return jax.tree.leaves(total({**steps, "gamma": 0.9, "lam": 0.8}))

    for filler in (nan, inf, -inf):
        for poisoned, clean in zip(with_padding(filler), with_padding(0), strict=True):
            assert np.isfinite(poisoned).all()
            assert_array_equal(poisoned, clean)


@seeded
@given(NUMBERS, NUMBERS, FLAGS, RATES, RATES)
def test_masked_steps_act_as_if_deleted(rewards, values, mask, gamma, lam):
    deltas = rewards[mask] + gamma * np.append(values[mask], 0)[1:] - values[mask]
    expected = np.zeros(STEPS)
    expected[mask] = sums_of_td_errors(deltas, np.zeros(STEPS, bool), gamma * lam)

    advantages, returns = gae(rewards, values, mask, gamma=gamma, lam=lam)

    assert_allclose(advantages, expected, atol=1e-4)
    assert_allclose(returns, expected + values * mask, atol=1e-4)


@seeded
@given(NUMBERS, NUMBERS, NUMBERS, FLAGS, FLAGS, FLAGS, RATES, RATES)
def test_credit_stays_within_its_episode(rewards, values, next_values, mask, terminated, truncated, gamma, lam):
    deltas = rewards + gamma * next_values * ~terminated - values
    expected = np.zeros(STEPS)
    expected[mask] = sums_of_td_errors(deltas[mask], (terminated | truncated)[mask], gamma * lam)

    episodes = {"next_values": next_values, "terminated": terminated, "truncated": truncated}
    advantages, _ = gae(rewards, values, mask, gamma=gamma, lam=lam, **episodes)

    assert_allclose(advantages, expected, atol=1e-4)
