"""A prompt with one answer to imitate, or with several that were compared."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.data.formats.rows import Rows
from rlx.data.messages import Answer, as_answer, flat_text, tool_schemas
from rlx.data.rows import Row, hash_rows
from rlx.errors import UserError
from rlx.models.chat import Messages, cleaned


class Example(NamedTuple):
    row: Row  # Its `prompt` is text, messages, or "" where the answers stand alone.
    answers: tuple[Answer, ...]  # The best first.
    group: str  # Examples that share this share a prompt, and are held out together.
    ranks: tuple[float, ...] = ()  # Equal ones are ties. Empty where there are none.
    preference: float = 1.0  # The probability that an answer is better than one that is ranked below it.

    @property
    def texts(self) -> list[str]:
        return list(map(flat_text, self.answers))

    @property
    def wins(self) -> np.ndarray:
        """The matrix `[K, K]` of the probability that answer i is better than answer j."""
        ranks = np.array(self.ranks or range(len(self.answers)))
        return 0.5 + (self.preference - 0.5) * np.sign(ranks[None] - ranks[:, None])

    def share_won_by_longer(self) -> float:
        """Return the accuracy of always choosing the answer with more characters."""
        pairs, wins, texts = itertools.combinations(range(len(self.answers)), 2), self.wins, self.texts
        signs = [np.sign(len(texts[i]) - len(texts[j])) * np.sign(wins[i, j] - 0.5) for i, j in pairs]
        return float(np.mean(signs) + 1) / 2


class BadRow(Exception):
    """A row that cannot be used. Its message continues a sentence that begins with the row's place."""


def read_each_row(rows: Rows, read: Callable[[int], Iterable[Example]], skip_bad_rows: bool) -> list[Example]:
    """Collect the examples that `read` gives for each row's index. Stop at bad rows, or leave them out with a note."""
    examples, faults = list[Example](), []
    for at, row in enumerate(rows):
        try:
            examples += read(at)
        except BadRow as fault:
            faults.append(f"{row.place}: {fault}")
    if faults:
        listed = "; ".join(faults[:5]) + (f"; and {len(faults) - 5} more" if len(faults) > 5 else "")
        if not (skip_bad_rows and examples):
            raise UserError(listed + (". In training, --skip-bad-rows leaves such rows out" if examples else ""))
        rows.notes.append(f"left out {len(faults)} of {len(rows)} rows: {listed}")
    return examples


def answer_text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise BadRow(f"{name} is missing")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{name} must be text, or a list of messages with role and content")
    if not str(value).strip():
        raise BadRow(f"{name} is empty")
    return str(value)


def reply_answer(message: Any, name: str) -> Answer:
    return answer_text(answer, name) if isinstance(answer := as_answer(message), str) else answer


def chat_prompt(prompt: Any) -> Messages:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}] if prompt else []


def are_same(first: Messages, second: Messages) -> bool:
    return list(map(cleaned, first)) == list(map(cleaned, second))


def joined(opening: list[Any], chat: list[Any]) -> tuple[list[Any], int]:
    """Join a prompt to a chat that repeats or follows it, and say where it ends. Either may hold the system message."""
    (system, opening), (own_system, chat) = _apart_from_system(opening), _apart_from_system(chat)
    system, repeats = own_system or system, are_same(chat[: len(opening)], opening)
    return [*system, *(chat if repeats else [*opening, *chat])], len(system) + len(opening)


def _apart_from_system(chat: list[Any]) -> tuple[list[Any], list[Any]]:
    system = list(itertools.takewhile(lambda message: message["role"] == "system", chat))
    return system, chat[len(system) :]


def example_groups(examples: Sequence[Example]) -> list[str]:
    return [example.group for example in examples]


def tool_names(examples: Sequence[Example]) -> list[str]:
    """List the tools that the examples offer or call."""
    names = set[str]()
    for row, answers, *_ in examples:
        messages = [x for x in (*chat_prompt(row["prompt"]), *answers) if isinstance(x, dict)]
        found = [*tool_schemas(row.get("tools")), *(call for x in messages for call in x.get("tool_calls") or ())]
        names.update(str(x.get("function", x)["name"]) for x in found)
    return sorted(names)


def hash_examples(examples: Sequence[Example]) -> str:
    return hash_rows([{**x._asdict(), "row": x.row if isinstance(x.row, dict) else dict(x.row)} for x in examples])
