"""Twenty kills at random moments. With a checkpoint at every step, many of them cut a save short."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

from rlx.runs.checkpointer import make_checkpointer

KILLS, STEPS = 4, 24
SHARED = ["--steps", STEPS, "--prompts-per-step", 4, "--eval-prompts", 8, "--eval-samples", 2, "--eval-every", 5]
SHARED += ["--checkpoint-every", 1, "--resume", "--quiet"]
GRID = ["grpo", "--task", "grid", "--difficulty", 3, "--warm-start-steps", 30, "--lr", 1e-3]
COMMANDS = {
    "grpo": ["train", *GRID],
    "tools": ["train", "grpo", "--task", "lookup", "--corruption", 0, "--warm-start-steps", 150],
    "stale": ["train", *GRID, "--staleness", 2, "--correction", "truncate"],
    "sharded": ["train", *GRID, "--shard-weights"],
    "sweep": ["sweep", *GRID, "--seeds", 2],
}


def latest_step(folder):
    return max((int(x.name) for x in Path(folder).glob("**/checkpoints/[0-9]*") if x.name.isdecimal()), default=-1)


def wait_for_step(process, step):
    while True:
        assert process.poll() is None
        try:
            if latest_step("killed") >= step and any(Path("killed").glob("*.yaml")):
                return
        except FileNotFoundError:  # A draft or an old checkpoint went while it was listed.
            continue
        time.sleep(0.01)


def contents(run):
    summary, arrays = json.loads((run / "summary.json").read_text()), run.absolute() / "checkpoints" / str(STEPS)
    return {name: summary[name] for name in ("start", "best", "final")} | {
        "logs": [(run / name).read_text() for name in ("samples.jsonl", "rollouts.jsonl")],
        "state": {name: np.asarray(x).tobytes() for name, x in make_checkpointer().restore(arrays).items()},
    }


@pytest.mark.learning
@pytest.mark.parametrize("name", COMMANDS)
def test_kills_at_random_moments_change_no_bit(name, rlx_command, rlx_process, metrics_of):
    def start(out):
        return rlx_process(*COMMANDS[name], *SHARED, "--out", out, JAX_NUM_CPU_DEVICES=str(1 + (name == "sharded")))

    assert start("unbroken").wait() == 0
    rng = np.random.default_rng([*name.encode()])
    for step in [-1, *np.sort(rng.choice(STEPS - 8, KILLS - 1, replace=False))]:  # The first comes before any step.
        process = start("killed")
        wait_for_step(process, step if step < 0 else max(step, latest_step("killed") + 1))
        time.sleep(rng.uniform(0, 2 if step < 0 else 0.2))
        process.kill()
        assert process.wait() < 0
    assert start("killed").wait() == 0

    runs = [file.parent.relative_to("unbroken") for file in Path("unbroken").glob("**/summary.json")]
    assert len(runs) == 1 + (name == "sweep")
    for run in runs:
        killed, unbroken = "killed" / run, "unbroken" / run
        assert json.loads((killed / "summary.json").read_text())["resumed_from_step"] > 0
        assert any(row["grad_norm"] > 0 for row in metrics_of(unbroken))
        assert metrics_of(killed) == metrics_of(unbroken)
        assert contents(killed) == contents(unbroken)
