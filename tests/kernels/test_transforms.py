"""What every kernel promises: jit, vmap, grad, any leading axes, and float32 from any input."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx import kernels

# These tests are nearly all compilation, which this shortens. The other files test the optimised code.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

SHAPE = (2, 3, 4)
X, Y, Z, W = np.random.default_rng(0).normal(size=(4, *SHAPE)).astype(np.float32)
MASK = np.random.default_rng(1).random(SHAPE) < 0.7
COUNTS = np.arange(24).reshape(SHAPE) % 9

# A name, then the kernel with its static options bound, its arrays, and its scalars.
CALLS = {
    "bradley_terry_loss": (kernels.bradley_terry_loss, (X, Y), {}),
    "clipped_loss": (kernels.clipped_loss, (np.exp(X), Y), {"low": 0.2, "high": 0.3}),
    "decoupled_normalize": (kernels.decoupled_normalize, (np.stack([X, Y], axis=-1),), {"eps": 1e-6}),
    "dpo_loss": (kernels.dpo_loss, (X, Y, Z, W), {"beta": 0.5}),
    "gae": (kernels.gae, (X, Y, MASK), {"gamma": 0.9, "lam": 0.8}),
    "group_normalize": (kernels.group_normalize, (X,), {"eps": 1e-6}),
    "kl_estimate": (partial(kernels.kl_estimate, kind="k3"), (X, Y), {}),
    "leave_one_out": (kernels.leave_one_out, (X,), {}),
    "overlong_penalty": (kernels.overlong_penalty, (COUNTS,), {"limit": 6.5, "buffer": 3.0}),
    "pass_at_k": (kernels.pass_at_k, (np.full(SHAPE, 8), COUNTS), {"k": 3.0}),
    "sequence_ratio": (kernels.sequence_ratio, (X, Y, MASK), {}),
    "token_ratio": (kernels.token_ratio, (X, Y, MASK), {}),
    "token_weights": (partial(kernels.token_weights, mode="constant"), (MASK,), {"budget": 0.5}),
    "value_loss": (kernels.value_loss, (X, Y, Z), {"clip": 0.5}),
}
every_kernel = pytest.mark.parametrize("name", kernels.__all__)


def stacked(results):
    return np.stack(jax.tree.leaves(results))


@every_kernel
def test_lists_are_accepted_like_arrays(name):
    kernel, arrays, scalars = CALLS[name]
    from_lists = jax.eval_shape(lambda: kernel(*(array.tolist() for array in arrays), **scalars))
    assert from_lists == jax.eval_shape(kernel, *arrays, **scalars)


@every_kernel
def test_vmap_over_arrays_and_scalars_agrees_with_a_loop_of_jitted_calls(name):
    kernel, arrays, scalars = CALLS[name]
    swept = {option: np.float32([value, value / 3]) for option, value in scalars.items()}

    mapped = stacked(jit(jax.vmap(kernel))(*arrays, **swept))

    for member in range(2):
        own_arrays, own_scalars = jax.tree.map(lambda x, member=member: x[member], (arrays, swept))
        alone = stacked(jit(kernel)(*own_arrays, **own_scalars))
        np.testing.assert_allclose(mapped[:, member], alone, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", [name for name in kernels.__all__ if name != "token_weights"])
def test_leading_axes_are_independent(name):
    kernel, arrays, scalars = CALLS[name]
    together = stacked(jit(kernel)(*arrays, **scalars))
    alone = stacked(jit(kernel)(*(array[1] for array in arrays), **scalars))
    np.testing.assert_allclose(together[:, 1], alone, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", [name for name in kernels.__all__ if name != "pass_at_k"])
def test_gradient_agrees_with_finite_differences(name):
    kernel, arrays, scalars = CALLS[name]
    point = jax.tree.map(np.float32, (arrays, scalars))
    rng = np.random.default_rng(2)
    # In proportion to each input, so that a mask's zeros stay zero.
    direction = jax.tree.map(lambda x: np.float32(x * rng.uniform(-1, 1, np.shape(x))), point)

    def results(distance):
        arrays, scalars = jax.tree.map(lambda x, step: x + distance * step, point, direction)
        return jnp.sin(jnp.stack(jax.tree.leaves(kernel(*arrays, **scalars))) + 1).sum()

    value_and_slope = jit(jax.value_and_grad(results))
    numerical = (value_and_slope(1e-3)[0] - value_and_slope(-1e-3)[0]) / 2e-3
    assert abs(numerical) > 0.05
    assert float(value_and_slope(0.0)[1]) == pytest.approx(float(numerical), rel=2e-2, abs=5e-3)


def test_pass_at_k_has_a_zero_gradient_in_its_counts():
    gradients = jit(jax.grad(kernels.pass_at_k, argnums=(0, 1, 2)))(8.0, 2.0, 3.0)
    np.testing.assert_array_equal(gradients, [0, 0, 0])


@every_kernel
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int32, jnp.bool_])
def test_every_input_type_is_computed_in_float32(name, dtype):
    kernel, arrays, scalars = CALLS[name]
    arrays = [jax.ShapeDtypeStruct(array.shape, dtype) for array in arrays]
    program = jax.make_jaxpr(kernel)(*arrays, **scalars)
    assert {result.dtype for result in program.out_avals} == {np.dtype("float32")}
    assert all(result.aval.dtype != jnp.bfloat16 for step in program.eqns for result in step.outvars)
