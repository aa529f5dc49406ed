"""From messages to a prompt and a reply, with small templates that have the habits of real ones."""

import dataclasses
import json

import pytest

from rlx import UserError
from rlx.data.examples import Example
from rlx.data.messages import Closed
from rlx.data.prompts import PromptFormat
from rlx.models.tokenizer import byte_tokenizer
from rlx.supervised.batches import Encoder
from rlx.supervised.scoring import group_by_prompt
from tests.chats import CALL, CHAT, TOOLS, assistant, make_tokenizer, split, system, tool, user

RAW = PromptFormat(chat=False)


def tokenizer_of(body="{{ m.content }}", asking=""):
    template = (
        "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<turn>{{ m.role }}:" + body + "<end>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:" + asking + "{% endif %}"
    )
    return make_tokenizer(template, "<eos>", ["<turn>", "<end>"], "<bos>")


PLAIN = tokenizer_of("{{ m.content | trim }}")
CALLS = tokenizer_of("{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}")
STRIPS = tokenizer_of("{{ m.content.split('</think>')[-1] }}")
OPENS = tokenizer_of("{{ m.content.split('</think>')[-1] }}", "{{ '<think>\\n' }}")
INSERTS = tokenizer_of(
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    "{% if thinks is false %}<think></think>{% endif %}",
)
ASKED = "<bos><turn>user:Q<end>\n<turn>assistant:"
WRITTEN_CALL = '{"name": "count", "arguments": {"shelf": "top"}}'


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS), [json.dumps(TOOLS[0])], [TOOLS[0] | {"strict": None}]])
@pytest.mark.parametrize("arguments", [{"shelf": "top"}, '{"shelf":"top"}', {"shelf": "top", "row": None}])
def test_tools_and_calls_reach_the_template_however_they_were_saved(tools, arguments):
    answer = assistant("", tool_calls=[{"function": {"name": "count", "arguments": arguments}}])
    prompt, reply = split(CALLS, {"prompt": [user() | {"tool_calls": None}], "tools": tools}, answer)
    assert (prompt, reply) == (ASKED.replace("<bos>", "<bos>" + json.dumps(TOOLS)), WRITTEN_CALL + "<end>")


def test_a_null_in_arguments_that_are_json_text_is_meant():
    answer = assistant("", tool_calls=[{"function": {"name": "count", "arguments": '{"row": null}'}}])
    assert '{"row": null}' in split(CALLS, {"prompt": "Q"}, answer)[1]


@pytest.mark.parametrize("tools", ["hammer", ["saw"], 3, float("nan"), "[]", [{"name": "saw", "price": 3}], "{"])
def test_a_tools_column_without_schemas_is_only_a_column(tools):
    assert CHAT.render({"prompt": "Q", "tools": tools}, CALLS) == ASKED


def test_a_template_without_tools_is_still_shown_calls_and_results():
    prompt, reply = split(PLAIN, {"prompt": [user(), assistant("", tool_calls=[CALL]), tool()]}, "A")
    assert prompt == f"{ASKED}<tool_call>{WRITTEN_CALL}</tool_call><end>\n" + ASKED[5:].replace(
        "Q", "<tool_response>7</tool_response>"
    )
    assert reply == "A<end>"


def test_a_template_that_refuses_a_system_message_shows_the_tools_in_the_question():
    strict = tokenizer_of("{{ raise_exception('no') if m.role == 'system' else m.content }}")
    strict = dataclasses.replace(strict, chat_template=strict.template.replace("if tools", "if false"))
    prompt = CHAT.render({"prompt": "Q", "tools": TOOLS}, strict)
    assert prompt.startswith("<bos><turn>user:Q\n") and "Counts jars" in prompt


@pytest.mark.parametrize(
    "answer",
    ["<think>\nHm\n</think>\n\nA", "Hm\n</think>\n\nA"]
    + [assistant(**{key: "Hm"}) for key in ("reasoning_content", "reasoning", "thinking")],
)
@pytest.mark.parametrize("tokenizer", [OPENS, STRIPS])
def test_reasoning_that_a_template_strips_is_trained_on_once(tokenizer, answer):
    assert "".join(split(tokenizer, {"prompt": "Q"}, answer)) == ASKED + "<think>\nHm\n</think>\n\nA<end>"


@pytest.mark.parametrize(
    ("tokenizer", "answer", "reply"),
    [
        (OPENS, "A", "\n</think>\n\nA"),
        (OPENS, "<think>\nHm", "Hm\n</think>"),
        (OPENS, assistant("", tool_calls=[CALL]), f"\n</think>\n\n<tool_call>{WRITTEN_CALL}</tool_call>"),
        (STRIPS, "A", "A"),
        (INSERTS, "A", "<think></think>A"),
        (INSERTS, assistant(reasoning="Hm"), "<think>Hm</think>A"),
        (INSERTS, "<think>Hm</think>A", "<think>Hm</think>A"),
        (PLAIN, assistant(reasoning="Hm"), "A"),
    ],
)
def test_think_is_opened_once_and_closed(tokenizer, answer, reply):
    assert split(tokenizer, {"prompt": "Q"}, answer)[1] == reply + "<end>"


