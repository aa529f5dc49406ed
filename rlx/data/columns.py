"""Choose the columns of a source that hold the prompt and the answer."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rlx.data.formats.cells import as_messages, as_prompt, as_value
from rlx.data.formats.rows import Rows, plain_name, quoted
from rlx.data.messages import earlier_turns, is_messages, normalized
from rlx.errors import UserError, suggestion

# The first of each is rlx's own name, and wins over the others.
PROMPT_NAMES = ("prompt", "question", "problem", "instruction", "query", "input", "messages")
ANSWER_NAMES = ("answer", "solution", "ground_truth", "final_answer", "expected_answer", "target", "label", "output")

# Data sets that keep one prompt in two columns: SVAMP, SQuAD, BoolQ and Alpaca.
_PAIRS = (("body", "question"), ("context", "question"), ("passage", "question"), ("instruction", "input"))
_OFTEN_NEEDED = ("body", "context", "passage", "story", "choices", "options", "system", "history")
_VERL_ANSWER = "reward_model.ground_truth"


@dataclasses.dataclass(frozen=True)
class Choice:
    """A value for each row, and the columns that they came from."""

    values: list[Any]
    names: Sequence[str]


def find_column(rows: Rows, *usual: str) -> str | None:
    """Return the first of these columns that holds a value, in any letter case. The exact spelling wins."""
    return next((own for name in usual for own in sorted(_filled(rows, [name]), key=name.__ne__)), None)


def find_chats(rows: Rows) -> str | None:
    """Return the column of whole chats. ShareGPT's and Gemini's names count only if they hold messages."""
    others = _filled(rows, ("conversations", "conversation", "contents"))
    chats = (name for name in others if any(is_messages(as_messages(row[name], row.place)) for row in rows))
    return find_column(rows, "messages") or next(chats, None)


def choose_prompts(rows: Rows, given: str | None, source: str) -> Choice:
    if given is None:
        return _usual_prompts(rows, source)
    choice = _converted(rows, _named(rows, given, "--prompt-column", source), as_prompt)
    return _with_context(rows, choice) if any(map(is_messages, choice.values)) else choice


def without_replies(chats: Choice, has_tools: bool = False) -> tuple[Choice, list[Any]]:
    """Take the final replies off whole chats, which are those in any column but `prompt`. Return each one's last.

    A model that has tools must make its own calls, so there the final calls and their results go too.
    """
    roles = ("assistant", "tool") if has_tools else ("assistant",)
    prompts, replies, is_whole = [], list[Any](), plain_name(chats.names[0]) != "prompt"
    for chat in chats.values:
        replies.append(None)
        while is_whole and is_messages(chat) and len(chat) > 1 and chat[-1]["role"] in roles:
            chat, replies[-1] = chat[:-1], replies[-1] or (chat[-1] if chat[-1]["role"] == "assistant" else None)
        prompts.append(chat)
    return Choice(prompts, chats.names), replies


def choose_answers(rows: Rows, given: str | None, source: str, taken: Collection[str]) -> Choice | None:
    """Find the answers, or return None, since a reward may need no answer or ask for a column by its own name."""
    choice = _usual_answers(rows, source, taken) if given is None else _named(rows, given, "--answer-column", source)
    return choice and _converted(rows, choice, as_value)


def _converted(rows: Rows, choice: Choice, convert: Callable[[Any, str], Any]) -> Choice:
    return Choice([convert(value, row.place) for row, value in zip(rows, choice.values, strict=True)], choice.names)


def _with_context(rows: Rows, choice: Choice) -> Choice:
    """Put the `system` and `history` columns of ShareGPT and Alpaca in front of the prompts, which become messages."""
    system, history = (
        find_column(rows, "system", "system_instruction", "systeminstruction"),
        find_column(rows, "history"),
    )
    turns = [earlier_turns(row[history], row.place) if history else [] for row in rows]
    is_chat = any(turns) or any(map(is_messages, choice.values)) or "instruction" in map(plain_name, choice.names)
    said = [_system_message(row[system], row.place) if system and is_chat else [] for row in rows]
    if not (used := [name for name, found in ((system, said), (history, turns)) if name and any(found)]):
        return choice
    values = []
    for prompt, first, earlier in zip(choice.values, said, turns, strict=True):
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) and prompt.strip() else prompt
        if is_messages(chat):
            own = [message for message in chat[:1] if message["role"] == "system"]
            chat = [*(own or first), *earlier, *chat[len(own) :]]
        values.append(chat)
    return Choice(values, [*choice.names, *used])


def _system_message(cell: Any, place: str) -> list[Any]:
    if isinstance(cell, dict) and "parts" in cell:
        cell = normalized(cell, place)[0]["content"]
    return [{"role": "system", "content": cell}] if isinstance(cell, str) and cell.strip() else []


def _usual_prompts(rows: Rows, source: str) -> Choice:
    found = (
        ["text"] if list(rows[0]) == ["text"] else _filled(rows, PROMPT_NAMES) or [*filter(None, [find_chats(rows)])]
    )
    if not found:
        if empty := [name for name in rows[0] if plain_name(name) in PROMPT_NAMES]:
            raise UserError(f"{source} has no prompts: its column {empty[0]!r} is empty in every row")
        raise UserError(
            f"{source} has no column of prompts, such as 'prompt' or 'question': name it with --prompt-column. "
            f"Its columns are: {quoted(rows[0])}"
        )
    choice = _joined(rows, found) or _merged(rows, found) or _own(rows, found, "prompt")
    if choice is None:
        raise UserError(f"{source} has several columns that may be the prompt ({quoted(found)}): give --prompt-column")
    choice = _with_context(rows, _converted(rows, choice, as_prompt))
    others = [name for name in dict.fromkeys([*found, *_filled(rows, _OFTEN_NEEDED)]) if name not in choice.names]
    if others:
        rows.notes.append(
            f"{source}: the prompt is {quoted(choice.names)}, without {quoted(others)}. "
            "--prompt-column and --prompt-template change that"
        )
    elif len(choice.names) > 1:
        rows.notes.append(f"{source}: the prompt is made of {quoted(choice.names)}. --prompt-column takes one alone")
    return choice


def _usual_answers(rows: Rows, source: str, taken: Collection[str]) -> Choice | None:
    found = [name for name in _filled(rows, ANSWER_NAMES) if name not in taken]
    if any(value is not None for value in _values(rows, _VERL_ANSWER)):
        found.append(_VERL_ANSWER)
    if not found:
        return None
    choice = _own(rows, found, "answer") or _merged(rows, found)
    if choice is None:
        rows.notes.append(f"{source}: no column is taken as the answer. Choose with --answer-column: {quoted(found)}")
    elif plain_name(choice.names[0]) != "answer":
        rows.notes.append(f"{source}: the answer is {quoted(choice.names)}")
    return choice


def _named(rows: Rows, given: str, flag: str, source: str) -> Choice:
    names = [given] if given in rows[0] else [name for name in rows[0] if plain_name(name) == plain_name(given)]
    if len(names) > 1:
        raise UserError(f"{flag} {given} fits several columns of {source}: {quoted(names)}")
    values = _values(rows, (names or [given])[0])
    if not names and all(value is None for value in values):
        raise UserError(
            f"{flag}: {source} has no column {given!r}{suggestion(given, rows[0])}. Its columns are: {quoted(rows[0])}"
        )
    return Choice(values, names or [given])


def _values(rows: Rows, name: str) -> list[Any]:
    """List a column's values. A name with dots reaches into nested objects."""
    values: list[Any] = rows
    for key in [name] if name in rows[0] else name.split("."):
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values


