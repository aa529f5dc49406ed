import concurrent.futures
import json
import os
from pathlib import Path

import numpy as np
import pytest

import rlx
from rlx.api.rewards import build_rewards
from rlx.data.held_out import Past
from rlx.io.console import Display
from rlx.rewards import time_limit
from rlx.rewards.built_in import answer_match, exact_match, math_verify, numeric_match
from rlx.rewards.options import RewardOptions
from rlx.tasks.load import data_task
from rlx.tasks.options import TaskOptions
from rlx.tasks.task import Task

GRADERS = [answer_match, numeric_match, math_verify, exact_match]

# A gold answer, then final answers that are right, then some that are wrong.
NUMBERS = [
    (
        "53",
        ["53", "53.0", r"\$53", r"53\text{ cm}^2", "x = 53", "50 + 3 = 53"],
        ["53, 54", "54, 53", "53 or 54", "530"],
    ),
    ("2", [r"\frac{4}{2}", r"2^\circ", "2 m"], [r"2\sqrt{3}", r"\sqrt{2}", "2+3", "3+2", "2x", r"2\pi", "2i", "CO2"]),
    ("2", [], [r"\frac{\pi}{2}", "(1, 2)", "(2, 1)", "2:30", "x + 2", "x > 2", "2^3", r"\pm 2", "2 sqrt(3)", "x_2"]),
    ("5", [], ["2+3", r"\sqrt{25}"]),  # Or a model would be paid for copying the question.
    (r"\dfrac{7}{2}", ["3.5", "7/2", r"3\frac12"], ["7", "2", "7:2"]),
    (r"10,\!080 \text{ ways}", ["10080", r"1.008 \times 10^{4}"], ["10", "80"]),
    ("1.5e-9", [r"1.5 \times 10^{-9}"], ["0", r"2.5 \times 10^{-9}"]),
]
EXPRESSIONS = [
    (r"5\sqrt{2}", [r"5\sqrt2", r"\sqrt{50}", "5√2", r"5\sqrt{2}\text{ cm}"], ["2", "5", r"5\sqrt{2} + 1", r"\sqrt2"]),
    ("(3, 4)", [r"\left(3,4\right)", r"(3, \frac{8}{2})"], ["(9, 4)", "(4, 3)", "4", "[3, 4]"]),
    ("2 + 5i", ["5i + 2"], ["5", "2", "2 - 5i"]),
    ("x^2+2x+1", ["(x+1)^2"], ["x^2", "1"]),
    ("x + yz", ["yz + x"], ["x", "yz", "x + yw"]),
    (r"164 \pi \mbox{ square feet}", [r"164\pi"], ["164"]),
    ("2t", ["t + t"], ["2", "2h"]),
    ("1, -2", ["-2, 1", "1 and -2"], ["1", "-2", "1, -2, 3"]),
    (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{98}}", "0"]),
    (r"\frac{\pi}{2}", ["pi/2", r"0.5\pi"], ["2", r"\pi"]),
]
TEXTS = [
    ("3:45", ["3:45"], ["9:45", "1:15", "45", "1/15"]),
    ("3:45 p.m.", ["3:45 PM", "3:45pm"], ["3:45 am", "3:45"]),
    ("5 pm", ["5 PM"], ["5 am", "5"]),
    ("2024-01-05", ["2024-01-05"], ["2024-05-01", "2023-01-04", "2018", "5"]),
    ("3/4/2020", ["3/4/2020"], ["6/8/2020", "2020"]),
    ("4 July", ["4 july"], ["4 June", "4"]),
    ("July 4, 1776", ["July 4 1776"], ["May 4, 1776", "1776"]),
    ("H2O", ["H_2O", r"\mathrm{H_{2}O}", "H₂O"], ["CO2", "O2H", "2HO", "2", "H2O2"]),
    ("H_2O", ["H2O"], ["OH_2"]),
    ("CO", ["CO"], ["Co", "OC"]),
    (r"\text{(B)}", ["B", "(B)", "b", "B) Paris"], ["A", "A or B", "B) or C)", "AB"]),
    ("listen", ["Listen", r"\text{listen}"], ["silent", "not listen"]),
    ("Apollo 11", ["apollo 11"], ["Gemini 11", "11", "Apollo"]),
    ("the Eiffel Tower", ["Eiffel Tower"], ["Tower", "Eiffel Tower or Louvre"]),
    ("no", ["No", "NO", "No, it cannot"], ["yes", "on", "No, well, yes", "not"]),
    ("3 1 2", ["3 1 2"], ["1 2 3", "312", "6"]),
    ("2 million", ["2 Million"], ["2", "2 billion"]),
    ("12_5", ["12_{5}"], ["125", "12_6"]),
    ("AC/DC", ["ac/dc"], ["A/D"]),
]
FRAMES = [r"From 7 we get $\boxed{%s}$.", "7 it is not.\n#### %s", "<answer>%s</answer>", "The answer is %s.", "%s"]


