import json

import pytest

from rlx import UserError
from rlx.data.answers import read_answers
from rlx.data.comparisons import read_comparisons
from rlx.data.rows import Columns

ASKED, YES, NO = ({"role": role, "content": x} for role, x in (("user", "Q"), ("assistant", "y"), ("assistant", "n")))
PAIR = {"prompt": "Q", "chosen": "y", "rejected": "n"}


@pytest.fixture
def saved(tmp_path):
    def save(*rows):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "data.jsonl")

    return save


def comparisons(source, skip=False):
    return read_comparisons(source, None, skip)[0]


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        (PAIR, "Q", ("y", "n")),
        ({"Question": "Q", "Chosen": 5, "Rejected": 5.50}, "Q", ("5", "5.5")),
        ({"prompt": [ASKED], "chosen": [YES], "rejected": [NO]}, [ASKED], ("y", "n")),
        ({"chosen": [ASKED, YES], "rejected": [ASKED, NO]}, [ASKED], ("y", "n")),
        (
            {"prompt": "Q", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES]},
            [ASKED],
            ("y", "n"),
        ),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, "The sky is", (" blue", " black")),
        ({"chosen": "It is so", "rejected": "It is so odd"}, "It is", (" so", " so odd")),
        (
            {"chosen": "Hi\n\nAssistant: I do", "rejected": "Hi\n\nAssistant: I go"},
            "Hi\n\nAssistant:",
            (" I do", " I go"),
        ),
        ({"chosen": "good", "rejected": "grim"}, "", ("good", "grim")),
        ({"prompt": "", "chosen": "so good", "rejected": "so grim"}, "", ("so good", "so grim")),
        (PAIR | {"preference": 0.2}, "Q", ("n", "y")),
        ({"prompt": "Q", "ranking": ["b", "a", "c"], "ranks": [2, 1, 2]}, "Q", ("a", "b", "c")),
    ],
)
def test_forms_of_comparison(saved, row, prompt, answers):
    (example,) = comparisons(saved(row))
    assert (example.row["prompt"], example.answers) == (prompt, answers)


def test_soft_labels_and_tied_ranks(saved):
    soft, ranked = comparisons(
        saved(PAIR | {"preference": 0.2}, {"prompt": "Q", "ranking": [*"abc"], "ranks": [1, 2, 2]})
    )
    assert soft.wins[0, 1] == pytest.approx(0.8)
    assert ranked.wins.tolist() == [[0.5, 1, 1], [0, 0.5, 0.5], [0, 0.5, 0.5]]


