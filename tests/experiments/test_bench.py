import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import rlx
from experiments import bench, bench_accelerator, bench_experts
from experiments.harness.workloads import WORKLOADS, Workload, write_model

pytestmark = pytest.mark.slow

SMALL = Workload(1, 8, 16, heads=2, kv_heads=1, vocabulary=32, prompts=2, prompt_tokens=4, steps=3, new_tokens=3)


def test_the_arithmetic_of_a_step_is_counted():
    """8 operations for each weight and token. SmolLM2-135M has 106.2M weights in its layers, and 28.3M outside."""
    without_attention = 8 * 2 * ((63 + 256) * 106.17e6 + 256 * 28.31e6)
    attention = 4 * 4 * 576 * 30 * 2 * (sum(range(1, 64)) + 8 * sum(range(64, 96)))
    assert WORKLOADS["smol"].flops == pytest.approx(without_attention + attention, rel=1e-4)


def test_the_rates_of_half_are_those_of_its_tokens_and_weights(monkeypatch):
    """6 operations for each weight and token. Qwen2.5-0.5B has 0.36B weights in its layers, and 0.49B in all."""
    monkeypatch.setitem(bench.PEAK_FLOPS, jax.devices()[0].device_kind, 1e15)
    seconds = {"prefill": 0.5, "decode": 1.5, "forward_backward": 0.9, "optimizer": 0.1}
    rates = bench.rates(WORKLOADS["half"], seconds, "bfloat16")
    assert rates["tokens_per_s"] == 128 * 512 / 2
    without_attention = 6 * (128 * 512 * 0.494e9 + 16 * 255 * 0.358e9)
    attention = 3 * 4 * 896 * 24 * 16 * (sum(range(1, 256)) + 8 * sum(range(256, 768)))
    assert rates["update_peak_share"] == pytest.approx((without_attention + attention) / 1e15, rel=1e-3)


def test_a_profile_marks_the_phases_inside_a_step():
    spans = bench.traced(SMALL)
    assert spans.keys() == {"step", "sample", "reward", "update"}
    assert all(len(seconds) == 3 for seconds in spans.values())
    assert (spans["sample"] + spans["reward"] + spans["update"] < spans["step"]).all()


def test_ragged_completions_end_early_and_tied_groups_tie():
    """One token in 32 ends a completion, which gives a mean of 31.4 under a limit of 128."""
    workload = dataclasses.replace(SMALL, prompts=16, new_tokens=128, may_end=True, tied_share=0.75)
    results = bench.measure(workload, "float32")
    assert results["mean_length"] == pytest.approx(31.4, rel=0.2)
    assert results["tied_share"] == pytest.approx(0.75, abs=0.03)


def test_the_three_public_calls_run_the_same_workload():
    assert bench.measure(SMALL, "float32", own_loop=True)["mean_length"] == SMALL.new_tokens


def test_the_workload_with_experts_has_the_active_size_of_the_dense_one(tmp_path):
    write_model(tmp_path, WORKLOADS["experts"], np.random.default_rng(0))
    a = rlx.load(tmp_path).source.architecture
    assert (a.experts, a.active_experts, 2 * a.mlp_width) == (16, 2, WORKLOADS["tiny"].mlp_width)
    assert len(list(bench_experts.timed_steps(dataclasses.replace(SMALL, experts=4, active_experts=2)))) == SMALL.steps


def test_a_row_that_fails_is_marked_and_keeps_its_log(tmp_path):
    passed, line = bench_accelerator.run(bench_accelerator.Row("bad", "-m no_such", str), tmp_path / "bad.log")
    assert not passed and line.endswith("| failed: see bad.log |")
    assert "No module named no_such" in (tmp_path / "bad.log").read_text()


@pytest.mark.learning
def test_the_accelerator_command_writes_its_table(tmp_path):
    command = [sys.executable, "-m", "experiments.bench_accelerator", "--out", tmp_path]
    if jax.default_backend() == "cpu":
        assert subprocess.run(command).returncode == 2
    subprocess.run([*command, "--quick"], check=True)
    table = (tmp_path / "table.md").read_text()
    assert all(words in table for words in (" passed", "pass@1", "s a step", "tokens a second", "4 of 4 runs finished"))
