"""Published chat templates, against transformers' rendering and TRL's split into prompt and completion."""

import functools
import os
from pathlib import Path

import pytest
import tokenizers

from tests.chats import CALL, CHAT, TOOLS, assistant, make_tokenizer, split, system, tool, user

FOLDER = os.environ.get("RLX_CHAT_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="set RLX_CHAT_TEMPLATES to trl/chat_templates of TRL 1.20.0")

BAR, LOW = "\uff5c", "\u2581"
R1, R1_END = "deepseek_r1_distill", f"<{BAR}end{LOW}of{LOW}sentence{BAR}>"
CHATML = ("<|im_end|>", ["<|im_start|>"], None)
LLAMA = ("<|end_of_text|>", ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], "<|begin_of_text|>")
DEEPSEEK = (R1_END, [f"<{BAR}User{BAR}>", f"<{BAR}Assistant{BAR}>"], f"<{BAR}begin{LOW}of{LOW}sentence{BAR}>")
# The tokenizer's end token, other special tokens and BOS, and then the token that ends a turn.
MODELS = {
    "qwen2_5": (*CHATML, "<|im_end|>"),
    "qwen2_5_base": ("<|endoftext|>", ["<|im_start|>", "<|im_end|>"], None, "<|im_end|>"),
    "qwen3": (*CHATML, "<|im_end|>"),
    "llama3": (*LLAMA, "<|eot_id|>"),
    "llama3_1": (*LLAMA, "<|eot_id|>"),
    R1: (*DEEPSEEK, R1_END),
    f"{R1}_v2": (*DEEPSEEK, R1_END),
    "gemma3": ("<eos>", ["<start_of_turn>", "<end_of_turn>"], "<bos>", "<end_of_turn>"),
    "smollm2": (*CHATML, "<|im_end|>"),
}
WITH_TOOLS = ("qwen2_5", "qwen2_5_base", "qwen3", "llama3_1")
THOUGHT = "<think>\nHm.\n</think>\n\n"
CALLING = assistant("", tool_calls=[CALL])
CASES = {
    "plain": ({"prompt": [user()]}, assistant()),
    "spaces": ({"prompt": [user(" Q ")]}, assistant(" A\n")),
    "turns": ({"prompt": [system(), user(), assistant(THOUGHT + "B"), user("R")]}, assistant()),
    "nulls": ({"prompt": [user() | {"tool_calls": None}]}, assistant(tool_calls=None, reasoning_content=None)),
    "think block": ({"prompt": [user()]}, assistant(THOUGHT + "A")),
    "closing tag": ({"prompt": [user()]}, assistant("Hm.\n</think>\n\nA")),
    "reasoning": ({"prompt": [user()]}, assistant(reasoning_content="Hm.")),
    "alias": ({"prompt": [user()]}, assistant(thinking="Hm.")),
    "no thinking": ({"prompt": [user()], "chat_template_kwargs": {"enable_thinking": False}}, assistant()),
    "call": ({"prompt": [user()], "tools": TOOLS}, CALLING),
    "words and call": ({"prompt": [user()], "tools": TOOLS}, assistant("Look.", tool_calls=[CALL])),
    "result": ({"prompt": [user(), CALLING, tool()], "tools": TOOLS}, assistant()),
}
REASONED = ("think block", "closing tag", "reasoning", "alias")


@functools.cache
def ours(name):
    return make_tokenizer(Path(FOLDER, f"{name}.jinja").read_text(encoding="utf-8"), *MODELS[name][:3])


@functools.cache
def theirs(name):
    from transformers import PreTrainedTokenizerFast

    core, tokenizer = tokenizers.Tokenizer.from_str(ours(name).definition), ours(name)
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tokenizer.template, **tokenizer.special_tokens)


def rendered(name, row, more=(), **options):
    options |= {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
    return theirs(name).apply_chat_template([*row["prompt"], *more], tokenize=False, **options)


def trl_split(name, row, answer):
    """In SFTTrainer, the completion starts where the whole chat's tokens part from the prompt's."""
    texts = rendered(name, row, add_generation_prompt=True), rendered(name, row, [answer])
    prompt, whole = theirs(name)(list(texts), add_special_tokens=False)["input_ids"]
    shared = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    return theirs(name).decode(whole[:shared]), theirs(name).decode(whole[shared:])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", MODELS)
def test_prompt_and_reply_are_trls_but_where_rlx_departs_on_purpose(name, case):
    (row, answer), end = CASES[case], MODELS[name][-1]
    prompt, reply = split(ours(name), row, answer)
    assert reply.endswith(end) and reply.count(end) == 1
    assert ours(name).token_id(end) in ours(name).end_ids
    if "tools" in row and name not in WITH_TOOLS:
        # TRL drops the schemas and calls that these templates do not show, or fails on the result.
        assert "Counts jars" in prompt
        assert '<tool_call>{"name": "count", "arguments": {"shelf": "top"}}</tool_call>' in prompt + reply
        assert ("<tool_response>7</tool_response>" in prompt) == (case == "result")
        return
    assert prompt == rendered(name, row, add_generation_prompt=True)
    trl_prompt, trl_reply = trl_split(name, row, answer)
    if name == R1 or (R1 in name and case in REASONED):
        # TRL trains with no reasoning, and without the <think> that sampling would begin with.
        assert "think>" not in trl_reply and not trl_prompt.endswith("<think>\n")
        thought = THOUGHT if case in REASONED else "<think>\n\n</think>\n\n"
        assert prompt + reply == trl_prompt + thought + (" A\n" if case == "spaces" else "A") + end
    else:
        # TRL also trains on the line break after the end token, which is never sampled.
        assert (prompt, reply) == (trl_prompt, trl_reply.removesuffix("\n"))


@pytest.mark.parametrize("prefill", ["It is", "It is "])
@pytest.mark.parametrize("name", MODELS)
def test_a_prefill_is_continued_as_by_transformers(name, prefill):
    row = {"prompt": [user(), assistant(prefill)]}
    prompt, reply = split(ours(name), row, "It is 4".removeprefix(prefill))
    assert prompt == rendered(name, row, continue_final_message=True)
    assert prompt + reply == rendered(name, {"prompt": [user(), assistant("It is 4")]}).removesuffix("\n")


@pytest.mark.parametrize("messages", [[user()], [system(), user(), assistant(), user()]])
@pytest.mark.parametrize("name", MODELS)
def test_templated_text_is_left_as_it_is_with_one_bos(name, messages):
    text = rendered(name, {"prompt": messages}, add_generation_prompt=True)
    for given in (text, text.removeprefix(MODELS[name][2] or ""), [user(text)]):
        prompt, reply = split(ours(name), {"prompt": given}, "A")
        assert prompt == text and reply.endswith("A" + MODELS[name][-1])
    quoting = f"What does {text} mean?"
    assert CHAT.render({"prompt": quoting}, ours(name)) == rendered(
        name, {"prompt": [user(quoting)]}, add_generation_prompt=True
    )


def test_with_thinking_off_qwen3_is_not_trained_on_reasoning_that_it_could_not_write():
    row, answer = CASES["no thinking"][0], assistant(reasoning_content="Hm.")
    assert "Hm." in trl_split("qwen3", row, answer)[1]
    assert split(ours("qwen3"), row, answer) == (rendered("qwen3", row, add_generation_prompt=True), "A<|im_end|>")