def test_an_implied_prompt_is_one_group_however_much_its_answers_share(saved):
    rows = [("Why? It is", "Why? No"), ("Why? It is", "Why? It was"), ("How? So", "How? Thus")]
    first, second, other = comparisons(saved(*({"chosen": a, "rejected": b} for a, b in rows)))
    assert first.row["prompt"] != second.row["prompt"]
    assert first.group == second.group != other.group


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"prompt": "Q", "chosen": "y"}, "'rejected' is missing"),
        (PAIR | {"chosen": " "}, "'chosen' is empty"),
        (PAIR | {"chosen": [YES], "rejected": []}, "'rejected' is empty"),
        (PAIR | {"chosen": [YES], "rejected": None}, "'rejected' is missing"),
        (PAIR | {"chosen": "n"}, "'chosen' and 'rejected' are identical"),
        (PAIR | {"chosen": [ASKED, NO], "rejected": [ASKED, NO]}, "'chosen' and 'rejected' are identical"),
        (PAIR | {"chosen": [ASKED, YES], "rejected": [NO]}, "the answers must differ only in their last"),
        (PAIR | {"preference": "70%"}, "'preference' is the probability"),
        ({"prompt": "Q", "ranking": ["a"]}, "'ranking' must be a list of two or more"),
        ({"prompt": "Q", "ranking": ["a", "b"], "ranks": [1]}, "'ranks' must be a list of 2"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(saved, row, fault):
    source = saved(PAIR, row)
    with pytest.raises(UserError, match=f"line 2: {fault}.*--skip-bad-rows"):
        comparisons(source)
    examples, (note,) = read_comparisons(source, None, skip_bad_rows=True)
    assert len(examples) == 1
    assert f"line 2: {fault}" in note


def test_pairs_from_a_spreadsheet(tmp_path):
    (tmp_path / "pairs.csv").write_bytes(b"\xef\xbb\xbfPrompt;Chosen;Rejected;Preference\r\nQ;y;n;0.5\r\nR;007;n;1\r\n")
    assert [(x.answers, x.preference) for x in comparisons(str(tmp_path / "pairs.csv"))] == [
        (("y", "n"), 0.5),
        (("007", "n"), 1),
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "A line"}, [("", "A line")]),
        ({"prompt": "Q", "completion": "y"}, [("Q", "y")]),
        ({"question": "Q", "answer": 12}, [("Q", "12")]),
        ({"prompt": [ASKED], "completion": [YES]}, [([ASKED], "y")]),
        ({"prompt": [ASKED, NO, ASKED], "completion": [YES]}, [([ASKED, NO, ASKED], "y")]),
        ({"messages": [ASKED, NO, ASKED, YES]}, [([ASKED], "n"), ([ASKED, NO, ASKED], "y")]),
        ({"prompt": "Q", "messages": [ASKED, NO, ASKED, YES]}, [([ASKED], "n"), ([ASKED, NO, ASKED], "y")]),
    ],
)
def test_forms_of_answer(saved, row, expected):
    examples, _ = read_answers(saved(row), Columns(), False)
    assert [(x.row["prompt"], *x.answers) for x in examples] == expected
    assert len({x.group for x in examples}) == 1


def test_a_text_file_has_an_example_a_line(tmp_path):
    (tmp_path / "lines.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo")
    assert [x.answers for x in read_answers(str(tmp_path / "lines.txt"), Columns(), False)[0]] == [("one",), ("two",)]


def test_a_chat_with_no_reply_is_reported(saved):
    with pytest.raises(UserError, match="line 2: no assistant message"):
        read_answers(saved({"messages": [ASKED, YES]}, {"messages": [ASKED]}), Columns(), False)


SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("prompt", "history"), [([ASKED], [SYSTEM, ASKED]), ([SYSTEM, ASKED], [ASKED]), ("Q", [SYSTEM])]
)
def test_a_system_message_may_be_on_either_side(saved, prompt, history):
    (pair,) = comparisons(saved({"prompt": prompt, "chosen": [*history, YES], "rejected": [*history, NO]}))
    (answer,), _ = read_answers(saved({"prompt": prompt, "completion": [*history, YES]}), Columns(), False)
    assert pair.row["prompt"] == answer.row["prompt"] == [SYSTEM, ASKED]


def test_sft_imitates_the_preferred_answer_of_a_pair(saved):
    (example,), _ = read_answers(saved({**PAIR, "completion": "old", "preference": "0,2"}), Columns(), False)
    assert example.answers == ("n",)


def test_no_prompt_is_dropped_or_invented_unseen(saved):
    assert comparisons(saved({"messages": [ASKED], "chosen": "y", "rejected": "n"}))[0].row["prompt"] == [ASKED]
    assert comparisons(saved(PAIR, {"chosen": "It is", "rejected": "It was"}))[1].answers == ("It is", "It was")
    _, notes = read_comparisons(saved({"Frage": "Q", "chosen": "y", "rejected": "n"}), None, False)
    assert "'Frage'" in notes[0]


def test_structure_is_not_taken_for_text(saved):
    with pytest.raises(UserError, match="not their places"):
        comparisons(saved({"prompt": "Q", "responses": ["a", "b", "c"], "ranking": [2, 0, 1]}))


def test_one_chat_without_a_reply_does_not_turn_labels_into_answers(saved):
    rows = [{"messages": messages, "label": "good"} for messages in ([ASKED], [ASKED, YES], [ASKED, NO])]
    with pytest.raises(UserError, match="no assistant message"):
        read_answers(saved(*rows), Columns(), False)
