"""Values that a program saved as another type: text as a number or as bytes, nothing as NaN, messages as text."""

import ast
import json
import math
import re
from typing import Any

from rlx.data.formats.files import is_unicode
from rlx.data.formats.rows import FileRow, within_limits
from rlx.data.messages import normalized
from rlx.errors import UserError

_OPENING = re.compile(
    r"""\[\s*\{\s*["'](role|content|from|value|parts|tool_calls|function_call|reasoning_content)["']"""
)
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|assistant|human|gpt|model)["']""", re.IGNORECASE)


def as_value(value: Any, place: str) -> Any:
    """Decode bytes, and turn NaN, which is how pandas holds an empty cell, into None."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UserError(f"{place} has bytes that are not UTF-8 text") from None
    return None if isinstance(value, float) and math.isnan(value) else value


def as_prompt(value: Any, place: str) -> Any:
    """Convert a cell to a prompt. A number becomes the text that it was written as."""
    value = as_value(value, place)
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else as_messages(value, place)


def as_messages(value: Any, place: str) -> Any:
    """Read a chat, even one that was saved as JSON or as Python's repr, as in a CSV cell. Leave any other value."""
    if not (isinstance(value, str) and _OPENING.match(value) and value.rstrip().endswith("]") and _ROLE.search(value)):
        return normalized(value, place)
    try:
        try:
            messages = json.loads(value)
        except ValueError:
            messages = ast.literal_eval(value)
        text = json.dumps(messages, ensure_ascii=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        text = None
    if text is None or not is_unicode(text):
        raise UserError(f"{place} has messages saved as text that is neither JSON nor Python: save the data as JSONL")
    return normalized(within_limits(FileRow({"messages": json.loads(text)}, place))["messages"], place)
