"""Whole runs with sharded weights on simulated devices, against the same runs on one."""

import contextlib
import io
import json
import math
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import rlx
from experiments import bench_memory
from rlx.cli import main
from rlx.parallel import devices
from rlx.runs.checkpoints import Checkpoints, by_path
from rlx.runs.folder import RunFolder
from rlx.training.loop import Loop
from tests.simulated import on_devices

pytestmark = pytest.mark.slow

REWARD = "def byte_sum(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
# Three heads of 10 leave sizes that four devices do not divide.
SMALL = {"task": "grid", "difficulty": 3, "layers": 2, "width": 30, "heads": 3, "dtype": "float32", "quiet": True}
SMALL |= {"prompts_per_step": 6, "group_size": 4, "max_new_tokens": 6, "eval_samples": 1, "eval_prompts": 4}
# A policy, a reference, a critic, a ring of stale weights and a warm start.
PPO = SMALL | {"staleness": 1, "warm_start_steps": 2, "epochs": 1, "minibatches": 1}
PPO |= {"kl_coef": 0.1, "lr": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.1}


def train_and_weigh(algorithm, options):
    """Return the share of each of the state's trees of weights that the first device held at the end."""
    shares, save = {}, Loop._save

    def weigh(loop, indices):
        frozen, state = loop._frozen, loop._state
        for name, tree in (state._asdict() | frozen).items():
            held = sum(x.addressable_shards[0].data.size for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
            whole = sum(x.size for x in jax.tree.leaves(devices.member(tree, 0)))
            shares.update({name: held / whole} if whole > 10_000 else {})
        save(loop, indices)

    Loop._save = weigh
    rlx.train(algorithm, **options)
    return shares


def assert_same_runs(one, other):
    rows = [[json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()] for run in (one, other)]
    for mine, theirs in zip(*rows, strict=True):
        assert mine | {"step_time": 0} == pytest.approx(theirs | {"step_time": 0}, rel=2e-3, abs=1e-5)
    assert all(row["grad_norm"] > 0 for row in rows[0][1:])
    step = rows[0][-1]["step"]
    assert Checkpoints(RunFolder(one)).shapes(step) == Checkpoints(RunFolder(other)).shapes(step)


def test_a_sharded_run_is_the_unsharded_one_and_resumes_on_other_devices(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    options = PPO | {"reward": f"{tmp_path}/reward.py:byte_sum", "resume": True}
    sharded = options | {"out": tmp_path / "sharded", "shard_weights": True}
    shares = on_devices(4, train_and_weigh, "ppo", sharded | {"steps": 2})
    assert shares.keys() == {"reference", "params", "optimizer", "critic", "past"}
    assert max(shares.values()) < 0.27
    assert 0.33 < on_devices(3, train_and_weigh, "ppo", sharded | {"steps": 3})["params"] < 0.35
    for name in ("sharded", "whole"):
        rlx.train("ppo", **options, out=tmp_path / name, steps=4)
    assert_same_runs(tmp_path / "sharded", tmp_path / "whole")


def in_little_memory(folder, options):
    devices.memory_bytes = lambda: 1
    shares = train_and_weigh("sft", options | {"out": folder / "sharded"})
    model = rlx.load(folder / "sharded")
    largest = max(x.addressable_shards[0].data.size for x in jax.tree.leaves(model._policy.placed))
    with pytest.raises(rlx.UserError, match="load with shard_weights=False"):
        model.trainer(optax.sgd(1.0))
    assert not rlx.load(folder / "sharded", shard_weights=False)._policy.is_sharded
    return shares, largest, by_path(jax.device_get(model.params)), model.logits([1, 2, 3])


def test_weights_that_would_not_fit_are_sharded_by_themselves(tmp_path):
    """Under a LoRA adapter, which stays whole and so takes any optimizer. The run is then loaded sharded too."""
    options = {name: SMALL[name] for name in ("task", "difficulty", "dtype", "quiet", "prompts_per_step")}
    options |= {"model": str(Path(__file__).parents[1] / "models/fixtures/qwen3_moe"), "steps": 2, "lora_rank": 2}
    options |= {"optimizer": f"{tmp_path}/lamb.py:lamb", "max_new_tokens": 8, "eval_prompts": 4}
    (tmp_path / "lamb.py").write_text("import optax\nlamb = optax.lamb(1e-2)\n")
    shares, largest, params, logits = on_devices(4, in_little_memory, tmp_path, options)
    assert shares["base"] < 0.3
    whole = rlx.load(rlx.train("sft", **options, out=tmp_path / "whole"))
    assert_same_runs(tmp_path / "sharded", tmp_path / "whole")
    expected = by_path(whole.params)
    assert largest == max(x.size for x in expected.values()) / 4
    assert all(np.allclose(params[name], x, atol=1e-5) for name, x in expected.items())
    np.testing.assert_allclose(logits, whole.logits([1, 2, 3]), atol=1e-4)


def sharded_evaluation(run):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["eval", run, "--shard-weights", "--json"]) == 0
    return json.loads(printed.getvalue())


def test_a_preference_run_is_scored_alike_with_sharded_weights(tmp_path):
    rows = [{"prompt": f"{n}=", "chosen": str(n), "rejected": "x" * n} for n in range(1, 13)]
    options = {"layers": 1, "width": 16, "heads": 2, "steps": 1, "lr": 0.01, "prompts_per_step": 4, "quiet": True}
    run = rlx.train("dpo", data=rows[:8], eval_data=rows[8:], **options, out=tmp_path / "run")
    printed, final = on_devices(2, sharded_evaluation, str(run.path)), run.summary["final"]
    assert printed["loss"] == pytest.approx(final["loss"], rel=1e-4)
    assert abs(final["loss"] - math.log(2)) > 1e-3  # The policy is no longer its reference.


def compiled_and_estimated():
    return bench_memory.compiled_and_estimated("small", shard_weights=True)


def test_the_estimate_is_near_what_the_compiler_lays_out():
    for compiled, estimated in on_devices(4, compiled_and_estimated).values():
        assert 0.9 < estimated / compiled < 1.6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizer": optax.lamb(1e-3)}, "needs AdamW or --lora-rank"),
        ({"model": str(Path(__file__).parents[2] / "examples/own_model.py:gated_conv")}, "module of your own"),
    ],
)
def test_what_cannot_be_sharded_is_refused(options, cause):
    with pytest.raises(rlx.UserError, match=cause):
        rlx.train("grpo", **options, shard_weights=True, dry_run=True)


def test_one_device_has_nothing_to_shard(capsys):
    rlx.train("grpo", shard_weights=True, dry_run=True)
    assert "--shard-weights does nothing on one device" in capsys.readouterr().err
