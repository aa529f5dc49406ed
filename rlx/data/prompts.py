"""Rows turned into the token ids that a model is asked to continue."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlx.data import turns
from rlx.data.formats.cells import as_value
from rlx.data.formats.rows import FileRow
from rlx.data.messages import Answer, is_messages, normalized, tool_schemas
from rlx.data.rows import Row, row_location
from rlx.errors import UserError
from rlx.models.base import Prompts
from rlx.models.chat import MARK, Messages, filled, from_json
from rlx.models.tokenizer import BREAK, Tokenizer, utf8

SMALLEST_BUCKET = 16  # Tokens.
# In `\boxed{answer}` the word shows the model a format. To fill it in would give the answer away.
_FIELD = re.compile(r"(?<!\\boxed)(?<!\\boxed\{)(?<!\\boxed\{\\text)\{([^{}]+)\}")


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
        messages = self._messages(row)
        if not self.is_chat(row):
            return "\n\n".join([message["content"] for message in messages])
        return turns.prompt_text(messages, functools.partial(self._render_chat, row, tokenizer), tokenizer)

    def is_chat(self, row: Row) -> bool:
        """Tell whether a row's prompt goes through the chat template."""
        return self.chat or not isinstance(row["prompt"], str)

    def reply_ids(self, row: Row, answer: Answer, tokenizer: Tokenizer) -> list[int]:
        """Encode what the model must write after a row's prompt to give this answer, with one end token."""
        return self.encode_replies([(row, self.render(row, tokenizer), answer)], tokenizer)[0]

    def encode_replies(self, asked: Sequence[tuple[Row, str, Answer]], tokenizer: Tokenizer) -> list[list[int]]:
        """Do as `reply_ids` for many answers, each given after its row and that row's rendered prompt."""
        replies = []
        for row, prompt, answer in asked:
            messages = self._messages(row) if prompt and self.is_chat(row) else []
            render = functools.partial(self._render_chat, row, tokenizer)
            replies.append(turns.reply_text(prompt, messages, answer, render, tokenizer))
        encoded = tokenizer.encode_after([prompt for _, prompt, _ in asked], [text for text, _ in replies])
        return [ids + end for ids, (_, end) in zip(encoded, replies, strict=True)]

    def between(self, row: Row, messages: Messages, tokenizer: Tokenizer) -> str:
        """Return all that the template writes between two turns of the assistant that have `messages` between them."""
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
        return self._render_chat(row, tokenizer, [*before, *messages], True, tools=None).partition(MARK)[2]

    def _messages(self, row: Row) -> Messages:
        prompt = row["prompt"]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else normalized(prompt, "a prompt")
        if not is_messages(messages):
            raise UserError(f"{row_location(row)}: a prompt is text, or a list of messages with role and content")
        if self.template is not None:
            asked = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            asked["content"] = _fill(self.template, row, asked["content"])
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def _render_chat(self, row: Row, tokenizer: Tokenizer, messages: Messages, asks: bool, **fixed: Any) -> str:
        own = filled(from_json(as_value(row.get("chat_template_kwargs"), "a row"))) or {}
        try:
            if not isinstance(own, dict):
                raise UserError(f"chat_template_kwargs must be a JSON object, not {own!r:.60}")
            variables = {**(self.variables or {}), **own, "messages": messages, "add_generation_prompt": asks}
            cells = (row.get("tools"), row.get("functions"), variables.get("tools"))
            variables["tools"] = next(filter(None, map(tool_schemas, cells)), None)
            return tokenizer.render_chat(**variables | fixed)
        except UserError as error:
            raise UserError(f"{row_location(row)}: {error}") from error

    def unknown_fields(self, row: Row) -> list[str]:
        return [name for name in re.findall(r"(?<!\w)\{(\w+)\}", self.template or "") if name not in row]


def _fill(template: str, row: Row, prompt: str) -> str:
    """Fill in the names of columns and nothing else, so that `\\boxed{}` and JSON need no escaping."""
    if not any(name in row for name in _FIELD.findall(template)):
        raise UserError(f"--prompt-template must hold {{prompt}} or another column: {', '.join(row)}")

    def value(field: re.Match[str]) -> str:
        found = prompt if field[1] == "prompt" else as_value(row.get(field[1], field[0]), "a row")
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


def padded_length(length: int, smallest: int = SMALLEST_BUCKET) -> int:
    """Round a length up to a power of two, so that few shapes are compiled."""
    return max(smallest, 1 << (length - 1).bit_length())


class PromptSet:
    """The rows whose prompts have at most `limit` tokens. `skipped` counts the others."""

    def __init__(
        self, rows: Sequence[Row], form: PromptFormat, tokenizer: Tokenizer, limit: int, kind: str = "given"
    ) -> None:
        self._form, self._tokenizer = form, tokenizer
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

    def encode_replies(self, indices: np.ndarray, answers: Sequence[Answer]) -> list[list[int]]:
        asked = [(self.rows[index], self._texts[index], x) for index, x in zip(indices, answers, strict=True)]
        return self._form.encode_replies(asked, self._tokenizer)

    def draw(self, seed: int, position: int, count: int) -> np.ndarray:
        return draw_indices(len(self), seed, position, count)


def draw_indices(size: int, seed: int, position: int, count: int) -> np.ndarray:
    """Draw from an endless stream that visits every index below `size` once an epoch, in a new order each time."""
    epochs, offsets = np.divmod(np.arange(position, position + count), size)
    return np.concatenate([_order(seed, epoch, size)[offsets[epochs == epoch]] for epoch in np.unique(epochs)])


@functools.lru_cache(maxsize=256)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.int32)
