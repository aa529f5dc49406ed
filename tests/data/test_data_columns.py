import json

import pyarrow
import pyarrow.parquet
import pytest

from rlx import UserError
from rlx.data.rows import Columns, read_rows

ASKED, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "4"}


def read(tmp_path, *rows, **names):
    (tmp_path / "a.json").write_text(json.dumps(rows))
    return read_rows(str(tmp_path / "a.json"), Columns(**names))


@pytest.mark.parametrize(
    ("row", "names", "prompt", "answer", "note"),
    [
        ({"QUESTION": "q", "Answer": 4}, {}, "q", 4, None),
        ({"problem": "q", "solution": "s", "answer": 4}, {}, "q", 4, None),
        ({"Problem": "q", "Solution": "s"}, {}, "q", "s", "the answer is 'Solution'"),
        ({"query": "q", "Ground truth": 4}, {}, "q", 4, "the answer is 'Ground truth'"),
        ({"query": "q", "solution": "s", "target": 4}, {}, "q", None, "--answer-column: 'solution', 'target'"),
        ({"prompt": "p", "question": "q"}, {}, "p", None, "the prompt is 'prompt', without 'question'"),
        ({"question": "q", "choices": ["a"]}, {}, "q", None, "without 'choices'"),
        ({"Question": "q", "Body": "b"}, {}, "b\nq", None, "made of 'Body', 'Question'"),
        ({"instruction": "q", "input": ""}, {}, "q", None, "made of 'instruction', 'input'"),
        ({"Question": "q", "Body": "b"}, {"prompt": "question"}, "q", None, None),
        ({"Aufgabe": "q", "info": {"gold": 4}}, {"prompt": "aufgabe", "answer": "info.gold"}, "q", 4, None),
        ({"messages": [ASKED, REPLY]}, {}, [ASKED], "4", "is not in the prompt, and is the answer"),
        ({"chat": [ASKED, REPLY], "answer": 5}, {"prompt": "chat"}, [ASKED], 5, "is not in the prompt"),
        ({"messages": [ASKED]}, {}, [ASKED], None, None),
        ({"question": str([ASKED])}, {}, [ASKED], None, None),
        ({"text": "q"}, {}, "q", None, None),
        ({"question": 12.5}, {}, "12.5", None, None),
        ({"instruction": "Double", "input": 0}, {}, "Double\n0", None, "made of"),
        ({"question": "q", "context": 17}, {}, "q", None, "without 'context'"),
    ],
)
def test_the_prompt_and_answer_are_found_and_the_columns_stay(tmp_path, row, names, prompt, answer, note):
    rows = read(tmp_path, row, **names)
    assert (rows[0]["prompt"], rows[0].get("answer")) == (prompt, answer)
    assert {name: rows[0][name] for name in row} == row
    assert [note in said for said in rows.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    ("row", "names", "message"),
    [
        ({"task": "q"}, {}, "a.json has no column of prompts.*--prompt-column. Its columns are: 'task'"),
        ({"prompt": True}, {}, "a.json row 1: a prompt is text, or"),
        ({"prompt": float("nan")}, {}, "a.json row 1: the prompt is empty"),
        ({"question": "q", "problem": "p"}, {}, r"may be the prompt \('question', 'problem'\)"),
        ({"prompt": "p", "task": "q"}, {"prompt": "tsak"}, r"no column 'tsak' \(did you mean task"),
        ({"prompt": "p", "answer": 1}, {"answer": "gold"}, "--answer-column: .*a.json has no column 'gold'"),
        ({"prompt": " "}, {}, "a.json row 1: the prompt is empty"),
        ({"prompt": [{"speaker": "human", "says": "q"}]}, {}, "a.json row 1: a prompt is text, or"),
    ],
)
def test_a_missing_or_doubtful_column_is_refused(tmp_path, row, names, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, row, **names)


def test_rows_may_differ_in_what_they_call_the_prompt(tmp_path):
    rows = read(tmp_path, {"prompt": "a", "answer": 1}, {"Question": "b", "ANSWER": 2})
    assert [(row["prompt"], row["answer"]) for row in rows] == [("a", 1), ("b", 2)]


def test_a_column_that_is_replaced_is_kept(tmp_path):
    (row,) = read(tmp_path, {"prompt": "q", "answer": "worked", "short": 4}, answer="short")
    assert row == {"prompt": "q", "answer": 4, "short": 4, "original_answer": "worked"}


def test_verls_layout_gives_the_answer(tmp_path):
    row = {"data_source": "sums", "prompt": [ASKED], "reward_model": {"style": "rule", "ground_truth": "4"}}
    row["extra_info"] = {"index": 0, "answer": "worked"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert read_rows(str(tmp_path / "a.parquet"), Columns()) == [row | {"answer": "4"}]
