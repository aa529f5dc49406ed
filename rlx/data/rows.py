"""A user's data as rows with a `prompt`, and an `answer` where it has one."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rlx.data.columns import ANSWER_NAMES, PROMPT_NAMES, Choice, choose_answers, choose_prompts, without_replies
from rlx.data.formats import read_source
from rlx.data.formats.rows import FileRow, Rows, SparseRow, plain_name
from rlx.data.formats.spreadsheet_numbers import checked_answers
from rlx.data.messages import is_imitated, is_messages, normalized
from rlx.errors import UserError

Row = Mapping[str, Any]
_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


# The column that tells rows apart where their prompts do not, because an environment holds the problem.
PROBLEM = "rlx_problem"


def prompt_key(row: Row) -> str:
    return row.get(PROBLEM) or _ENCODER.encode(row["prompt"])


def with_values(row: Row, **values: Any) -> Row:
    """Copy a row with these values set. A file's row still knows its place."""
    for name, value in values.items():
        row = row.with_value(name, value) if isinstance(row, FileRow) else {**row, name: value}
    return row


@dataclasses.dataclass(frozen=True)
class Columns:
    """The names that the user gave, where a file's columns have no usual one."""

    prompt: str | None = None
    answer: str | None = None


def read_rows(source: str, columns: Columns, has_tools: bool = False) -> Rows:
    """Read a source's rows with their own columns, and add `prompt` and `answer` beside them."""
    rows = read_source(source, [*filter(None, (columns.prompt, columns.answer)), *PROMPT_NAMES, *ANSWER_NAMES])
    prompts = choose_prompts(rows, columns.prompt, source)
    for row, prompt in zip(rows, prompts.values, strict=True):
        if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            raise UserError(f"{row.place}: the prompt is empty. It has no text under {prompts.names[-1]!r}")
        if not (isinstance(prompt, str) or is_messages(prompt)):
            raise UserError(f"{row.place}: a prompt is text, or a list of messages with role and content")
    answers = choose_answers(rows, columns.answer, source, prompts.names)
    prompts, replies = without_replies(prompts, has_tools)
    if answered := len(rows) - replies.count(None):
        use = "" if answers else ", and is the answer"
        rows.notes.append(f"{source}: the last assistant message of {answered} rows is not in the prompt{use}")
        answers = answers or Choice([x["content"] if x and is_imitated(x) else None for x in replies], prompts.names)
    if answers and rows.separator:
        answers = Choice(checked_answers(rows, prompts.values, answers.values), answers.names)
    _put(rows, "prompt", prompts, source)
    if answers:
        _put(rows, "answer", answers, source)
    return rows


def with_messages(rows: Any) -> Any:
    """Read the chats in rows that came from Python as those in a file are read."""
    if all(isinstance(row["prompt"], str) for row in rows):
        return rows
    return [{**row, "prompt": normalized(row["prompt"], row_location(row))} for row in rows]


def row_location(row: Row) -> str:
    return row.place if isinstance(row, FileRow) else f"the prompt {row['prompt']!r:.80}"


def _put(rows: Rows, name: str, choice: Choice, source: str) -> None:
    if name not in choice.names and any(row.get(name) is not None for row in rows):
        rows.notes.append(f"{source}: its own column {name!r} reaches the rewards as 'original_{name}'")
        for row in rows:
            row[f"original_{name}"] = row[name]
    # A template or a reward that asks for `question` or `solution` then suits a file in any letter case.
    usual = [own for own in choice.names if own in rows[0] and plain_name(own) in (*PROMPT_NAMES, *ANSWER_NAMES)]
    aliases = {plain_name(own): own for own in usual if plain_name(own) not in rows[0]}
    for row, value in zip(rows, choice.values, strict=True):
        for alias, own in aliases.items():
            row[alias] = row[own]
        row[name] = value


def hash_rows(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(row_json(row).encode())
    return digest.hexdigest()


def row_json(row: Row) -> str:
    """Write a row as JSON with sorted keys. A sparse row, alone or inside an example, is never filled in for it."""
    if isinstance(row, SparseRow):
        return row.columns.to_json(row.cells, _encode)
    if not isinstance(row.get("row"), SparseRow):
        return _encode(dict(row))
    cells = (f"{_encode(name)}: {row_json(row[name]) if name == 'row' else _encode(row[name])}" for name in sorted(row))
    return f"{{{', '.join(cells)}}}"


def to_python(value: Any) -> Any:
    """Turn an array, a tensor or a pandas column into lists and numbers. Leave any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


_encode = json.JSONEncoder(sort_keys=True, default=_jsonable).encode
