"""The kernels against what verl, TRL and float64 closed forms gave on random inputs.

Each case in oracles.json names its kernel and its source, the keyword arguments, and the results in order.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx import kernels

CASES = json.loads(Path(__file__).with_name("oracles.json").read_text())
STATIC = {"mode", "kind", "ddof", "scale", "surrogate"}


def policy_loss(surrogate, mode, logp, old_logp, advantages, mask, **options):
    def token_losses(logp):
        if surrogate == "sequence":
            ratio = kernels.sequence_ratio(logp, old_logp, mask)[..., None]
        else:
            ratio = kernels.token_ratio(logp, old_logp, mask)
        if surrogate == "cispo":
            weight = jnp.clip(ratio, 1 - options["low"], 1 + options["high"])
            return -jax.lax.stop_gradient(weight) * advantages * logp
        if surrogate == "sapo":
            tau = jnp.where(advantages > 0, options["tau_pos"], options["tau_neg"])
            return -4 / tau * jax.nn.sigmoid(tau * (ratio - 1)) * advantages
        return kernels.clipped_loss(ratio, advantages, **options)

    weights = kernels.token_weights(mask, mode)
    return jax.value_and_grad(lambda logp: jnp.sum(weights * token_losses(logp)))(logp)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['kernel']}-{case['source']}")
def test_kernel_agrees_with_its_oracle(case):
    kernel = policy_loss if case["kernel"] == "policy_loss" else getattr(kernels, case["kernel"])
    inputs = {name: value if name in STATIC else np.array(value) for name, value in case["inputs"].items()}

    results = jax.jit(kernel, static_argnames=STATIC & set(inputs))(**inputs)

    for result, (name, expected) in zip(jax.tree.leaves(results), case["expected"].items(), strict=True):
        assert result.shape == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=2e-4, atol=2e-5, err_msg=name)
