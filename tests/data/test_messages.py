"""Chats as people save them, and the rows and messages that must not be trained on."""

import dataclasses
import json

import pandas
import pytest

import rlx
from rlx import UserError
from rlx.data.answers import read_answers
from rlx.data.comparisons import read_comparisons
from rlx.data.examples import tool_names
from rlx.data.messages import normalized
from rlx.data.prompts import PromptFormat
from rlx.data.rows import Columns, read_rows
from rlx.models.tokenizer import byte_tokenizer
from rlx.tasks.load import checked_task
from tests.chats import CALL, TOOLS, assistant, split, system, tool, user

NAN, PAIR = float("nan"), {"prompt": "Q", "chosen": "y", "rejected": "n"}


@pytest.fixture
def saved(tmp_path):
    def save(*rows, ending="jsonl"):
        path, table = tmp_path / f"data.{ending}", pandas.DataFrame(rows)
        if ending == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            getattr(table, f"to_{ending}")(path, index=False)
        return str(path)

    return save


def answers(source):
    return [(x.row["prompt"], *x.answers) for x in read_answers(source, Columns(), False)[0]]


def as_read(example):
    return [split(byte_tokenizer(), example.row, answer, PromptFormat(False)) for answer in example.answers]


def shared(*turns):
    return [{"from": name, "value": value} for name, value in turns]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"conversations": shared(("system", "S"), ("human", "Q"), ("gpt", "A"))},
        {"conversations": shared(("human", "Q"), ("gpt", "A")), "system": "S"},
        {"conversations": json.dumps(shared(("human", "Q"), ("gpt", "A"))), "system": "S"},
        {"conversation": [system(), user(), assistant()], "system": "unused"},
        {"messages": [system(parts("S")), user(parts("", "Q")), assistant(parts("A"))]},
        {"messages": [{"role": r, "content": x} for r, x in (("System", "S"), ("USER", "Q"), ("Assistant", "A"))]},
        {"messages": [system(), user(), {"role": "model", "content": "A"}]},
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}],
        },
        {"instruction": "Q", "input": "", "output": "A", "system": "S", "history": []},
    ],
)
def test_each_layout_is_the_same_chat_and_its_answer_is_in_no_prompt(saved, row, ending):
    source = saved(row, ending=ending)
    assert answers(source) == [([system(), user()], "A")]
    assert [(x["prompt"], x["answer"]) for x in read_rows(source, Columns())] == [([system(), user()], "A")]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_alpacas_history_comes_before_the_question(saved, ending):
    rows = [{"instruction": "R", "output": "B", "history": history} for history in ([["Q", "A"]], [])]
    assert answers(saved(*rows, ending=ending)) == [([user(), assistant(), user("R")], "B"), ([user("R")], "B")]


def test_a_history_that_is_no_chat_is_left_out_with_a_note(saved):
    rows = read_rows(saved({"prompt": "Q", "history": "long"}), Columns())
    assert rows[0]["prompt"] == "Q" and "without 'history'" in rows.notes[0]


