import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from rlx import kernels


def test_dapo_s_penalty_runs_from_16384_to_20480_tokens():
    lengths = np.array([0, 16384, 17408, 20480, 30000])
    penalties = jax.jit(kernels.overlong_penalty)(lengths, limit=20480, buffer=4096)
    assert_allclose(penalties, [0, 0, -0.25, -1, -1], atol=1e-6)


def test_no_buffer_is_a_step_past_the_limit_not_a_division_by_zero():
    def penalty(length):
        return kernels.overlong_penalty(length, limit=10, buffer=0)

    penalties, slopes = jax.jit(jax.vmap(jax.value_and_grad(penalty)))(np.float32([9, 10, 11]))
    assert_array_equal(penalties, [0, 0, -1])
    assert np.isfinite(slopes).all()