def scores(texts, gold, grader=answer_match):
    return dict(zip(texts, grader(texts, [gold] * len(texts)), strict=True))


def data_file(*parts):
    path = Path(os.environ.get("RLX_DATA", ""), *parts)
    if not (os.environ.get("RLX_DATA") and path.exists()):
        pytest.skip(f"set RLX_DATA to a folder that holds {'/'.join(parts)}")
    return path.read_text("utf-8")


@pytest.fixture
def no_math_verify(monkeypatch):
    monkeypatch.setattr(time_limit, "_ask", lambda *_: pytest.fail("Math-Verify was asked"))


def assert_grades(gold, right, wrong):
    expected = {frame % text: float(text in right) for frame in FRAMES for text in [*right, *wrong]}
    assert {text: score for text, score in scores(list(expected), gold).items() if score != expected[text]} == {}


@pytest.mark.parametrize(("gold", "right", "wrong"), NUMBERS + TEXTS)
def test_numbers_and_texts_are_graded_whole_and_without_math_verify(gold, right, wrong, no_math_verify):
    assert_grades(gold, right, wrong)


@pytest.mark.parametrize(("gold", "right", "wrong"), EXPRESSIONS)
def test_expressions_are_graded_whole_and_by_value(gold, right, wrong):
    assert_grades(gold, right, wrong)


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ("54", {"Of the 60, 54 are left.": 1, "#### 54 (6 x 9)": 1, "#### 54 hours 20 minutes": 0}),
        ("54", {r"\boxed{53} or \boxed{54}": 0, r"\boxed{53}. No: \boxed{54}": 1, r"\boxed{54": 0, r"\boxed{54!}": 0}),
        ("54", {r"\boxed{2x + y = 54}": 0, r"\boxed{x = 3, y = 54}": 0, r"$\boxed 54$ in 2 steps": 1}),
        ("1, 2", {r"$\boxed{2}$ and $\boxed{1}$": 1, "The roots are $2$ and $1$.": 1}),
        (r"5\sqrt{2}", {r"With $x = 1$, the side is \(\sqrt{50}\) cm.": 1, r"It is $5\sqrt{2}$. No, it is 7.": 0}),
        ("Paris", {"The capital is Paris.": 1, "It is not Paris.": 0, "**Answer:** Paris\nThat is all.": 1}),
        ("Paris", {"Paris\nRome": 0, "The answer is Paris. It lies on the Seine.": 1, "": 0}),
        ("3:45", {"They meet at 3:45.": 1, "They do not meet at 3:45.": 0, "They meet at 9:45 or at 3:45.": 0}),
        ("Wonderland", {"Alice in Wonderland": 0, "She is in Wonderland.": 1}),
        ("She has 9 * 2 = 18 eggs left.", {"#### 18": 1, "#### 9": 0}),
        (r"Twice 5 is 10, so $\boxed{\sqrt{10}}$ by 2 steps.", {r"\boxed{10^{1/2}}": 1, r"\boxed{10}": 0}),
        (r"\frac{1}{", {r"\frac{1}{": 1, "1": 0}),
    ],
)
def test_answers_among_words(gold, expected):
    assert scores(list(expected), gold) == expected


@pytest.mark.parametrize("grader", GRADERS)
@pytest.mark.parametrize(
    "text",
    [
        r"<think>It is \boxed{2}. No, wait.</think><answer>54</answer>",
        "It is\n#### 2\nNo, wait.</think>\n\n54",
        r"\boxed{2} is wrong. <answer>54",
        "#### Step 1\n\\boxed{54}\n\n#### Step 2: a check\nIt holds.",
        "\\boxed{54}\n#### Step 2",
        "#### 2. Multiply\n6 x 9\n#### 54",
        "#### Final answer\n\\boxed{54}",
        "#### 54\n\nQuestion: what is 1 + 1? The answer is 2",
    ],
)
def test_every_grader_finds_the_same_final_answer(grader, text):
    assert grader([text, text], ["54", "2"]) == [1, 0]


@pytest.mark.parametrize("grader", GRADERS[:3])
@pytest.mark.parametrize("heading", ["#### Step 2: a check", "#### 2. Check", "#### **2 Checks**", "### Check 2"])
def test_a_heading_is_no_answer(grader, heading):
    texts = [f"{heading}\nIt holds.\n\nThe answer is 54.", f"The answer is 54.\n\n{heading}\nIt holds."]
    assert grader(texts * 2, ["54", "54", "2", "2"]) == [1, 1, 0, 0]


@pytest.mark.parametrize("grader", GRADERS)
@pytest.mark.parametrize(
    "gold",
    [
        ["4", "9"],
        np.array([4, 9]),
        {"text": ["4", "9"], "answer_start": [17, 30]},
        [{"text": "4", "answer_start": 17}, {"text": "9", "answer_start": 30}],
        {"value": "4", "aliases": ["9"]},
    ],
)
def test_several_gold_answers_mean_any_of_them(grader, gold):
    assert grader(["4", "9", "30", "4, 9"], [gold] * 4) == [1, 1, 0, 0]


