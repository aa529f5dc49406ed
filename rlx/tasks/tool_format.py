"""Describe functions to a model, and read its calls back, both with transformers' own parsers. A call is only data."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Any

from rlx.data.formats.rows import FileRow, within_limits
from rlx.errors import UserError, explaining
from rlx.models.chat import TRIAL_CALL, Message

_THINKING = {"open": "<think>", "close": "</think>", "content": "text"}
# How models write a call: in tags, as Qwen does, or as a bare object, as Llama 3 does.
_CALL_FORMATS = (
    {"open": "<tool_call>", "close": "</tool_call>", "transform": "{content}"},
    {
        "open_pattern": r'(?:<\|python_tag\|>)?\{\s*"name"\s*:\s*"(?P<name>[^"]*)"\s*,\s*"parameters"\s*:',
        "close_pattern": r"\}\s*\Z",
        "transform": {"name": "{name}", "arguments": "{content}"},
    },
)

# From the text of an assistant's turn to its message, or to None if it began a call that cannot be read.
ReadMessage = Callable[[str], Message | None]


def tool_schema(name: str, function: Any) -> dict[str, Any]:
    """Make a function's JSON schema from its type hints and its docstring."""
    if not callable(function):
        raise UserError(f"a tool must be a function, not {function!r:.60}")
    needs = "needs type hints, and a docstring whose Args section describes each argument"
    with explaining(f"the tool {name} {needs}", Exception):
        schema = _transformers().chat_template_utils.get_json_schema(function)
    return schema | {"function": schema["function"] | {"name": name}}


def message_reader(trial: str) -> ReadMessage:
    """Choose the parser that reads `trial`, which is TRIAL_CALL as the model's template writes it."""
    for calls in _CALL_FORMATS:
        fields = {"reasoning_content": _THINKING, "tool_calls": {**calls, "content": "json", "repeats": True}}
        form = {"start_anchor": "assistant", "fields": fields | {"content": {"content": "text"}}}
        read = functools.partial(_read, _transformers().chat_parsing.response_templates.load_response_template(form))
        if (read(trial) or {}).get("tool_calls") == [TRIAL_CALL]:
            return read
    raise UserError(f"rlx cannot read tool calls in the form that this model's chat template writes: {trial!r:.200}")


def _read(form: Any, text: str) -> Message | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError, UserError):
        message = {"role": "assistant", "content": ""} | _transformers().chat_parsing.parse_response(
            text, form, prefix=""
        )
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_checked, message["tool_calls"]))
        return message
    return None


def _checked(call: Any) -> dict[str, Any]:
    name, arguments = call["name"], call.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments  # As OpenAI's models write them.
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    within_limits(FileRow(arguments, "a call"))  # Rewards get a copy, which recurses.
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@functools.cache
def _transformers() -> Any:
    """Import transformers' utilities, which takes a second, without its advice to install PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers.utils.chat_parsing

    return transformers.utils
