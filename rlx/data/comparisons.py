"""Preference data: pairs as TRL has them, soft labels and ties, and rankings."""

import contextlib
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

from rlx.data.columns import PROMPT_NAMES, choose_prompts, find_chats, find_column, without_replies
from rlx.data.examples import BadRow, Example, answer_text, are_same, joined, read_each_row, reply_answer
from rlx.data.formats import read_source
from rlx.data.formats.cells import as_messages, as_value
from rlx.data.formats.rows import FileRow, Rows, SparseRow, plain_name, quoted
from rlx.data.held_out import prompt_text
from rlx.data.messages import Closed, flat_text, is_messages
from rlx.data.questions import Implied, grouped_by_question
from rlx.errors import UserError

_COMPARISON_COLUMNS = ("chosen", "rejected", "preference", "ranking", "ranks")
_TURN = "\n\nAssistant:"  # How Anthropic's HH data begins a reply.


def has_comparisons(source: str) -> bool:
    return find_column(read_source(source, ["chosen", "rejected", *PROMPT_NAMES]), "chosen", "ranking") is not None


def read_comparisons(source: str, prompt_column: str | None, skip_bad_rows: bool) -> tuple[list[Example], list[str]]:
    """Return an example for each pair or ranking, and notes for the user."""
    rows = read_source(source, ["chosen", "rejected", *filter(None, [prompt_column]), *PROMPT_NAMES])
    names = {name: find_column(rows, name) for name in _COMPARISON_COLUMNS}
    if not (names["ranking"] or names["chosen"] or names["rejected"]):
        raise UserError(
            f"{source} needs the columns 'chosen' and 'rejected', or 'ranking'. Its columns are: {quoted(rows[0])}"
        )
    for name in filter(None, (names["chosen"], names["rejected"])):
        for row in rows:
            row[name] = as_messages(as_value(row[name], row.place), row.place)
    prompts = _given_prompts(rows, prompt_column, names["chosen"], source)

    label = next((name for name in rows[0] if plain_name(name) == "preference"), None)

    def read(at: int) -> list[Example]:
        row = rows[at]
        cells = {name: as_value(row[x], row.place) if x else None for name, x in names.items()}
        # A JSON object without the key is a plain pair. An empty cell is a pair that nobody has labelled.
        is_absent = isinstance(row, SparseRow) and label not in row.cells and ".parquet" not in row.place.lower()
        if label and not is_absent and cells["ranking"] is None and str(cells["preference"]).strip() in ("None", ""):
            raise BadRow("'preference' is missing")
        return [_example(row, prompts[at], **cells)]

    return grouped_by_question(read_each_row(rows, read, skip_bad_rows)), rows.notes


def _given_prompts(rows: Rows, prompt_column: str | None, chosen: str | None, source: str) -> list[Any]:
    """List each row's prompt, or None if it is implied. `messages` beside chats only repeats the chosen one."""
    repeats = chosen and any(is_messages(row[chosen]) and len(row[chosen]) > 1 for row in rows)
    found = prompt_column or find_column(rows, *(name for name in PROMPT_NAMES if name != "messages"))
    found = found or (None if repeats else find_chats(rows))
    if found is None:
        if unread := [name for name in rows[0] if plain_name(name) not in (*_COMPARISON_COLUMNS, *PROMPT_NAMES)]:
            rows.notes.append(
                f"no column has a usual name for prompts, so they are implied by the answers. "
                f"If one of {quoted(unread)} holds them, name it with --prompt-column"
            )
        return [None] * len(rows)
    prompts = choose_prompts(rows, found if prompt_column or find_column(rows, "messages") else None, source)
    return ["" if prompt is None else prompt for prompt in without_replies(prompts)[0].values]


