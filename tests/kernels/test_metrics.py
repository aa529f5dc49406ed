from math import comb

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlx import kernels

pass_at_k = jax.jit(kernels.pass_at_k)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(1, 300).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n), st.integers(1, n))))
@example((1_000_000, 1, 1))
@example((1_000_000, 3, 1000))
@example((100_000, 300, 300))
def test_pass_at_k_agrees_with_integer_arithmetic(counts):
    n, correct, k = counts
    exact = (comb(n, k) - comb(n - correct, k)) / comb(n, k)
    assert float(pass_at_k(n, correct, k)) == pytest.approx(exact, rel=1e-5)


def test_pass_at_k_is_unbiased():
    n, k, rate = 10, 4, 0.3
    chances = [comb(n, correct) * rate**correct * (1 - rate) ** (n - correct) for correct in range(n + 1)]
    assert np.dot(chances, pass_at_k(n, np.arange(n + 1), k)) == pytest.approx(1 - (1 - rate) ** k, rel=1e-5)


def test_certain_outcomes_are_exact():
    assert pass_at_k(8, 0, 8) == 0
    assert pass_at_k(8, 6, 3) == 1


@pytest.mark.parametrize(("n", "correct", "k"), [(4, 0, 5), (4, 2, 5), (0, 0, 1), (4, 5, 1), (4, -1, 1)])
def test_too_few_samples_or_impossible_counts_give_nan_not_a_pass(n, correct, k):
    assert np.isnan(pass_at_k(n, correct, k))
