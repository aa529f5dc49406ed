"""The one rule for which prompts are held out, and a run's record of those that it trained on."""

import dataclasses
import hashlib
import io
import json
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from rlx.data.rows import PROBLEM, Row, prompt_key, row_json
from rlx.errors import UserError

Item = TypeVar("Item")
Key = TypeVar("Key", int, str)
Keys = frozenset[int]

MAX_SCORED = 256
_SHARE = 0.1
_MAX_HELD_OUT = 256  # Of a fixed set of rows.
_ONE_PROMPT = "the data has one distinct prompt, so none can be held out: add rows or give --eval-data"


def prompt_text(prompt: Any) -> str:
    """Reduce a prompt to what it asks, so that it is the same as text or as a chat, with any white space."""
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        asked = [message for message in prompt if message.get("role") not in ("assistant", "tool")] or prompt
        return "\n".join(prompt_text(message.get("content")) for message in asked)
    return " ".join(unicodedata.normalize("NFC", str(prompt)).split())


def text_key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(text).encode()).digest()[:8])


def row_keys(rows: Sequence[Any], has_environment: bool = False) -> list[int]:
    """Give each row its prompt's key. An environment's prompt may hide the problem, so there the row counts."""
    if has_environment:
        return [text_key(row_json(row)) for row in rows]
    return [text_key(row.get(PROBLEM) or prompt_text(row["prompt"])) for row in rows]


class Past(NamedTuple):
    """What the runs that led to a model did with prompts."""

    trained: Keys = frozenset()
    held_out: Keys = frozenset()
    keeps_first_split: bool = False  # For a run that the first release began, which goes on with that split.


@dataclasses.dataclass(frozen=True)
class PromptRecord:
    """The keys of a run's own prompts, and the `past` of the model that it started from."""

    trained: Keys = frozenset()
    held_out: Keys = frozenset()
    test: Keys = frozenset()
    past: Past = Past()  # noqa: RUF009

    @property
    def inherited(self) -> Past:
        """The past of a run that starts from this one."""
        trained = self.trained | self.past.trained
        return Past(trained, (self.held_out | self.test | self.past.held_out) - trained)

    def to_bytes(self) -> bytes:
        sets = {"trained": self.trained, "held_out": self.held_out, "test": self.test}
        sets |= {"trained_before": self.past.trained, "held_out_before": self.past.held_out}
        arrays: Any = {name: np.array(sorted(keys), np.uint64) for name, keys in sets.items()}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        sets = {name: frozenset(keys.tolist()) for name, keys in np.load(io.BytesIO(content)).items()}
        past = Past(sets["trained_before"], sets["held_out_before"])
        return cls(sets["trained"], sets["held_out"], sets["test"], past)


def held_out_keys(keys: Iterable[int], past: Past, share: float | None = None) -> set[int]:
    """Hold out the prompts whose key lies in the lowest `share` of all possible keys, so that no other row matters.

    What an earlier run held out stays held out, and what it trained on is not. Only where this leaves a side empty,
    as with a handful of prompts, do the lowest keys that there are take its place.
    """
    distinct, share = set(keys), share or _SHARE
    if len(distinct) < 2:
        raise UserError(_ONE_PROMPT)
    unseen = distinct - past.trained or distinct
    by_rule = {key for key in unseen if key < share * 2**64}
    lowest = set(sorted(unseen)[: min(max(1, round(share * len(distinct))), len(distinct) - 1)])
    return next(held for held in (by_rule | (unseen & past.held_out), by_rule, lowest) if held and held != distinct)


def select_by_key(items: Sequence[Item], keys: Sequence[Key], wanted: Collection[Key]) -> list[Item]:
    return [item for item, key in zip(items, keys, strict=True) if key in wanted]


def split(
    items: Sequence[Item], keys: Sequence[int], past: Past, share: float | None = None, limit: int | None = None
) -> tuple[list[Item], list[Item]]:
    """Split a file's items into those to train on, and those of at most `limit` held-out prompts that are scored."""
    held = held_out_keys(keys, past, share)
    return select_by_key(items, keys, set(keys) - held), select_by_key(items, keys, set(sorted(held)[:limit]))


def in_fixed_shuffle(keys: Iterable[str]) -> list[str]:
    """List the distinct keys in an order that looks random, and depends on neither the seed nor the data's order."""
    return sorted(set(keys), key=lambda key: hashlib.sha256(key.encode()).digest())


def split_by_rank(
    items: Sequence[Item], keys: Sequence[str], share: float | None, limit: int | None
) -> tuple[list[Item], list[Item]]:
    """Hold out the first `share` of the shuffled keys, and at most `limit`. The default is a tenth, up to 256."""
    share, limit = (share, limit) if share else (_SHARE, _MAX_HELD_OUT)
    if len(order := in_fixed_shuffle(keys)) < 2:
        raise UserError(_ONE_PROMPT)
    count = max(1, min(limit or len(order), len(order) - 1, round(share * len(order))))
    return select_by_key(items, keys, set(order[count:])), select_by_key(items, keys, set(order[:count]))


def hold_out(rows: Sequence[Row], share: float | None = None) -> tuple[list[Row], list[Row]]:
    """Split a fixed set of rows into (train, held out) of known sizes. A file, which may grow, goes by `split`."""
    return split_by_rank(rows, list(map(prompt_key, rows)), share, _MAX_HELD_OUT)