def _example(
    row: FileRow, prompt: Any, chosen: Any, rejected: Any, preference: Any, ranking: Any, ranks: Any
) -> Example:
    if ranking is None:
        answers, names = [chosen, rejected], ["'chosen'", "'rejected'"]
    elif isinstance(ranking, list) and _are_places(ranking):
        raise BadRow("'ranking' must hold the answers themselves, the best first, and not their places in another list")
    elif isinstance(ranking, list) and len(ranking) > 1:
        answers = [as_messages(x, row.place) if isinstance(x, list | dict) else x for x in ranking]
        names = [f"answer {n} of 'ranking'" for n in range(1, len(ranking) + 1)]
    else:
        raise BadRow("'ranking' must be a list of two or more answers, the best first")
    if not (isinstance(prompt, str | None) or is_messages(prompt)):
        raise BadRow("a prompt is text, or a list of messages with role and content")
    for answer, name in zip(answers, names, strict=True):
        if answer is None or answer == []:
            raise BadRow(f"{name} is {'missing' if answer is None else 'empty'}")
    if all(map(is_messages, answers)):
        prompt = _shared_prompt(prompt, answers)
        answers = [reply_answer(chat[-1], name) for chat, name in zip(answers, names, strict=True)]
    elif any(map(is_messages, answers)):
        raise BadRow("the answers must be all text, or all messages")
    else:
        answers = [answer_text(x, name) for x, name in zip(answers, names, strict=True)]
    texts = list(map(flat_text, answers))
    for i, j in itertools.combinations(range(len(texts)), 2):
        if texts[i] == texts[j]:
            raise BadRow(f"{names[i]} and {names[j]} are identical")
    if prompt is None:
        prompt, answers = _split_texts(texts)
    share = 1.0 if preference in (None, "") else _probability(preference)
    places = _ranks(ranks, len(texts)) if ranks is not None else list(range(len(texts)))
    order = sorted(range(len(texts)), key=places.__getitem__, reverse=share < 0.5)
    ranked = tuple(places[n] if share >= 0.5 else -places[n] for n in order)
    best_first = tuple(answers[n] for n in order)
    return Example(row.with_value("prompt", prompt), best_first, prompt_text(prompt), ranked, max(share, 1 - share))


def _are_places(ranking: list[Any]) -> bool:
    texts = sorted(str(x) for x in ranking if not isinstance(x, str))
    return bool(texts) and any(texts == sorted(map(str, range(first, first + len(ranking)))) for first in (0, 1))


def _shared_prompt(prompt: Any, chats: Sequence[list[Any]]) -> Any:
    """Return the prompt of the chats' last replies. The given one is, or leads to, what they share."""
    shared, end = chats[0][:-1], 0
    if any(not are_same(chat[:-1], shared) or chat[-1]["role"] != "assistant" for chat in chats):
        raise BadRow("the answers must differ only in their last message, which is the assistant's")
    if isinstance(prompt, list):
        shared, end = joined(prompt, shared)
    elif prompt and shared and all(message["role"] == "system" for message in shared):
        shared = [*shared, {"role": "user", "content": prompt}]
    return (Closed(shared) if len(shared) > end else shared) or prompt or ""


def _split_texts(texts: Sequence[str]) -> tuple[str, list[str]]:
    """Split off the implied prompt: the whole words with which all texts begin, leaving each at least one."""
    shared = os.path.commonprefix(list(texts))  # noqa: RUF071
    if _TURN in shared:
        shared = shared[: shared.rindex(_TURN) + len(_TURN)]
    elif not all(text[len(shared) :][:1].isspace() for text in texts):
        shared = _without_last_word(shared)
    while shared and not all(text[len(shared) :].strip() for text in texts):
        shared = _without_last_word(shared)
    return Implied(shared), [text[len(shared) :] for text in texts]


def _without_last_word(text: str) -> str:
    """Cut off the last word, which is empty after a space, and the white space before it."""
    word = text.rsplit(maxsplit=1)[-1] if text[-1:].strip() else ""
    return text[: len(text) - len(word)].rstrip()


def _probability(value: Any) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(str(value).replace(",", "."))) <= 1:  # Below 1, a comma can only be a decimal one.
            return share
    raise BadRow(f"'preference' is the probability that 'chosen' is better, from 0 to 1 as in 0.7, not {value!r:.40}")


def _ranks(ranks: Any, count: int) -> list[Any]:
    are_numbers = isinstance(ranks, list) and all(isinstance(x, int | float) and math.isfinite(x) for x in ranks)
    if not are_numbers or len(ranks) != count:
        raise BadRow(f"'ranks' must be a list of {count} numbers, the lowest for the best answer")
    return ranks
