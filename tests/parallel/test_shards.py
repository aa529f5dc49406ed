"""Adam's moments on three simulated devices, which need a process of their own."""

import chex
import jax
import numpy as np
import optax
import pytest

from rlx.parallel import devices
from rlx.training.optimizer import Optimizer
from tests.simulated import on_devices


def test_each_device_holds_a_third_of_the_moments_and_the_weights_are_optaxs():
    on_devices(3, on_three_devices)


def on_three_devices():
    """Two members, and sizes that three does not divide. Midway the state goes through the host, as on a resume."""
    rng = np.random.default_rng(0)
    params, *gradients = ({"kernel": rng.normal(size=(2, 5, 4)), "bias": rng.normal(size=(2, 2))} for _ in range(4))
    peer = optax.adamw(0.1, weight_decay=0.5, mask={"kernel": True, "bias": False})
    expected, peers_state = params, peer.init(params)

    adamw = Optimizer(0.1, 0, 0, 0.5, None, "constant")
    step = devices.compile_step(lambda state, gradient: adamw.apply(gradient, state[1], state[0], 0)[:2], donate=0)
    state = devices.compile_step(lambda params: (params, adamw.init(params)))(params)
    for done, gradient in enumerate(gradients):
        if done == 2:
            members = [devices.member(state, index) for index in range(2)]
            np.testing.assert_allclose(members[1][1].mean["kernel"].array, peers_state[0].mu["kernel"][1], atol=1e-6)
            state = devices.place(devices.stack_members(members))
        for moment in (state[1].mean, state[1].square):
            assert [shard.data.size for shard in moment["kernel"].array.addressable_shards] == [2 * 7] * 3
        state = step(state, gradient)
        updates, peers_state = peer.update(gradient, peers_state, expected)
        expected = optax.apply_updates(expected, updates)
    chex.assert_trees_all_close(jax.device_get(state[0]), expected, atol=1e-5)

    ones = {"small": np.ones((1, 2)), "large": np.ones((1, 2**20 + 1))}
    assert all((total == 3).all() for total in devices.compile_step(devices.sum_over_devices)(ones).values())


@pytest.mark.parametrize("leaves", range(1, 6))
def test_a_step_takes_any_number_of_leaves(leaves):
    """pmap mistakes its arguments for leaves where the two are as many."""
    numbers = [np.float32([n]) for n in range(1, leaves + 1)]
    assert devices.compile_step(sum)(numbers).tolist() == [leaves * (leaves + 1) / 2]