@pytest.mark.parametrize("grader", GRADERS)
def test_a_missing_gold_answer_is_unscored(grader):
    golds = [None, float("nan"), " ", [], {"text": [], "answer_start": []}]
    assert grader(["nan"] * len(golds), golds) == [None] * len(golds)


def test_the_warm_start_teaches_the_first_gold_answer(tmp_path):
    rows = [{"prompt": prompt, "answer": {"text": ["Paris", "in Paris"], "answer_start": [3, 0]}} for prompt in "ab"]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = data_task(TaskOptions(data=tmp_path / "data.jsonl"), Past(), Display(quiet=True))
    assert task.demonstrate(task.train[0], None) == "Paris"


@pytest.mark.parametrize("gold", ["Paris", r"5\sqrt{2}", "(3, 4)", "3:45", "H2O", "2024-01-05", "Apollo 11"])
def test_numeric_match_is_refused_on_a_gold_answer_that_is_no_number(tmp_path, gold):
    golds = ["#### 4", None, "She has 4 left.", gold]
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": "p", "answer": each, "completion": "4"}) for each in golds))
    assert numeric_match(["4"] * 4, golds) == [1, None, 1, None]
    with pytest.raises(rlx.UserError, match=r"line 4.* is not a number.*answer_match"):
        rlx.score(path, reward="numeric_match")


@pytest.mark.parametrize("name", ["answer_match", "numeric_match"])
def test_the_grader_of_answers_defines_correct_wherever_it_is_listed(name):
    options = RewardOptions(reward=["answer_format", name])
    assert build_rewards(options, Task([], [], [answer_match])).correct_name == name


def test_a_batch_of_towers_is_wrong_with_no_time_out_and_in_a_thread(capsys):
    texts = [rf"\boxed{{{n}^{{9^{{9^9}}}}}}" for n in range(2, 42)] + [r"\boxed{\sqrt{50}}"]
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert list(thread.submit(scores, texts, r"5\sqrt{2}").result().values()) == [0] * 40 + [1]
    assert capsys.readouterr().err == ""


def test_slow_comparisons_are_wrong_and_too_many_leave_the_rest_unscored(monkeypatch, capsys):
    monkeypatch.setattr(time_limit, "_CPU_SECONDS", 0.5)
    monkeypatch.setattr(time_limit, "_MAX_TIMEOUTS", 2)
    texts = [r"\boxed{99999999!}", r"\boxed{\sqrt{8}}", r"\boxed{88888888!}", r"\boxed{77777777!}", r"2\sqrt{2}"]
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert list(thread.submit(scores, texts, r"2\sqrt{2}").result().values()) == [0, 1, 0, None, 1]
    assert "ran out of time on 2 of 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    "piece", [r"\boxed{", r"\boxed{1}, ", "#### a\n", "answer is ", "$", r"\(", r"\text{", " ", "1 ", "1=", "A", "a "]
)
def test_a_degenerate_repetition_is_read_in_one_pass(piece, monkeypatch):
    # At this length, a pattern that rescanned the text from every position would not finish.
    monkeypatch.setattr(time_limit, "_ask", lambda *_: False)
    text = "7" + piece * (60_000 // len(piece)) + "?"
    assert answer_match([text] * 3, ["5", "x + 5", "Paris"]) == [0, 0, 0]


def test_gsm8k_and_svamp_are_graded_as_numbers(no_math_verify):
    golds = [json.loads(line)["answer"] for line in data_file("gsm8k", "test.jsonl").splitlines()]
    values = [int(gold.split("####")[-1].replace(",", "")) for gold in golds]
    assert answer_match(golds, values) == [1] * 1319
    svamp = [row["Answer"] for row in json.loads(data_file("svamp", "SVAMP.json"))]
    golds, values = golds + svamp, values + [int(value) for value in svamp]
    assert answer_match([f"That makes {value:,}." for value in values], golds) == [1] * 2319
    assert answer_match([f"That makes {value + 1}." for value in values], golds) == [0] * 2319


def test_math_500s_solutions_match_their_own_answers_and_not_the_next_rows():
    rows = list(map(json.loads, data_file("math500", "test.jsonl").splitlines()))
    solutions, golds = [row["solution"] for row in rows], [row["answer"] for row in rows]
    assert len(rows) == 500
    assert answer_match(solutions, golds).count(1) >= 495
    assert answer_match(solutions, golds[1:] + golds[:1]).count(0) >= 495


def test_rows_with_no_answer_are_counted_in_a_warning(tmp_path, capsys):
    rows = [{"prompt": "p", "answer": gold, "completion": "Paris"} for gold in ("Paris", None)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    np.testing.assert_array_equal(rlx.score(tmp_path / "data.jsonl")["rewards/answer_match"], [1, np.nan])
    assert "answer_match cannot grade 1 of 2 rows" in capsys.readouterr().err
