import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from rlx.cli import main

CAPITALS = Path(__file__).parents[1] / "examples" / "capitals"


def test_the_capitals_are_read_from_a_spreadsheets_file_and_scored(monkeypatch, capsys):
    monkeypatch.chdir(CAPITALS)
    assert Path("train.csv").read_bytes().startswith("\ufeffQuestion;capital\r\n".encode())
    assert main(["train", "grpo", "--config", "run.yaml", "--model", "tiny", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "training: 40 prompts" in shown
    assert "Answer in one word.\n\nWhat is the capital of Germany?" in shown


@pytest.mark.download
@pytest.mark.skipif("RLX_TORCH_PYTHON" not in os.environ, reason="RLX_TORCH_PYTHON names no Python with transformers")
def test_the_capitals_example_runs_as_written(tmp_path, users_environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shown = subprocess.check_output([CAPITALS / "run.sh", tmp_path], env=users_environment | {"PATH": path}, text=True)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["final"]["completions/mean_length"] < summary["start"]["completions/mean_length"]
    assert "Paris" in shown.splitlines()[-1]


def test_no_reply_passes_the_list_task_without_the_place_and_no_test_word_is_trained_on():
    example = runpy.run_path(str(CAPITALS.parent / "nth_word.py"))
    task = example["nth_word"]()
    train, validation, test = (
        {x for row in rows for x in row["listed"]} for rows in (task.train, task.held_out, task.test)
    )
    assert not (train & validation or train & test or validation & test)
    assert len({row["prompt"] for row in task.test}) == 200
    columns = {name: [row[name] for row in task.test] for name in ("answer", "listed")}
    for place in range(4):
        replies = [f" {words[place]}\n" for words in columns["listed"]]
        assert sum(example["right_word"](replies, **columns)) == 50
        assert all(example["any_listed_word"](replies, **columns))
    assert not any(example["right_word"]([" ".join(words) for words in columns["listed"]], **columns))
    assert 80 < sum(example["coin"](["same"] * 200, ["same"] * 200)) < 120
