"""Rows turned into the token ids that a model is asked to continue."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlx.data.formats.rows import FileRow
from rlx.data.rows import Row, is_messages, row_location
from rlx.errors import UserError
from rlx.models.base import Prompts
from rlx.models.chat import Message, Messages
from rlx.models.tokenizer import BREAK, Tokenizer, utf8

_FIELD = re.compile(r"\{([^{}]+)\}")
_MARK = "RLXMARK"


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """How a row becomes text: first the template, then the system prompt in front, then the chat template."""

    chat: bool
    system_prompt: str | None = None
    template: str | None = None
    variables: Mapping[str, Any] | None = None  # For the chat template. A row's own come first.

    @classmethod
    def from_options(cls, options: Any, tokenizer: Tokenizer) -> "PromptFormat":
        if options.chat and tokenizer.chat_template is None:
            raise UserError("this model has no chat template, so its prompts must be plain text")
        chat = tokenizer.is_chat_model if options.chat is None else options.chat
        return cls(chat, options.system_prompt or None, options.prompt_template or None, options.chat_template_kwargs)

    def render(self, row: Row, tokenizer: Tokenizer) -> str:
        prompt = row["prompt"]
        if not (isinstance(prompt, str) or is_messages(prompt)):
            raise UserError(f"{row_location(row)}: a prompt is text, or a list of messages with role and content")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.template is not None:
            filled = _fill(self.template, row, messages[-1]["content"])
            messages[-1] = {**messages[-1], "content": filled}
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        if isinstance(prompt, str) and not self.chat:
            return "\n\n".join([message["content"] for message in messages])
        return tokenizer.render_chat(messages, **self._variables(row))

    def is_chat(self, row: Row) -> bool:
        """Tell whether a row's prompt goes through the chat template."""
        return self.chat or not isinstance(row["prompt"], str)

    def reply_ids(self, row: Row, answer: str | Message, tokenizer: Tokenizer) -> list[int]:
        """Encode what the model must write after a row's prompt to give this answer, up to its end token."""
        if isinstance(answer, str):
            return tokenizer.encode([answer], as_prompt=False)[0] + tokenizer.closing
        asked, variables = [{"role": "user", "content": "?"}], self._variables(row)
        text = tokenizer.render_chat([*asked, answer], False, **variables)
        text = text.removeprefix(tokenizer.render_chat(asked, **variables)).rstrip()
        return tokenizer.encode([text], as_prompt=False)[0]

    def between(self, row: Row, messages: Messages, tokenizer: Tokenizer) -> str:
        """Return all that the template writes between two turns of the assistant that have `messages` between them."""
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        variables = self._variables(row) | {"tools": None}
        return tokenizer.render_chat([*before, *messages], **variables).partition(_MARK)[2]

    def _variables(self, row: Row) -> dict[str, Any]:
        return {**(self.variables or {}), **(row.get("chat_template_kwargs") or {}), "tools": row.get("tools") or None}

    def unknown_fields(self, row: Row) -> list[str]:
        return [name for name in re.findall(r"(?<!\w)\{(\w+)\}", self.template or "") if name not in row]


def _fill(template: str, row: Row, prompt: str) -> str:
    """Fill in the names of columns and nothing else, so that `\\boxed{}` and JSON need no escaping."""
    if not any(name in row for name in _FIELD.findall(template)):
        raise UserError(f"--prompt-template must hold {{prompt}} or another column: {', '.join(row)}")

    def value(field: re.Match[str]) -> str:
        found = prompt if field[1] == "prompt" else row.get(field[1], field[0])
        return "" if found is None else str(found)

    return _FIELD.sub(value, template)


def _token_counts(texts: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    """Count each text's tokens. Where ids are bytes, only a text with a special token needs the slow tokenizer."""
    specials = [*tokenizer.special_tokens.values(), BREAK]
    if tokenizer.ids_are_bytes:
        return [
            len(tokenizer.encode([text])[0] if any(map(text.__contains__, specials)) else utf8(text)) for text in texts
        ]
    return [len(ids) for at in range(0, len(texts), 4096) for ids in tokenizer.encode(texts[at : at + 4096])]


def padded_length(length: int, smallest: int) -> int:
    """Round a length up to a power of two, so that few shapes are compiled."""
    return max(smallest, 1 << (length - 1).bit_length())


class PromptSet:
    """The rows whose prompts have at most `limit` tokens. `skipped` counts the others."""

    def __init__(
        self, rows: Sequence[Row], form: PromptFormat, tokenizer: Tokenizer, limit: int, kind: str = "given"
    ) -> None:
        self._tokenizer = tokenizer
        texts = [form.render(row, tokenizer) for row in rows]
        lengths = _token_counts(texts, tokenizer)
        if 0 in lengths:
            row = rows[lengths.index(0)]
            place = row.place if isinstance(row, FileRow) else f"the row {row!r:.80}"
            raise UserError(f"the prompt of {place} is empty, so there is nothing to continue")
        kept = [index for index, length in enumerate(lengths) if length <= limit]
        if not kept:
            raise UserError(
                f"every {kind} prompt is longer than the {limit} tokens that --max-prompt-tokens and the model's "
                f"context allow: the shortest has {min(lengths)}"
            )
        self.rows = [rows[index] for index in kept]
        self.skipped = len(rows) - len(kept)
        self.longest = max(lengths[index] for index in kept)
        self.mean_length = sum(lengths[index] for index in kept) / len(kept)
        self._texts = [texts[index] for index in kept]

    def __len__(self) -> int:
        return len(self.rows)

    def text(self, index: int) -> str:
        return self._texts[index]

    def encode(self, indices: np.ndarray) -> Prompts:
        """Tokenise the prompts at `indices` `[...]`, padded to the set's longest so that one shape is compiled."""
        padded = Prompts.pad(self._tokenizer.encode([self._texts[index] for index in indices.flat]), self.longest)
        return Prompts(*(array.reshape(*indices.shape, -1) for array in padded))

    def draw(self, seed: int, position: int, count: int) -> np.ndarray:
        return draw_indices(len(self), seed, position, count)


def draw_indices(size: int, seed: int, position: int, count: int) -> np.ndarray:
    """Draw from an endless stream that visits every index below `size` once an epoch, in a new order each time."""
    epochs, offsets = np.divmod(np.arange(position, position + count), size)
    return np.concatenate([_order(seed, epoch, size)[offsets[epochs == epoch]] for epoch in np.unique(epochs)])


@functools.lru_cache(maxsize=256)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.int32)