@pytest.mark.parametrize("own", [{"thinks": False}, '{"thinks": false}', {"thinks": False, "other": None}])
def test_a_rows_variables_come_before_the_runs_and_a_closed_think_stays_closed(own):
    form, answer = PromptFormat(True, variables={"thinks": True}), assistant(reasoning="Hm")
    assert split(INSERTS, {"prompt": "Q", "chat_template_kwargs": own}, answer, form) == (
        ASKED + "<think></think>",
        "A<end>",
    )
    form = PromptFormat(True, variables={"thinks": False})
    assert form.render({"prompt": "Q", "chat_template_kwargs": {"thinks": None}}, INSERTS).endswith("</think>")


def test_variables_that_are_no_object_are_refused_with_their_row():
    with pytest.raises(UserError, match="the prompt 'Q': chat_template_kwargs must be a JSON object"):
        CHAT.render({"prompt": "Q", "chat_template_kwargs": "off"}, PLAIN)


@pytest.mark.parametrize("answer", ["A", "A<end>", "A<end>\n", "A<end>\n<eos>", assistant("A<eos>")])
@pytest.mark.parametrize("prompt", ["Q", ASKED])
def test_a_reply_ends_once_with_the_token_that_ends_a_turn(prompt, answer):
    assert split(PLAIN, {"prompt": prompt}, answer) == (ASKED, "A<end>")


@pytest.mark.parametrize(
    ("prompt", "answer", "reply"), [("Q", "A", "A<eos>"), ("Q", "A <eos>", "A <eos>"), (ASKED, "A", "A<end>")]
)
def test_without_chat_a_reply_is_its_text_and_one_end_token(prompt, answer, reply):
    assert split(PLAIN, {"prompt": prompt}, answer, RAW) == (prompt, reply)


def test_a_text_prompt_that_opens_think_is_not_followed_by_another():
    assert split(PLAIN, {"prompt": "Q <think>"}, "<think>Hm</think>A", RAW)[1] == "Hm</think>A<eos>"
    shots = "assistant: <think>Ah</think>B\nQ: "
    assert split(byte_tokenizer(), {"prompt": shots}, "<think>Hm</think>A", RAW)[1] == "<think>Hm</think>A<|end|>"


@pytest.mark.parametrize(
    ("tokenizer", "prefill", "answer", "expected"),
    [
        (PLAIN, "It is", " 4", ("It is", " 4")),
        (PLAIN, "It is ", "4", ("It is", " 4")),
        (OPENS, "<think>\nLet me", " add.</think>4", ("<think>\nLet me", " add.</think>4")),
        (OPENS, "<think>Hm</think>It is", " 4", ("<think>Hm</think>It is", " 4")),
        (INSERTS, "<think>Let me", " add.</think>4", ("<think>Let me", " add.</think>4")),
    ],
)
def test_a_prefill_is_continued(tokenizer, prefill, answer, expected):
    found = split(tokenizer, {"prompt": [user(), assistant(prefill)]}, answer)
    assert found == (ASKED + expected[0], expected[1] + "<end>")


def test_an_earlier_reply_of_a_whole_chat_is_no_prefill():
    assert CHAT.render({"prompt": Closed([user(), assistant()])}, PLAIN) == ASKED + "A<end>\n<turn>assistant:"


def test_a_prompt_template_goes_around_the_question_and_not_the_prefill():
    form = PromptFormat(True, template="{prompt}!{hint}")
    row = {"prompt": [user(), assistant("So")], "hint": float("nan")}
    assert form.render(row, PLAIN) == ASKED.replace("Q", "Q!") + "So"
    assert row["prompt"][0] == user()


def test_templated_text_gains_only_the_bos_and_the_system_prompt_that_it_lacks():
    with_system = CHAT.render({"prompt": [system(), user()]}, PLAIN)
    assert CHAT.render({"prompt": ASKED[5:] + "So"}, PLAIN) == ASKED + "So"
    assert PromptFormat(True, "S").render({"prompt": ASKED}, PLAIN) == with_system
    assert PromptFormat(True, "T").render({"prompt": with_system}, PLAIN) == with_system
    assert CHAT.render({"prompt": "Is <turn>user: a tag?"}, PLAIN).count("<turn>user:") == 2


def test_a_built_in_model_reads_plain_chats_and_calls():
    row = {"prompt": [system(), user(), assistant(), user("R")]}
    assert split(byte_tokenizer(), row, " B\n", RAW) == (
        "system: S\nuser: Q\nassistant: A\nuser: R\nassistant:",
        " B\n<|end|>",
    )
    reply = split(byte_tokenizer(), row, assistant("B", tool_calls=[CALL], reasoning="Hm"), RAW)[1]
    assert reply == f"<think>Hm</think>B\n<tool_call>{WRITTEN_CALL}</tool_call><|end|>"


def test_training_and_scoring_encode_a_reply_alike():
    encoder, calling = Encoder(CALLS, CHAT, 999, 999), assistant("", tool_calls=[CALL])
    completions = ["A", [calling], [calling, tool(), {"role": "Model", "content": "B"}]]
    examples = group_by_prompt([{"prompt": "Q"}] * 3, completions, encoder)
    assert examples == [
        Example({"prompt": "Q"}, ("A", calling), ""),
        Example({"prompt": [user(), calling, tool()]}, ("B",), ""),
    ]
    spelled = [list(map(CALLS.spell, encoded.answers)) for encoded in encoder(examples)]
    assert spelled == [["A<end>", WRITTEN_CALL + "<end>"], ["B<end>"]]
