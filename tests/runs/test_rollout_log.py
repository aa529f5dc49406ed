"""rollouts.jsonl stays within its limit, and a resumed run's is the unbroken run's."""

import datetime

import numpy as np
import pytest

import rlx
from rlx.models.tokenizer import byte_tokenizer
from rlx.runs.folder import ROLLOUTS, RunFolder
from rlx.runs.rollouts import RolloutLog, RolloutLogOptions

OPTIONS = RolloutLogOptions(log_rollouts=3, log_rollouts_mb=0.003)  # A step takes 300 bytes, so ten fit.


def log_steps(path, resumed, last, options=OPTIONS):
    log = RolloutLog(RunFolder(path), options, resumed)
    for step in range(resumed + 1, last + 1):
        text = "x" * (58 - len(str(step)))
        log.add(step, lambda groups: [{"step": step, "group": n, "completion": text} for n in range(groups)])  # noqa: B023
        assert not (path / ROLLOUTS).exists() or (path / ROLLOUTS).stat().st_size <= 3000
    return RunFolder(path).read_rows(ROLLOUTS)


@pytest.mark.parametrize(("steps", "every"), [(10, 1), (11, 2), (21, 2), (22, 4), (100, 16)])
def test_a_full_log_keeps_whole_steps_evenly_spaced(tmp_path, steps, every):
    rows = log_steps(tmp_path, 0, steps)
    assert [(x["step"], x["group"]) for x in rows] == [(s, n) for s in range(every, steps + 1, every) for n in range(3)]


@pytest.mark.parametrize(("killed", "saved"), [(1, 0), (7, 4), (11, 10), (12, 1), (30, 9), (44, 43)])
def test_a_log_that_was_killed_in_a_line_resumes_to_the_unbroken_one(tmp_path, killed, saved):
    for name in "ab":
        (tmp_path / name).mkdir()
    log_steps(tmp_path / "a", 0, killed)
    with (tmp_path / "a" / ROLLOUTS).open("a") as file:
        file.write('{"step": 99, "gro')
    assert log_steps(tmp_path / "a", saved, 50) == log_steps(tmp_path / "b", 0, 50)


def test_with_no_groups_there_is_no_file_and_the_table_says_why(tmp_path):
    log_steps(tmp_path, 0, 3, RolloutLogOptions(log_rollouts=0))
    RunFolder(tmp_path).write_rows("metrics.jsonl", [{"step": 1}])
    with pytest.raises(rlx.UserError, match="--log-rollouts"):
        rlx.rollouts(tmp_path)


def test_a_prompt_may_hold_objects_that_json_lacks(tmp_path):
    prompt = [{"role": "user", "content": "a", "when": datetime.date(2020, 1, 2), "x": np.float32([1, np.nan])}]
    RolloutLog(RunFolder(tmp_path), OPTIONS, 0).add(1, lambda _: [{"step": 1, "prompt": prompt}])
    assert RunFolder(tmp_path).read_rows(ROLLOUTS)[0]["prompt"] == [prompt[0] | {"when": "2020-01-02", "x": [1, None]}]


def test_the_pieces_of_tokens_spell_the_text_whatever_the_bytes():
    ids = [*"aé€".encode(), 0xFF, 256, 0xC3]
    assert byte_tokenizer().pieces(ids) == ["a", "", "é", "", "", "€", "\ufffd", "<|end|>", "\ufffd"]
