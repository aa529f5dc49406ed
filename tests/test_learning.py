"""Runs with no option but the task, as a user would start them."""

import json
import subprocess
import sys

import pandas
import pytest

import rlx
from rlx.api.catalog import OWN_TASKS
from rlx.recipes.declare import PUBLISHED

pytestmark = pytest.mark.learning


@pytest.fixture
def before_and_after(tmp_path, users_environment):
    def train(*options, score="pass@1"):
        command = [sys.executable, "-m", "rlx", "train", "grpo", "--out", str(tmp_path), *options]
        subprocess.run(command, env=users_environment, check=True)
        summary = json.loads((tmp_path / "summary.json").read_text())
        return summary["start"][score], summary["final"][score]

    return train


def test_the_default_run_learns_to_write_its_steps(before_and_after, tmp_path):
    before, after = before_and_after(score="greedy_accuracy")
    assert before < 0.3 and after > 0.8
    lengths = rlx.results(tmp_path)["completions/mean_length"].dropna()
    assert lengths.tail(20).mean() > 1.5 * lengths.head(3).mean()


def test_grid_is_learned(before_and_after):
    before, after = before_and_after("--task", "grid")
    assert after >= max(before + 0.25, 0.80)


def test_lookup_is_learned_through_its_tool(before_and_after):
    before, after = before_and_after("--task", "lookup")
    assert after >= before + 0.3


def test_sort_is_learned(before_and_after):
    before, after = before_and_after("--task", "sort")
    assert after >= before + 0.25


def test_countdown_is_learned_on_its_training_prompts(before_and_after, tmp_path):
    """The smallest model generalises little on this task, as docs/tasks.md reports."""
    before_and_after("--task", "countdown")
    rewards = rlx.results(tmp_path)["reward"]
    assert rewards.tail(20).mean() >= rewards.head(20).mean() + 0.10


def test_a_student_of_a_trained_teacher_reaches_its_accuracy(tmp_path, users_environment):
    teacher, student = tmp_path / "teacher", tmp_path / "student"
    for words in (["grpo", "--out", teacher], ["distill", "--teacher", teacher, "--seed", "1", "--out", student]):
        subprocess.run(
            [sys.executable, "-m", "rlx", "train", *words, "--steps", "100"], env=users_environment, check=True
        )
    summary = json.loads((student / "summary.json").read_text())
    assert summary["start"]["greedy_accuracy"] < 0.3 and summary["final"]["greedy_accuracy"] >= 0.8


def test_every_other_recipe_learns_with_its_defaults(tmp_path, users_environment):
    """In a sweep, so that they share a warm start."""
    on_track = [name for name in PUBLISHED if name not in ("grpo", "distill", *OWN_TASKS)]
    for number, names in enumerate((on_track, *([name] for name in OWN_TASKS))):
        command = [sys.executable, "-m", "rlx", "sweep", *names, "--seeds", "1", "--out", tmp_path / str(number)]
        subprocess.run(command, env=users_environment, check=True)
        results = pandas.read_csv(tmp_path / str(number) / "results.csv", index_col="arm")
        score = "accuracy" if names == ["reward-model"] else "pass@1"
        gains = (results[score] - results[f"start/{score}"]).to_dict()
        assert [name for name in names if not gains[name] >= 0.10] == [], gains