OPENAI_CALL = {"id": "1", "type": "function", "function": {"name": "count", "arguments": '{"shelf":"top"}'}}


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "chat",
    [
        [user(), assistant(None, tool_calls=[CALL]), tool(), assistant()],
        [user(), {"role": "assistant", "tool_calls": [OPENAI_CALL]}, tool() | {"tool_call_id": "1"}, assistant()],
        [user(), assistant(None, function_call=CALL["function"]), {"role": "function", "content": "7"}, assistant()],
        shared(("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "7"), ("gpt", "A")),
    ],
)
def test_a_call_is_trained_on_and_its_result_is_context(saved, chat, ending):
    examples, _ = read_answers(saved({"messages": chat, "tools": json.dumps(TOOLS)}, ending=ending), Columns(), False)
    asked = "tool: count() Counts jars\nuser: Q\nassistant:"
    call = '<tool_call>{"name": "count", "arguments": {"shelf": "top"}}</tool_call><|end|>'
    assert list(map(as_read, examples)) == [[(asked, call)], [(f"{asked}{call}\ntool: 7\nassistant:", "A<|end|>")]]
    assert tool_names(examples) == ["count"]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize("more", [{"tool_calls": [CALL]}, {"reasoning_content": "Hm"}])
def test_answers_that_differ_only_in_calls_or_reasoning_are_a_pair(saved, more, ending):
    row = {"prompt": [user()], "chosen": [user(), assistant(**more)], "rejected": [user(), assistant()]}
    (pair,), _ = read_comparisons(saved(row, ending=ending), None, False)
    chosen, rejected = as_read(pair)
    assert chosen[0] == "user: Q\nassistant:" and chosen[1] != rejected[1] == "A<|end|>"
    assert pair.share_won_by_longer() == 1


def test_sharegpts_pairs_have_a_lone_message_for_an_answer(saved):
    asked, chosen, rejected = shared(("human", "Q"), ("gpt", "y"), ("gpt", "n"))
    (pair,), _ = read_comparisons(
        saved({"conversations": [asked], "chosen": chosen, "rejected": rejected}), None, False
    )
    assert (pair.row["prompt"], pair.answers) == ([user()], ("y", "n"))


def test_a_prefill_is_continued_only_where_it_ends_the_column_prompt(saved):
    prompt, open_turn = [user(), assistant("It is")], [("user: Q\nassistant:It is", " 4<|end|>")]
    for answer in ({"completion": " 4"}, {"completion": [assistant(" 4")]}, {"answer": " 4"}):
        assert as_read(read_answers(saved({"prompt": prompt} | answer), Columns(), False)[0][0]) == open_turn
    row = {"prompt": prompt, "chosen": [assistant(" 4")], "rejected": [assistant(" 5")]}
    assert as_read(read_comparisons(saved(row), None, False)[0][0])[:1] == open_turn
    source = saved({"messages": [*prompt, assistant("4")]})
    assert as_read(read_answers(source, Columns(), False)[0][1])[0][0] == "user: Q\nassistant: It is\nassistant:"
    assert read_rows(source, Columns())[0]["prompt"] == [user()]


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (user([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "not text .'image_url'"),
        ({"role": "user", "parts": [{"text": None, "inlineData": {"data": "AA"}}]}, "not text .'inlineData'"),
        (assistant(tool_calls=["count"]), "a tool call without"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(saved, message, fault):
    with pytest.raises(UserError, match=f"line 1 has .*{fault}"):
        answers(saved({"messages": [message, assistant()]}))


def test_a_reply_of_weight_0_is_context_and_no_answer(saved):
    rude = [user(), assistant("No", weight=0)]
    source = saved({"messages": [*rude, user(), assistant(weight=1)]}, {"messages": rude})
    assert answers(source) == [([*rude, user()], "A")]
    assert [row["answer"] for row in read_rows(source, Columns())] == ["A", None]
    with pytest.raises(UserError, match="no reply to imitate"):
        answers(saved({"messages": rude}))


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("labels", [(False, True), (0, 1)])
def test_an_answer_that_is_labelled_bad_is_not_imitated(saved, labels, ending):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in zip("ny", labels, strict=True)]
    (example,), notes = read_answers(saved(*rows, ending=ending), Columns(), False)
    assert example.answers == ("y",) and "left out 1 of 2 rows, whose 'label' is false" in notes


def test_a_label_that_is_a_class_or_the_answer_drops_nothing(saved):
    assert answers(saved({"text": "dull", "label": False})) == [("", "dull")]
    assert answers(saved({"prompt": "Q", "label": 0})) == [("Q", "0")]
    assert answers(saved({"prompt": "Q", "response": "sad", "label": 0})) == [("Q", "sad")]


def test_nan_is_missing(saved):
    with pytest.raises(UserError, match="'completion' is missing"):
        answers(saved({"prompt": "Q", "completion": NAN}))
    with pytest.raises(UserError, match="'chosen' is missing"):
        read_comparisons(saved(PAIR | {"chosen": NAN}), None, False)
    with pytest.raises(UserError, match="answer 2 of 'ranking' is missing"):
        read_comparisons(saved({"prompt": "Q", "ranking": ["y", NAN]}), None, False)


@pytest.mark.parametrize(
    ("empty", "ending"), [(None, "csv"), (None, "parquet"), *((x, "jsonl") for x in (None, NAN, ""))]
)
def test_an_empty_preference_is_no_label(saved, empty, ending):
    source = saved(PAIR | {"preference": 0.7}, *[PAIR | {"preference": empty}] * 10, ending=ending)
    examples, (note,) = read_comparisons(source, None, skip_bad_rows=True)
    assert [x.preference for x in examples] == [0.7] and "'preference' is missing" in note


def test_messages_from_python_are_read_as_those_of_a_file():
    rows = [{"prompt": shared(("human", "Q"))}, {"prompt": [{"role": "User", "content": parts("Q")}]}]
    assert [row["prompt"] for row in checked_task(rlx.Task(rows, rows)).train] == [[user()]] * 2
    assert {PromptFormat(False).render(row, byte_tokenizer()) for row in rows} == {"user: Q\nassistant:"}


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"role": "tool_response", "content": ["a", "b"]}, tool('["a", "b"]')),
        ({"role": "tool", "content": {"a": None}}, tool('{"a": null}')),
        ({"from": "function-response", "value": "<tool_response>\n7\n</tool_response>"}, tool("7")),
        ({"from": "prompter", "value": "Q"}, user("Q")),
        (
            {"role": "assistant", "content": [{"type": "reasoning", "text": "Hm"}, {"type": "text", "text": "A"}]},
            assistant("A") | {"reasoning_content": "Hm"},
        ),
    ],
)
def test_results_and_reasoning_keep_what_they_hold(given, read):
    assert normalized([given], "a row") == [read]


def test_a_role_that_the_template_would_leave_out_is_refused():
    template = "{% for m in messages if m.role in ('user', 'assistant', 'ipython2') %}{{ m.content }}{% endfor %}"
    tokenizer = dataclasses.replace(byte_tokenizer(), chat_template=template)
    assert tokenizer.render_chat([user("Q"), {"role": "ipython2", "content": "7"}]) == "Q7"
    with pytest.raises(UserError, match="leaves out the role 'critic'"):
        tokenizer.render_chat([user("Q"), {"role": "critic", "content": "No."}])
