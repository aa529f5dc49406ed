"""Data for supervised fine-tuning: plain text, prompts with completions, or chats."""

from typing import Any

from rlx.data.columns import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    Choice,
    choose_answers,
    choose_prompts,
    find_chats,
    find_column,
    without_replies,
)
from rlx.data.comparisons import read_comparisons
from rlx.data.examples import BadRow, Example, answer_text, chat_prompt, joined, read_each_row, reply_answer
from rlx.data.formats import read_source
from rlx.data.formats.cells import as_messages
from rlx.data.formats.rows import FileRow, Rows, plain_name, quoted
from rlx.data.held_out import prompt_text
from rlx.data.messages import Closed, is_imitated, is_messages
from rlx.data.rows import Columns
from rlx.errors import UserError

_COMPLETION_NAMES = ("completion", "response", "chosen")


def read_answers(source: str, columns: Columns, skip_bad_rows: bool) -> tuple[list[Example], list[str]]:
    """Return an example for each answer, or for each of a chat's assistant messages, and notes for the user."""
    given = [*filter(None, (columns.prompt, columns.answer))]
    rows = read_source(source, [*given, "prompt", "text", *PROMPT_NAMES, *_COMPLETION_NAMES, *ANSWER_NAMES])
    if not columns.answer and find_column(rows, "chosen") and find_column(rows, "rejected"):
        pairs, notes = read_comparisons(source, columns.prompt, skip_bad_rows)
        return [Example(pair.row, pair.answers[:1], pair.group) for pair in pairs], notes
    chats = find_chats(rows)
    has_prompts = columns.prompt or find_column(rows, *PROMPT_NAMES) or (chats and not find_column(rows, "text"))
    if not has_prompts and (text := columns.answer or find_column(rows, "text")):
        texts = choose_answers(rows, text, source, ())
        return _examples(rows, Choice([""] * len(rows), []), texts, skip_bad_rows), rows.notes
    named = columns.answer or find_column(rows, *_COMPLETION_NAMES)
    has_verdicts = bool(named or chats) and _drop_bad_answers(rows, named, source)
    has_answers = named or find_column(rows, *(name for name in ANSWER_NAMES if name != "label" or not has_verdicts))
    # Chats often come with their first message repeated as `prompt`, and with no column of answers.
    prompts = choose_prompts(rows, columns.prompt or (None if has_answers else chats), source)
    are_chats = 2 * sum(is_messages(x) and x[-1]["role"] == "assistant" for x in prompts.values) >= len(rows)
    is_whole = are_chats and not named and not (has_answers and plain_name(prompts.names[0]) == "prompt")
    answers = None if is_whole else choose_answers(rows, named, source, prompts.names)
    if answers is None and not any(map(is_messages, prompts.values)):
        raise UserError(
            f"{source} has no column of answers, such as 'completion': name it with --answer-column. "
            f"Its columns are: {quoted(rows[0])}"
        )
    return _examples(rows, without_replies(prompts)[0] if answers else prompts, answers, skip_bad_rows), rows.notes


def _drop_bad_answers(rows: Rows, answers: str | None, source: str) -> bool:
    """Leave out the rows whose label is false, as in KTO's data, and say whether there are such labels."""
    name = find_column(rows, "label", "kto_tag")
    cells = [str(row[name]).lower() for row in rows] if name and plain_name(name) != plain_name(answers or "") else []
    numbers = ("0", "0.0", "1", "1.0") if plain_name(answers or "") == "completion" else ()  # Elsewhere, classes.
    if not cells or set(cells) - {"true", "false", "none", "nan", *numbers}:
        return False
    rows[:] = [row for row, cell in zip(rows, cells, strict=True) if cell not in ("false", "0", "0.0")]
    if not rows:
        raise UserError(f"{source} has no answer to imitate: {name!r} is false in every row")
    if len(rows) < len(cells):
        rows.notes.append(f"left out {len(cells) - len(rows)} of {len(cells)} rows, whose {name!r} is false")
    return True


def _examples(rows: Rows, prompts: Choice, answers: Choice | None, skip_bad_rows: bool) -> list[Example]:
    def read(at: int) -> list[Example]:
        row, prompt, answer = rows[at], prompts.values[at], answers.values[at] if answers else []
        group = prompt_text(prompt or answer)  # A row is held out by all that it asks, as it is when it serves RL.
        if prompts.names and not (is_messages(prompt) or (isinstance(prompt, str) and prompt.strip())):
            raise BadRow(f"{prompts.names[-1]!r} must be text that is not empty, or messages with role and content")
        answer = as_messages(answer, row.place) if is_messages(prompt) or not isinstance(answer, str) else answer
        if answers is None or is_messages(answer):
            return _chat_examples(row, prompt, answer, group, whole=answers is None)
        text = answer_text(answer, repr(answers.names[0]))
        return [Example(row.with_value("prompt", prompt), (text,), group)]

    if not (examples := read_each_row(rows, read, skip_bad_rows)):
        raise UserError(f"there is no reply to imitate: from {rows[0].place} on, every one has the weight 0")
    return examples


def _chat_examples(row: FileRow, prompt: Any, more: Any, group: str, whole: bool) -> list[Example]:
    """Make an example of each reply, with the very text that the model would be given before it as the prompt."""
    chat, prompt_end = joined(chat_prompt(prompt), more)
    replies = [n for n in range(1 if whole else max(prompt_end, 1), len(chat)) if chat[n]["role"] == "assistant"]
    if not replies:
        raise BadRow("no assistant message follows the prompt")
    prompts = {n: chat[:n] if n == prompt_end else Closed(chat[:n]) for n in replies if is_imitated(chat[n])}
    return [
        Example(row.with_value("prompt", x), (reply_answer(chat[n], "a reply"),), group) for n, x in prompts.items()
    ]
