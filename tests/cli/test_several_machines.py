"""Runs and sweeps over several processes and devices, against the same work in one."""

import json
import signal
import socket
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.processes

LLAMA = Path(__file__).parents[1] / "models" / "fixtures" / "llama"
REWARD = """
import os

def byte_sum(completion_ids, **_):
    with open("callers", "a") as file:
        print(os.getpid(), file=file)
    return [sum(ids) % 7 for ids in completion_ids]
"""
SMALL = [
    "--task",
    "grid",
    "--difficulty",
    3,
    "--prompts-per-step",
    3,
    "--group-size",
    4,
    "--eval-samples",
    1,
    "--eval-prompts",
    4,
]
SMALL += ["--lr", 1e-4, "--dtype", "float32", "--reward", "reward.py:byte_sum", "--quiet"]


def wait_for(path, *processes):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert all(process.poll() is None for process in processes)
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one == pytest.approx(other, rel=2e-3, abs=1e-5)


def test_two_processes_train_one_run_and_resume_after_one_is_killed(rlx_command, rlx_process, metrics_of, tmp_path):
    Path("reward.py").write_text(REWARD)
    command = ["train", "grpo", *SMALL, "--warm-start-steps", 3, "--checkpoint-every", 2, "--resume"]

    def start_both(steps, *more):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = [*command, "--steps", steps, "--out", "two", "--coordinator", address, "--process-count", 2]
        environment = {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
        return [rlx_process(*flags, *more, "--process-index", index, **environment) for index in (0, 1)]

    def summary():
        return json.loads(Path("two/summary.json").read_text())

    writer, other = start_both(10**6)
    wait_for(tmp_path / "two/checkpoints/2", writer, other)
    other.kill()
    assert writer.wait(200) == 1
    assert set(Path("callers").read_text().split()) == {str(writer.pid)}

    steps = summary()["steps"] + 3
    writer, other = start_both(10**6, "--shard-weights")
    wait_for(tmp_path / f"two/checkpoints/{steps + 1}", writer, other)
    other.send_signal(signal.SIGTERM)
    assert [writer.wait(200), other.wait(200)] == [128 + signal.SIGTERM] * 2
    assert (summary()["device_count"], summary()["resumed_from_step"] >= 2) == (2, True)

    steps = summary()["steps"] + 1
    for out in ("two", "one"):  # The checkpoint of two processes opens in one.
        assert rlx_command(*command, "--steps", steps, "--out", out).status == 0
    assert_close(metrics_of("two"), metrics_of("one"))


def test_submitted_jobs_on_two_devices_give_a_lone_runs_result(rlx_command, metrics_of, monkeypatch):
    Path("reward.py").write_text(REWARD)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")  # For the jobs, which give each device a member of its own.
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    options = [*SMALL, "--model", LLAMA, "--warm-start-steps", 2, "--steps", 3]
    result = rlx_command(
        "sweep", "grpo", *options, "--seeds", 1, "--grid", "kl-coef=0.1,9", "--submit", "local", "--out", "s"
    )
    assert result.status == 0, result.err
    assert len(list(Path("s/jobs").glob("*result.pkl"))) == 2  # The warm start, and the batch.
    assert json.loads(Path("s/grpo-kl_coef=9.0-seed=0/summary.json").read_text())["device_count"] == 2
    assert rlx_command("train", "grpo", *options, "--kl-coef", 9, "--out", "alone").status == 0
    assert_close(metrics_of("s/grpo-kl_coef=9.0-seed=0"), metrics_of("alone"))
