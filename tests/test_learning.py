"""Runs with no option but the task, as a user would start them."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.learning


@pytest.fixture
def before_and_after(tmp_path, users_environment):
    def train(*options):
        command = [sys.executable, "-m", "rlx", "train", "grpo", "--out", str(tmp_path), *options]
        subprocess.run(command, env=users_environment, check=True)
        summary = json.loads((tmp_path / "summary.json").read_text())
        return summary["start"]["pass@1"], summary["final"]["pass@1"]

    return train


def test_the_default_run_learns(before_and_after):
    before, after = before_and_after()
    assert after >= max(before + 0.25, 0.80)


@pytest.mark.parametrize("task", ["countdown", "sort"])
def test_the_other_tasks_learn(before_and_after, task):
    before, after = before_and_after("--task", task)
    assert after >= before + 0.10
