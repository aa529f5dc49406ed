import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rlx import kernels


def test_bradley_terry_keeps_its_value_and_gradient_at_huge_margins():
    loss = jax.jit(jax.vmap(jax.value_and_grad(kernels.bradley_terry_loss)))
    values, gradients = loss(np.float32([-1000, 0, 1000]), np.zeros(3))
    assert_allclose(values, [1000, np.log(2), 0], atol=1e-6)
    assert_allclose(gradients, [-1, -0.5, 0], atol=1e-6)


def test_dpo_measures_the_margin_against_the_reference():
    loss = jax.jit(kernels.dpo_loss)
    assert float(loss(-10, -12, -11, -11, beta=0.1)) == pytest.approx(0.598139, abs=1e-6)
    assert float(loss(-10, -12, -10, -12, beta=0.1)) == pytest.approx(np.log(2), abs=1e-6)
