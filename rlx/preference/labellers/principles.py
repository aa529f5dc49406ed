"""Written principles, and the questions that put them to a model."""

import re
from collections.abc import Collection, Mapping

from rlx.data.formats.files import text_lines
from rlx.data.rows import Row
from rlx.errors import UserError, explaining

_FIELD = re.compile(r"\{(\w+)\}")
_JSON = re.compile(r'[\[{][\[{\s]*"')


def read_principles(file: str) -> list[str]:
    """Read a principle from each line, but for empty lines and those that begin with #."""
    with explaining("--principles", UserError):
        lines = "".join(text_lines(file)).splitlines()
    principles = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
    if not principles:
        raise UserError(f"--principles {file} has none: write one on each line")
    if _JSON.match("".join(principles[:3])):
        raise UserError(f"--principles {file} is JSON: save it as plain text, with a principle on each line")
    return principles


def as_text(row: Row) -> str:
    """Return the prompt as text, with a chat's messages as a transcript."""
    prompt = row["prompt"]
    return prompt if isinstance(prompt, str) else "\n".join(f"{x['role']}: {x['content']}" for x in prompt)


def require_fields(template: str, fields: Collection[str], flag: str) -> str:
    if missing := [name for name in fields if name not in _FIELD.findall(template)]:
        raise UserError(f"{flag} must hold {{{missing[0]}}}")
    return template


def fill(template: str, values: Mapping[str, str]) -> str:
    """Fill in a template in one pass, so that braces in a value stay as they are."""
    return _FIELD.sub(lambda field: values.get(field[1], field[0]), template)
