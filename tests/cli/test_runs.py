"""Whole runs through the command line: stopped, killed, resumed, repeated, and on several devices."""

import json
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

import rlx

LLAMA = Path(__file__).parents[1] / "models" / "fixtures" / "llama"
SMALL_GRID = [
    "train",
    "grpo",
    "--task",
    "grid",
    "--difficulty",
    3,
    "--warm-start-steps",
    12,
    "--prompts-per-step",
    6,
    "--group-size",
    4,
]
SMALL_GRID += ["--lr", 1e-3, "--eval-samples", 2, "--dtype", "float32", "--quiet"]

REWARD = """
import os, signal
calls = 0

def byte_sum(completion_ids, **_):
    global calls
    calls += 1
    print("a user's debugging")
    os.system("echo and a child's")
    if str(calls) == os.environ.get("SIGTERM_AT_CALL"):
        os.kill(os.getpid(), signal.SIGTERM)
    return [sum(ids) % 7 for ids in completion_ids]
"""


def summary_of(path):
    return json.loads(Path(path, "summary.json").read_text())


@pytest.mark.processes
def test_a_killed_run_resumes_bit_for_bit(rlx_command, rlx_process, metrics_of, tmp_path):
    """Its 81 prompts make an epoch of 14 steps, so the steps after the kill cross an epoch's end."""
    command = [*SMALL_GRID, "--checkpoint-every", 5, "--eval-every", 10, "--resume"]
    process = rlx_process(*command, "--steps", 10**6, "--out", "runs/killed")
    while not (tmp_path / "runs/killed/checkpoints/10").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    steps = summary_of("runs/killed")["steps"] + 20
    assert rlx_command("train", "grpo", "--out", "runs/killed", "--resume", "--steps", steps).status == 0
    assert rlx_command("train", "grpo", "--config", "runs/killed/config.yaml", "--out", "unbroken").status == 0

    assert metrics_of("runs/killed") == metrics_of("unbroken")
    assert [row["step"] for row in metrics_of("unbroken")] == list(range(1, steps + 1))
    assert metrics_of("runs/killed")[-1]["kl"] > 1e-3  # The reference is still the warm start's.
    resumed, unbroken = summary_of("runs/killed"), summary_of("unbroken")
    assert (resumed["resumed_from_step"] >= 10, unbroken["resumed_from_step"]) == (True, None)
    assert (resumed["start"], resumed["final"]) == (unbroken["start"], unbroken["final"])
    assert Path("runs/killed/curves.png").read_bytes().startswith(b"\x89PNG")

    evaluation = json.loads(rlx_command("eval", "runs/killed", "--samples", 2, "--dtype", "float32", "--json").out)
    assert evaluation == unbroken["final"] | {"too_long": 0, "step": steps}
    prompt = "0|00>02="
    drawn = json.loads(rlx_command("sample", "unbroken", prompt, "--dtype", "float32", "--json").out)
    logits = rlx.load("runs/killed").logits([*prompt.encode(), *drawn["token_ids"]])[len(prompt) - 1 : -1]
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    np.testing.assert_allclose(drawn["logprobs"], logprobs[np.arange(len(logits)), drawn["token_ids"]], atol=1e-4)


@pytest.mark.learning
@pytest.mark.parametrize("algorithm", ["ppo-hsc", "hcapo", "grpo"])
def test_a_library_episodes_and_tools_resume_bit_for_bit_after_a_kill(rlx_command, rlx_process, metrics_of, algorithm):
    with_tools = ["--task", "lookup", "--corruption", 0, "--warm-start-steps", 150, "--eval-prompts", 8]
    command = ["train", algorithm, "--prompts-per-step", 4, "--quiet"]
    command += with_tools if algorithm == "grpo" else ["--difficulty", 6, "--warm-start-steps", 60]
    command += ["--checkpoint-every", 3, "--eval-samples", 2, *(["--fill-rollouts", 3] * (algorithm == "ppo-hsc"))]
    process = rlx_process(*command, "--steps", 10**6, "--out", "killed")
    while not Path("killed/checkpoints/6").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    steps = summary_of("killed")["steps"] + 5
    for out in ("killed", "unbroken"):
        assert rlx_command(*command, "--steps", steps, "--out", out, "--resume").status == 0
    assert metrics_of("killed") == metrics_of("unbroken")
    assert algorithm != "grpo" or metrics_of("killed")[-1]["tools/call_frequency"] > 0
    inside = rlx.library if algorithm == "ppo-hsc" else rlx.credit
    assert len(found := inside("killed")) > 0 and found.equals(inside("unbroken"))


