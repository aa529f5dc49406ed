"""On two to four devices, updates are still the dense ones and samples are those of one device.

Two members on two devices take a device each. Otherwise the devices share the rows, which three do not divide.
"""

import functools

import pytest

from rlx import recipes
from rlx.models.network import mark_sharded
from rlx.parallel import devices
from rlx.parallel.shards import plain_weights
from tests import dense, dense_online
from tests.generation import test_engine
from tests.online.test_against_dense import WITH_A_QUANTILE
from tests.simulated import on_devices
from tests.supervised import test_objectives

pytestmark = pytest.mark.slow

RECIPES = {
    "dr-grpo": recipes.dr_grpo(),  # Its tied groups are skipped, which moves the devices' shares.
    "quantile": WITH_A_QUANTILE,
    "ppo": recipes.ppo(entropy_coef=0.1).replace(defaults={"minibatches": 4}),  # A device may get no row at all.
}
# The recipe that is compiled most often gets one layer. The others cover a deeper policy and critic.
NETWORKS = {name: dense.small_network(layers=1 if name == "dr-grpo" else 2) for name in RECIPES}
# For each number of devices: the members and microbatches of each thing that is run there.
RUNS = {
    2: {"dr-grpo": (2, 3), "quantile": (1, 3), "sft": (1, 2), "generate": (1, None)},
    3: {"dr-grpo": (2, 1), "reward-model": (1, 2), "generate": (2, None)},
    4: {"dr-grpo": (1, 4), "ppo": (1, 1), "dpo": (2, 1)},
}
# Each device's loops would end at another time, and they must all gather the same layers.
SHARDED_RUNS = {
    2: {"generate on a GPU": (1, None)},
    3: {"generate in stages": (2, None), "reward-model": (1, 2)},
    4: {"ppo": (1, 1), "dr-grpo": (1, 4)},
}
SCHEDULES = {
    "generate": {},
    "generate on a GPU": {"backend": "gpu"},
    "generate in stages": {"rows": (32, 7, 3), "first_room": 40},
}


def found(name, members, microbatches):
    if name in SCHEDULES:
        return test_engine.side_by_side(members, **SCHEDULES[name])
    if name not in RECIPES:
        return test_objectives.found(name, microbatches, members)
    cases = [dense_online.case_of(NETWORKS[name], RECIPES[name], seed) for seed in range(members)]
    return dense_online.found(dense_online.updater_of(NETWORKS[name], RECIPES[name], microbatches), cases)


@functools.cache
def expected(name, members):
    if name in SCHEDULES:
        return test_engine.alone(members)
    if name not in RECIPES:
        return test_objectives.expected(name, members)
    updater = dense_online.updater_of(NETWORKS[name], RECIPES[name])
    cases = (dense_online.case_of(NETWORKS[name], RECIPES[name], seed) for seed in range(members))
    return [dense_online.expected(updater, case) for case in cases]


def all_found():
    whole = {name: found(name, *sizes) for name, sizes in RUNS[devices.count()].items()}
    stack, member = devices.stack_members, devices.member
    devices.stack_members = lambda members: devices.place(stack([mark_sharded(each) for each in members]))
    devices.member = lambda tree, index: plain_weights(member(tree, index))
    return whole, {name: found(name, *sizes) for name, sizes in SHARDED_RUNS[devices.count()].items()}


@pytest.mark.parametrize("count", RUNS)
def test_devices_change_no_result(count):
    both = (RUNS[count], SHARDED_RUNS[count])
    wanted = tuple({name: expected(name, members) for name, (members, _) in runs.items()} for runs in both)
    dense.assert_close(on_devices(count, all_found), wanted, 5e-4)
