"""The built-in mixture of experts: its options, and whole runs of it."""

import chex
import numpy as np
import pytest

import rlx
from tests.forks import arrays, assert_same, prepared
from tests.simulated import on_devices

ROWS = [{"prompt": f"{n:02}", "answer": "1"} for n in range(40)]
SMALL = {"model": "tiny-moe", "layers": 1, "width": 16, "heads": 2, "experts": 4, "routing_replay": True, "data": ROWS}
SMALL |= {"prompts_per_step": 4, "group_size": 2, "max_new_tokens": 3, "eval_samples": 1, "staleness": 1, "kl_coef": 1}
SMALL |= {"lr": 0.03, "checkpoint_every": 1, "dtype": "float32", "quiet": True}


def byte_sum(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.mark.parametrize(
    ("options", "experts", "active"),
    [({"model": "tiny-moe"}, 8, 2), ({"model": "tiny", "experts": 5, "active_experts": 1}, 5, 1)],
)
def test_options_shape_the_experts(tmp_path, options, experts, active):
    updater = prepared("grpo", tmp_path, task="sort", routing_replay=True, **options).setup.learner.step.updater
    assert updater.network.shapes["blocks"]["mlp_out"]["kernel"].shape == (2, experts, 96, 64)
    assert updater.network.architecture.active_experts == active
    assert updater.network.architecture.normalised_routing == (active > 1)
    assert updater.replays_routing


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"routing_replay": True}, "this model is dense"),
        ({"active_experts": 2}, "needs a mixture of experts"),
        ({"model": "tiny-moe", "active_experts": 9}, "at most --experts 8"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, cause):
    with pytest.raises(rlx.UserError, match=cause):
        prepared("grpo", tmp_path, task="sort", **options)


def train(out, steps, options):
    return rlx.train("grpo", reward=byte_sum, steps=steps, out=out, **SMALL, **options).path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(train(tmp_path_factory.mktemp("experts") / "run", 2, {}), 3, {"resume": True})


def assert_same_steps(found, run):
    for name in ("grad_norm", "experts/max_load", "experts/changed_ratio"):
        np.testing.assert_allclose(rlx.results(found)[name], rlx.results(run)[name][:2], rtol=1e-3)


@pytest.mark.slow
def test_a_resumed_run_forks_and_exports(run, tmp_path):
    changed = rlx.results(run)["experts/changed_token_ratio"]
    assert changed[0] == 0 < changed[1:].min()  # Only the first rollout is of the weights that it trains.

    fork = rlx.train("grpo", fork=f"{run}@2", reward=byte_sum, data=ROWS, out=tmp_path / "fork", quiet=True)
    assert_same(arrays(fork.path, 3), arrays(run, 3))

    exported, trained = rlx.load(rlx.export(run, tmp_path / "export")), rlx.load(run)
    chex.assert_trees_all_equal(exported.params, trained.params)
    assert exported.source.architecture == trained.source.architecture


@pytest.mark.slow
def test_a_sweep_trains_each_run_as_it_would_alone(run, tmp_path):
    sweep = rlx.sweep("grpo", reward=byte_sum, steps=2, seeds=2, out=tmp_path / "sweep", **SMALL)
    assert_same_steps(sweep.path / "grpo-seed=0", run)


@pytest.mark.slow
def test_sharded_weights_change_nothing(run, tmp_path):
    assert_same_steps(on_devices(3, train, tmp_path / "run", 2, {"shard_weights": True, "microbatches": 2}), run)