@pytest.mark.processes
def test_devices_and_microbatches_change_nothing(rlx_command, rlx_process, metrics_of):
    """Minibatches of three groups, which neither four devices nor two microbatches divide."""
    Path("reward.py").write_text("import rlx\nbyte_sum = rlx.Verifier(lambda prompt, answer: answer.sum() % 7)")
    command = [*SMALL_GRID, "--reward", "reward.py:byte_sum", "--warm-start-steps", 0, "--minibatches", 2, "--resume"]

    def on_devices(count, *arguments):
        return rlx_process(*arguments, JAX_NUM_CPU_DEVICES=str(count), JAX_PLATFORMS="cpu").wait()

    assert on_devices(4, *command, "--out", "many", "--steps", 3) == 0
    assert summary_of("many")["device_count"] == 4
    assert on_devices(2, "sample", "many", "0", "--max-new-tokens", 1) == 0
    for out in ("many", "one"):
        assert rlx_command(*command, "--out", out, "--steps", 4, "--microbatches", 2).status == 0
    assert summary_of("many")["start"] == pytest.approx(summary_of("one")["start"])
    for one, many in zip(metrics_of("one"), metrics_of("many"), strict=True):
        assert many == pytest.approx(one, rel=2e-3, abs=1e-5)


@pytest.mark.processes
def test_a_run_on_a_users_data_and_reward(rlx_command, rlx_process, metrics_of):
    Path("reward.py").write_text(REWARD)
    Path("data.jsonl").write_text("".join(json.dumps({"question": f"{n}+1", "answer": n + 1}) + "\n" for n in range(7)))
    Path("mine.yaml").write_text("lr: 1e-3\nsteps: 99\ngroup-size: 3\nlr_schedule: linear\nschedule_steps: 8\n")
    command = ["train", "grpo", "--model", LLAMA, "--data", "data.jsonl", "--reward", "reward.py:byte_sum"]
    command += ["--config", "mine.yaml", "--steps", 5, "--prompts-per-step", 2, "--max-new-tokens", 4, "--resume"]

    # The first call is the evaluation, so step 4 is given up, and step 3 ends an epoch of 6 prompts.
    assert rlx_process(*command, "--out", "stopped", SIGTERM_AT_CALL="5").wait() == 128 + signal.SIGTERM
    assert rlx_command(*command, "--out", "stopped").status == 0
    assert rlx_command(*command, "--out", "unbroken").status == 0
    assert summary_of("stopped")["resumed_from_step"] == 3
    assert metrics_of("stopped") == metrics_of("unbroken")
    config = yaml.safe_load(Path("stopped/config.yaml").read_text())
    assert [config[name] for name in ("lr", "steps", "group_size", "chat")] == [1e-3, 5, 3, True]
    assert json.loads(rlx_command("eval", "stopped", "--samples", 2, "--json").out)["n"] == 1

    def refusal(*arguments):
        result = rlx_command(*arguments, "--out", "stopped")
        assert result.status == 2
        return result.err

    before = {path: path.read_bytes() for path in Path("stopped").rglob("*") if path.is_file()}
    assert "already holds a run" in refusal(*command[:-1])
    assert "--lr was 0.001 and is now 0.5" in refusal(*command, "--lr", 0.5)
    assert "--kl-coef" in refusal(*command, "--kl-coef", 0)
    assert "--model" in refusal(*command, "--model", "tiny")
    assert "--reward" in refusal(*command, "--reward", "numeric_match")
    assert "--task" in refusal("train", "grpo", "--resume", "--task", "sort")
    assert "--steps 2" in refusal(*command, "--steps", 2)
    Path("data.jsonl").write_text(Path("data.jsonl").read_text() + '{"question": "0+1", "answer": 1}')
    assert "data (--" in refusal(*command)
    Path("reward.py").write_text(REWARD.replace("% 7", "% 5"))
    assert "code of the reward byte_sum has changed" in refusal(*command)
    assert before == {path: path.read_bytes() for path in Path("stopped").rglob("*") if path.is_file()}


def test_tied_groups_draw_a_warning(rlx_command):
    result = rlx_command(*SMALL_GRID[:-1], "--warm-start-steps", 0, "--steps", 5, "--out", "tied")
    assert result.status == 0
    assert "every group is tied" in result.err
    assert "training 1/5  reward" in result.err


def test_a_run_that_diverges_fails_and_keeps_a_good_checkpoint(rlx_command):
    result = rlx_command(*SMALL_GRID, "--warm-start-steps", 0, "--lr", 1e30, "--weight-decay", 1, "--out", "diverged")
    assert (result.status, "not finite" in result.err) == (1, True)
    assert np.isfinite(rlx.load("diverged", "last").logits([1])).all()
