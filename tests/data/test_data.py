import hashlib
import json

import numpy as np
import pytest

from rlx import UserError
from rlx.data.held_out import hold_out
from rlx.data.messages import tool_schemas
from rlx.data.prompts import PromptFormat, PromptSet
from rlx.data.rows import Columns, read_rows
from rlx.models.tokenizer import Tokenizer, byte_tokenizer
from rlx.rewards.built_in import numeric_match

CLEAN = '{"prompt": "caf\u00e9\u2028 1+1", "answer": "2"}\n{"prompt": "2+2", "answer": "4"}\n'


def rows_of(tmp_path, content):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(str(path), Columns())


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n  \n"),
        CLEAN.rstrip("\n"),
        CLEAN.replace("prompt", "question"),
        CLEAN.replace("prompt", "Question").replace("answer", "ANSWER "),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, saved):
    rows = rows_of(tmp_path, saved)
    assert [(row["prompt"], row["answer"]) for row in rows] == [("caf\u00e9\u2028 1+1", "2"), ("2+2", "4")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '{"prompt": "3+', "line 3 is not valid JSON"),
        (CLEAN + '{"text": "3+3"}', "line 3: the prompt is empty. It has no text under 'prompt'"),
        (CLEAN + "[1]", "line 3 is not a JSON object"),
        (CLEAN + '{"prompt": "\\ud83d"}', "line 3"),
        ("\n\n", "has no rows"),
        (CLEAN.encode("utf-16"), "line 1 is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path, content)


def test_an_answer_written_as_a_json_number_is_not_rounded(tmp_path):
    (row,) = rows_of(tmp_path, '{"prompt": "p", "answer": 0.12345678901234567890123}')
    completions = ["0.12345678901234567890123", "0.12345678901234568"]
    assert numeric_match(completions, [row["answer"]] * 2) == [1, 0]


def test_a_column_that_some_rows_lack_is_none_in_those(tmp_path):
    rows = rows_of(tmp_path, '{"prompt": "a", "hint": 1}\n{"prompt": "b"}')
    assert [row["hint"] for row in rows] == [1, None]


def test_rows_are_held_out_by_prompt_whatever_their_order():
    rows = [{"prompt": f"p{n % 50}", "answer": n} for n in range(200)]
    train, held_out = hold_out(rows)
    prompts = {row["prompt"] for row in held_out}
    assert (len(train), len(held_out), len(prompts)) == (180, 20, 5)
    assert not prompts & {row["prompt"] for row in train}
    assert prompts == {row["prompt"] for row in hold_out(rows[::-1])[1]}


def prompt_set(texts, limit=100):
    return PromptSet([{"prompt": text} for text in texts], PromptFormat(chat=False), byte_tokenizer(), limit)


def test_each_epoch_visits_every_prompt_once_wherever_it_is_cut():
    prompts = prompt_set("abcdefg")
    stream = prompts.draw(seed=3, position=0, count=21)
    epochs = stream.reshape(3, 7)
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert np.concatenate([prompts.draw(3, at, 3) for at in range(0, 21, 3)]).tolist() == stream.tolist()


def test_overlong_prompts_are_counted():
    prompts = prompt_set(["12345678", "1234567890", "1"], limit=8)
    assert (len(prompts), prompts.skipped) == (2, 1)


def test_an_empty_prompt_is_refused():
    with pytest.raises(UserError, match="is empty"):
        prompt_set(["a", ""])


def test_a_prompt_that_a_template_leaves_empty_is_named(tmp_path):
    rows = rows_of(tmp_path, '{"prompt": "a", "my hint": "b"}\n{"prompt": "c"}')
    with pytest.raises(UserError, match=r"data\.jsonl line 2 is empty"):
        PromptSet(rows, PromptFormat(chat=False, template="{my hint}"), byte_tokenizer(), 10)


@pytest.mark.parametrize("text", ["\u00e9\U0001f600\x00\r\n", "a<|end|>b"])
def test_a_built_in_model_takes_any_text_and_knows_its_length(text):
    assert prompt_set([text]).longest == len(byte_tokenizer().encode([text])[0])


def test_messages_are_written_out_for_a_model_with_no_chat_template():
    chat = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b"), ("user", "c")]]
    text = PromptFormat(chat=False, system_prompt="S").render({"prompt": chat}, byte_tokenizer())
    assert text == "system: S\nuser: a\nassistant: b\nuser: c\nassistant:"


def test_the_held_out_prompts_are_those_with_the_lowest_hashes():
    prompts = [f"\u00e9{n}" for n in range(30)]
    lowest = sorted(prompts, key=lambda prompt: hashlib.sha256(json.dumps(prompt).encode()).digest())[:3]
    assert {row["prompt"] for row in hold_out([{"prompt": prompt} for prompt in prompts])[1]} == set(lowest)


def test_a_template_fills_columns_and_leaves_other_braces():
    form = PromptFormat(chat=False, system_prompt="Be brief.", template=r"{prompt} in {unit}, as \boxed{} or {x}")
    text = form.render({"prompt": "{unit}?", "unit": "cm"}, byte_tokenizer())
    assert text == "Be brief.\n\n" + r"{unit}? in cm, as \boxed{} or {x}"


@pytest.mark.parametrize("box", [r"\boxed{answer}", r"\boxed{{answer}}", r"\boxed{\text{answer}}"])
def test_a_box_in_a_template_does_not_give_the_answer_away(box):
    form = PromptFormat(chat=False, template="{prompt} Reply as " + box)
    assert form.render({"prompt": "6*7?", "answer": "42"}, byte_tokenizer()) == "6*7? Reply as " + box


@pytest.mark.parametrize("key", ["functionDeclarations", "function_declarations"])
def test_geminis_tools_are_read_in_both_spellings(key):
    schema = {"name": "add", "description": "Add."}
    assert tool_schemas(json.dumps([{key: [schema]}, {key: None, "googleSearch": {}}])) == [schema]


def test_a_template_with_no_column_is_refused():
    with pytest.raises(UserError, match="--prompt-template"):
        PromptFormat(chat=False, template="{promt}").render({"prompt": "a"}, byte_tokenizer())


def test_chat_puts_the_system_prompt_before_text_or_messages():
    tokenizer = Tokenizer(byte_tokenizer().definition, [256], chat_template="{{ messages | tojson }}")
    form, asked = PromptFormat(chat=True, system_prompt="S"), {"role": "user", "content": "hi"}
    for prompt in ("hi", [asked]):
        assert json.loads(form.render({"prompt": prompt}, tokenizer)) == [{"role": "system", "content": "S"}, asked]