def _filled(rows: Rows, usual: Collection[str]) -> list[str]:
    return [name for name in rows[0] if plain_name(name) in usual and any(row[name] is not None for row in rows)]


def _own(rows: Rows, found: Sequence[str], own: str) -> Choice | None:
    names = [name for name in found if plain_name(name) == own]
    return (_merged(rows, names) or (_merged(rows, [own]) if own in names else None)) if names else None


def _merged(rows: Rows, names: Sequence[str]) -> Choice | None:
    """Merge columns that never disagree, as where files with different names for one column were joined."""
    values = _values(rows, names[0])
    for name in names[1:]:
        pairs = list(zip(values, _values(rows, name), strict=True))
        if any(old is not None and new is not None and old != new for old, new in pairs):
            return None
        values = [new if old is None else old for old, new in pairs]
    return Choice(values, names)


def _joined(rows: Rows, found: Sequence[str]) -> Choice | None:
    for pair in _PAIRS:
        names = [name for usual in pair for name in _filled(rows, [usual])]
        if tuple(map(plain_name, names)) != pair or not set(found) <= set(names):
            continue
        # A `context` that holds no text at all is an id, and no part of the prompt.
        if not all(name in found or any(isinstance(row[name], str) for row in rows) for name in names):
            continue
        parts = [[as_prompt(row[name], row.place) for name in names] for row in rows]
        if all(isinstance(part, str | None) for both in parts for part in both):
            asked = next(at for at, name in enumerate(names) if name in found)
            return Choice([both[asked] and "\n".join(filter(None, both)) for both in parts], names)
    return None
