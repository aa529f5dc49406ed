import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rlx.training.optimizer import Optimizer

PLAIN = Optimizer(lr=1.0, warmup_steps=0, schedule_steps=0, weight_decay=0.0, max_grad_norm=None, schedule="constant")


def step_once(optimizer, params, gradients):
    return optimizer.apply(gradients, optimizer.init(params), params, jnp.int32(0))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447, 0, 0]),
    ],
)
def test_schedules(schedule, rates):
    optimizer = PLAIN.replace(schedule=schedule, warmup_steps=2, schedule_steps=6)
    np.testing.assert_allclose(optimizer.rate(jnp.arange(8)), rates, atol=1e-6)


@pytest.mark.parametrize(("gradient", "change"), [([3, 4], [-0.6, -0.8]), ([0.3, 0.4], [-0.3, -0.4]), ([0, 0], [0, 0])])
def test_clipping_scales_only_long_gradients_and_logs_the_norm_before(gradient, change):
    optimizer = PLAIN.replace(max_grad_norm=1.0, custom=optax.sgd(1.0))
    params, _, metrics = step_once(optimizer, {"kernel": jnp.zeros(2)}, {"kernel": jnp.array(gradient, float)})
    np.testing.assert_allclose(params["kernel"], change, atol=1e-6)
    assert metrics["grad_norm"] == pytest.approx(np.hypot(*gradient))


def test_adamw_takes_optaxs_steps():
    rng = np.random.default_rng(0)
    ours = theirs = {"kernel": jnp.asarray(rng.normal(size=6), float)}
    optimizer, peer = PLAIN.replace(lr=0.2, weight_decay=0.3), optax.adamw(0.1, weight_decay=0.3)
    state, peers_state = optimizer.init(ours), peer.init(theirs)
    for step in range(5):
        gradients = {"kernel": jnp.asarray(rng.normal(size=6) * np.logspace(-9, 1, 6), float)}
        ours, state, _ = optimizer.apply(gradients, state, ours, jnp.int32(step), scale=0.5)
        updates, peers_state = peer.update(gradients, peers_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    np.testing.assert_allclose(ours["kernel"], theirs["kernel"], atol=1e-6)


def test_decay_spares_biases_and_norm_scales():
    ones = dict.fromkeys(["kernel", "embedding", "bias", "scale"], jnp.ones(()))
    params, _, _ = step_once(PLAIN.replace(weight_decay=0.25), ones, dict.fromkeys(ones, jnp.zeros(())))
    assert params == {"kernel": 0.75, "embedding": 0.75, "bias": 1, "scale": 1}
