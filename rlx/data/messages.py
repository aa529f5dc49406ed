"""Read chats as people save them (OpenAI, ShareGPT, Gemini, Alpaca) into messages with a role and a text content."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rlx.errors import UserError
from rlx.models import chat
from rlx.models.chat import Message, Messages, from_json

Answer = str | Message  # The assistant's message where it has tool calls or reasoning, and otherwise its text.

_CALLING = ("function_call", "tool_call")
_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_CALLING),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_TAGGED_RESULT = re.compile(r"(?s)\s*<tool_response>\n?((?:(?!</tool_response>).)*?)\n?</tool_response>\s*")
_ROLES = {name: role for role, names in _NAMES.items() for name in names}


class Closed(list[Message]):
    """A prompt whose last message is a whole turn, even if it is the assistant's. Otherwise that is a prefill."""


def is_messages(prompt: Any) -> bool:
    return (
        isinstance(prompt, list)
        and len(prompt) > 0
        and all(isinstance(m, dict) and m.get("role") and isinstance(m.get("content"), str) for m in prompt)
    )


def normalized(value: Any, place: str) -> Any:
    """Convert a chat, or a lone message, to messages. Leave any other value, and any other key of a message."""
    listed = [value] if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else value
    is_listed = isinstance(listed, list | tuple) and listed and all(isinstance(m, Mapping) for m in listed)
    if not (is_listed and all("role" in m or "parts" in m or m.keys() >= {"from", "value"} for m in listed)):
        return value
    return (Closed if isinstance(value, Closed) else list)(_message(dict(m), place) for m in listed)


def _message(message: Message, place: str) -> Message:
    given = chat.filled(message)
    name = str(given.get("role", given.get("from", "user" if "parts" in given else "")))
    plain = name.strip().lower().replace("-", "_")
    role = _ROLES.get(plain, name)
    content = next((given[key] for key in ("content", "value", "parts") if key in given), None)
    calls = given.get("tool_calls") or given.get("function_call")
    if plain in _CALLING:
        calls, content = content, None
    if calls := from_json(calls):
        message["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    elif message.get("tool_calls"):  # NaN, or the text "[]".
        message["tool_calls"] = []
    if isinstance(content, list | dict):
        parts = [
            {"text": x} if isinstance(x, str) else x for x in (content if isinstance(content, list) else [content])
        ]
        are_parts = isinstance(content, list) and content and all(map(_is_text_part, content))
        if role == "tool" and not (are_parts or _is_text_part(content)):
            content = json.dumps(message.get("content", content), ensure_ascii=False, default=str)
        else:
            texts = [
                (_part_text(x, place), x.get("thought") or x.get("type") in ("reasoning", "thinking")) for x in parts
            ]
            content = "".join(text for text, is_thought in texts if not is_thought)
            if thought := "".join(text for text, is_thought in texts if is_thought):
                message["reasoning_content"] = thought
    elif role == "tool" and (tagged := _TAGGED_RESULT.fullmatch(str(content))):
        content = tagged[1]  # The template writes the tags.
    elif content is None and role in ("assistant", "tool"):
        content = ""
    elif isinstance(content, int | float):
        content = str(content)
    replaced = () if given.keys() >= {"role", "content"} else ("from", "value", "parts")
    return {key: x for key, x in message.items() if key not in replaced} | {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and {"text"} <= part.keys() <= {"type", "text"}


def _part_text(part: Any, place: str) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type", next(iter(part), "empty")) if isinstance(part, dict) else part
    raise UserError(f"{place} has a message with a part that is not text ({kind!r:.40}), and rlx reads only text")


def _call(call: Any, place: str) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{place} has a tool call without a function's name and arguments: {call!r:.60}")
    return {"type": "function", **(call if "function" in call else {"function": call})}


def earlier_turns(history: Any, place: str) -> Messages:
    """Read Alpaca's `history`, which is pairs of a question and its answer, or messages. Anything else has none."""
    turns = normalized(from_json(history), place)
    if isinstance(turns, list) and all(isinstance(x, list) and [*map(type, x)] == [str, str] for x in turns):
        return [{"role": role, "content": pair[at]} for pair in turns for at, role in enumerate(("user", "assistant"))]
    return turns if is_messages(turns) else []


def tool_schemas(cell: Any) -> list[Message]:
    """List the JSON schemas in a `tools` cell, which may be JSON text. A column of that name may hold other things."""
    found = from_json(cell)
    tools = [from_json(x) if isinstance(x, str) else x for x in (found if isinstance(found, list) else [found])]
    groups = (x for x in tools if isinstance(x, dict))  # Gemini's hold several functions each.
    tools = [each for x in groups for each in x.get("functionDeclarations") or x.get("function_declarations") or [x]]
    functions = (tool.get("function", tool) for tool in tools)
    return [
        tool
        for tool, x in zip(tools, functions, strict=True)
        if isinstance(x, dict) and "name" in x and (x is not tool or x.keys() & {"description", "parameters"})
    ]


def is_imitated(message: Message) -> bool:
    """Tell whether a message is a reply to learn from, and not one that its file marks as context only."""
    marks = (str(message.get(key)).lower() for key in ("weight", "train", "loss"))
    return message["role"] == "assistant" and {"0", "0.0", "false"}.isdisjoint(marks)


def as_answer(message: Message) -> Answer:
    return message if chat.cleaned(message).keys() & {"tool_calls", "reasoning_content"} else message["content"]


def flat_text(answer: Answer) -> str:
    """Write an answer with its reasoning and calls as one text, to compare or to show."""
    if isinstance(answer, str):
        return answer
    return chat.render(chat.PLAIN_TEMPLATE, [answer], {}).removeprefix("assistant:").removesuffix("\n")
