"""The text of a chat's prompt, and the text with which a model must continue that very prompt to give an answer.

A template's rendering of a whole chat need not begin with its rendering of the prompt. DeepSeek-R1's opens <think> in
the prompt and strips all reasoning from a reply. There the prompt stays the sampler's, and the reply is fitted to it.
"""

import os
import re
from collections.abc import Callable

from rlx.data.messages import Answer, Closed
from rlx.models.chat import MARK, REASONING_KEYS, Message, Messages, cleaned
from rlx.models.tokenizer import Tokenizer

Render = Callable[[Messages, bool], str]  # A row's `render_chat`, from messages and `add_generation_prompt`.
_OPEN, _CLOSE = "<think>", "</think>"


def prompt_text(messages: Messages, render: Render, tokenizer: Tokenizer) -> str:
    """Render a prompt. A last message of the assistant stays open, and text that is templated already stays."""
    markup = tokenizer.markup
    if _is_templated(messages, tokenizer):
        text = messages[-1]["content"].lstrip().removeprefix(markup.bos)
        if len(messages) == 1 or not text.startswith(markup.user):
            return markup.bos + text
        head = render([messages[0], {"role": "user", "content": MARK}], True).rpartition(MARK)[0]
        return head + text.removeprefix(markup.user).lstrip()  # It gains the system message that it lacked.
    history, prefill = _without_prefill(messages)
    if not prefill:
        return render(messages, True)
    content = prefill["content"]
    if _OPEN not in content and _CLOSE not in content:
        # As transformers' `continue_final_message`: a template that trims a message trims a prefill.
        text, found, after = render([*history, prefill | {"content": f"{content}{MARK} "}], False).rpartition(MARK)
        if found:
            return text if after.startswith(" ") else text.rstrip()
    text = render(history, True)
    if _OPEN in content:  # It takes the place of the template's own.
        text = text.removesuffix("".join(markup.last_turn(text).partition(_OPEN)[1:]))
    return text + content


def reply_text(
    prompt: str, messages: Messages, answer: Answer, render: Render, tokenizer: Tokenizer
) -> tuple[str, list[int]]:
    """Return the text that follows `prompt`, and its end token. `messages` is empty where the prompt is plain text."""
    markup, message = tokenizer.markup, {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
    content, end = tokenizer.split_end(message["content"])
    message, turn = message | {"content": content}, markup.last_turn(prompt)
    messages = [] if _is_templated(messages, tokenizer) else messages
    if isinstance(answer, str) and not (messages and tokenizer.is_chat_model and markup.shows_replies):
        if _OPEN in turn or _CLOSE in turn:
            thought, said = _split_thought(content)
            content = _fitted(thought, turn) + said
        return content, end or (markup.end if markup.is_in(prompt) else None) or tokenizer.closing

    reasoning = cleaned(message).get("reasoning_content") if "think>" in tokenizer.template else None
    thought, said = _split_thought(content, reasoning)
    history, prefill = _without_prefill(messages or [{"role": "user", "content": "?"}])
    bare = {key: x for key, x in message.items() if key not in REASONING_KEYS} | {"content": said}
    whole = render([*history, prefill | message | {"content": prefill.get("content", "") + content}], False)
    unthinking = render([*history, bare], False) if thought or prefill else whole
    text = whole[len(prompt) :]
    is_kept = not thought or (whole != unthinking and thought.replace(_OPEN, "").replace(_CLOSE, "").strip() in text)
    is_single = all((turn + text).count(x) - said.count(x) <= max(1, thought.count(x)) for x in (_OPEN, _CLOSE))
    is_closed = _OPEN not in turn or _CLOSE in turn + text
    if not (messages and whole.startswith(prompt) and is_kept and is_single and is_closed):
        head = render([*history, {"role": "assistant", "content": MARK}], False).rpartition(MARK)[0]
        if not unthinking.startswith(head):  # A call may have another header. Half a tag is no part of either.
            head = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([head, unthinking]))  # noqa: RUF071
        text = _fitted(thought, turn) + unthinking[len(head) :]
    text, end = tokenizer.split_end(text.removesuffix(markup.after_end))
    return text, end or tokenizer.closing


def _is_templated(messages: Messages, tokenizer: Tokenizer) -> bool:
    is_one_text = [message["role"] for message in messages] in (["user"], ["system", "user"])
    return is_one_text and tokenizer.is_chat_model and tokenizer.markup.is_in(messages[-1]["content"])


def _without_prefill(messages: Messages) -> tuple[Messages, Message]:
    last = messages[-1]
    is_open = last["role"] == "assistant" and not last.get("tool_calls") and not isinstance(messages, Closed)
    return (messages[:-1], last) if is_open else (messages, {})


def _split_thought(content: str, reasoning: str | None = None) -> tuple[str, str]:
    """Split an answer into its closed block of reasoning, as it was written, and the rest."""
    if _CLOSE not in content and content.lstrip().startswith(_OPEN):
        content += f"\n{_CLOSE}"
    if found := re.match(rf"(?s).*{_CLOSE}\s*", content):
        return found[0], content[found.end() :]
    return f"{_OPEN}\n{reasoning.strip()}\n{_CLOSE}\n\n" if reasoning else "", content


def _fitted(thought: str, turn: str) -> str:
    """Return as much of a block of reasoning as is left to write, where the prompt has begun the reply with `turn`."""
    if _CLOSE in turn:
        return ""
    if _OPEN in turn:
        return re.sub(rf"(^\s*)?{_OPEN}" + r"\n?" * turn.endswith("\n"), "", thought, count=1) or f"\n{_CLOSE}\n\n"
    return f"{_OPEN}\n{thought}" if thought and _OPEN not in thought else thought
