"""Examples as tokens, in padded batches."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from rlx.data.examples import Example
from rlx.data.prompts import SMALLEST_BUCKET, PromptFormat, draw_indices, padded_length
from rlx.errors import UserError
from rlx.models.base import Prompts
from rlx.models.source import ModelSource
from rlx.models.tokenizer import Tokenizer
from rlx.parallel import devices

_TEXTS_AT_ONCE, _MAX_ANSWER_TOKENS = 4096, 1024


class Batch(NamedTuple):
    """B prompts with K answers each, which share the prompt's computation."""

    prompts: Prompts
    tokens: Any  # [B, K, T]
    mask: Any  # [B, K, T]: the tokens that count. An example with fewer answers has none in the rest.
    wins: Any  # [B, K, K]: the probability that answer i is better than answer j.


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch: ...


class Encoded(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]
    prompt_is_cut: bool
    answer_is_cut: bool


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The tokeniser of examples. A prompt over its limit loses its beginning, and an answer its end."""

    tokenizer: Tokenizer
    form: PromptFormat
    prompt_limit: int
    answer_limit: int
    always_opens: bool = False  # Every text follows a start token, so it reads alike wherever its prompt ends.

    def prompt_text(self, example: Example) -> str:
        return self.form.render(example.row, self.tokenizer) if example.row["prompt"] else ""

    def __call__(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        for at in range(0, len(examples), _TEXTS_AT_ONCE):
            part = examples[at : at + _TEXTS_AT_ONCE]
            texts = list(map(self.prompt_text, part))
            asked = [(e.row, text, x) for text, e in zip(texts, part, strict=True) for x in e.answers]
            replies = iter(self.form.encode_replies(asked, self.tokenizer))
            for example, prompt in zip(part, self.tokenizer.encode(texts), strict=True):
                yield self._within_limits(prompt, [next(replies) for _ in example.answers])

    def _within_limits(self, prompt: list[int], answers: list[list[int]]) -> Encoded:
        opening = self.tokenizer.opening
        if not opening and (self.always_opens or not prompt):
            if len(answers) == 1 and len(answers[0]) > 1 and not self.always_opens:
                prompt, answers = answers[0][:1], [answers[0][1:]]  # Plain text, as the sampler will read it.
            else:
                opening = self.tokenizer.closing or [0]
                prompt = opening + prompt
        over = len(prompt) - self.prompt_limit
        kept = (opening + prompt[len(opening) + over :])[-self.prompt_limit :] if over > 0 else prompt
        is_cut = any(len(ids) > self.answer_limit for ids in answers)
        return Encoded(kept, [ids[: self.answer_limit] for ids in answers], over > 0, is_cut)


def build_encoder(options: Any, model: ModelSource, always_opens: bool) -> Encoder:
    """Make a run's encoder. A position is kept free, since a reward model reads one token past the answer."""
    room = model.architecture.context - 1
    if options.max_new_tokens and options.max_new_tokens >= room:
        raise UserError(f"--max-new-tokens {options.max_new_tokens} leaves no room for a prompt in {room} tokens")
    answer_length = options.max_new_tokens or min(_MAX_ANSWER_TOKENS, room // 2)
    prompt_length = min(options.max_prompt_tokens or room, room - answer_length)
    return Encoder(
        model.tokenizer, PromptFormat.from_options(options, model.tokenizer), prompt_length, answer_length, always_opens
    )


def widest_encoder(options: Any, model: ModelSource, always_opens: bool) -> Encoder:
    """Make an encoder for scoring. A run's limits only saved time, and a policy could write anything after them."""
    usual = build_encoder(options.model_copy(update={"max_new_tokens": None, "max_prompt_tokens": None}), model, False)
    limits = {"max_new_tokens": max(usual.answer_limit, options.max_new_tokens or 0), "max_prompt_tokens": None}
    return build_encoder(options.model_copy(update=limits), model, always_opens)


class ExampleSet:
    """Tokenised examples. `is_fixed` pads no further than the longest, and passing sets omit it to share shapes."""

    def __init__(self, examples: Sequence[Example], encoder: Encoder, is_fixed: bool = True) -> None:
        self.examples, self.encoder, self.counts = list[Example](), encoder, collections.Counter[str]()
        self._prompts, self._answers = list[np.ndarray](), list[list[np.ndarray]]()
        for example, encoded in zip(examples, encoder(examples), strict=True):
            if is_fixed and len(encoded.answers) > 1 and all(x == encoded.answers[0] for x in encoded.answers):
                self.counts["too_long"] += 1  # Nothing is left to tell its answers apart.
                continue
            self.counts.update(prompts_cut=int(encoded.prompt_is_cut), answers_cut=int(encoded.answer_is_cut))
            self.examples.append(example)
            self._prompts.append(np.array(encoded.prompt, np.int32))
            self._answers.append([np.array(ids, np.int32) for ids in encoded.answers])
        self.lengths = np.array([(len(p), max(map(len, a))) for p, a in zip(self._prompts, self._answers, strict=True)])
        self.max_answers = max(map(len, self._answers), default=0)
        limits = (encoder.prompt_limit, encoder.answer_limit)
        self.longest = tuple(self.lengths.max(0).tolist()) if is_fixed and self.examples else limits

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> Batch:
        needed = zip(self.lengths[indices].max(0).tolist(), self.longest, strict=True)
        prompt_length, answer_length = (min(padded_length(length), limit) for length, limit in needed)
        shape = (len(indices), self.max_answers, answer_length)
        tokens, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
        wins = np.zeros((*shape[:2], self.max_answers), np.float32)
        for row, index in enumerate(indices):
            for place, ids in enumerate(self._answers[index]):
                tokens[row, place, : len(ids)], mask[row, place, : len(ids)] = ids, True
            wins[row, : place + 1, : place + 1] = self.examples[index].wins
        return Batch(
            Prompts.pad([self._prompts[index].tolist() for index in indices], prompt_length), tokens, mask, wins
        )


def step_batch(examples: Examples, rows: int, seed: int, step: int) -> tuple[np.ndarray, Batch]:
    """Draw a step's examples, and return their indices and their batch."""
    indices = draw_indices(len(examples), seed, step * rows, rows)
    return indices, examples.batch(indices, np.random.default_rng([seed, step, 1]))


def stack_batches(batches: Sequence[Batch]) -> Batch:
    """Stack batches along a member axis, each padded to the longest."""
    prompt_length, answer_length = (
        max(x.prompts.mask.shape[-1] for x in batches),
        max(x.mask.shape[-1] for x in batches),
    )

    def padded(batch: Batch) -> Batch:
        prompts = Prompts(*(np.pad(x, [(0, 0), (prompt_length - x.shape[-1], 0)]) for x in batch.prompts))
        tokens, mask = (
            np.pad(x, [(0, 0), (0, 0), (0, answer_length - x.shape[-1])]) for x in (batch.tokens, batch.mask)
        )
        return Batch(prompts, tokens, mask, batch.wins)

    return devices.stack_members(list(map(padded, batches)))


def over_batches(function: Callable[[Batch], Any], examples: Examples, rows: int, axis: int = 0) -> Any:
    """Apply `function` to `rows` examples of like length at a time, and join the results in order along `axis`."""
    count, lengths = len(examples), getattr(examples, "lengths", None)
    order = np.arange(count) if lengths is None else np.lexsort(np.ceil(np.log2(lengths.clip(SMALLEST_BUCKET))).T)
    rng, parts = np.random.default_rng(0), []
    for first in range(0, count, rows):
        indices = order[np.minimum(first + np.arange(rows), count - 1)]  # The last batch keeps the shape.
        parts.append(jax.device_get(function(examples.batch(indices, rng))))
    return jax.tree.map(lambda *xs: np.concatenate(xs, axis).take(np.argsort(order), axis), *parts)
