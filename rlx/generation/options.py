"""The options of sampling, and a model's prompt format, decoding and stops that follow from them."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, Json, NonNegativeFloat

from rlx.config.schema import DERIVED, Count, Follows, OneOrMore, Options, Size, Text
from rlx.data.prompts import PromptFormat, PromptSet, padded_length
from rlx.data.rows import Row
from rlx.errors import UserError
from rlx.generation.decoding import Decoding
from rlx.generation.stopping import Stopping
from rlx.io.console import Display
from rlx.models.base import Prompts
from rlx.models.source import ModelSource

_MAX_NEW_TOKENS = 256


class FormatOptions(Options):
    chat: Annotated[bool | None, Follows("model")] = None
    """Put text prompts in the model's chat template. Default: if it has one (for `sample`, if a run did)."""
    system_prompt: str | None = None
    """A system message for prompts that have none. Without chat, a paragraph in front of the prompt."""
    prompt_template: str | None = None
    """Text around each prompt, in which {prompt} and the names of other columns in braces are filled in."""
    chat_template_kwargs: Annotated[dict[str, Any] | Json[dict[str, Any]] | None, Follows("model")] = None
    """Variables for the chat template, as JSON such as {"enable_thinking": false}. A row's own come first."""
    dtype: Literal["float32", "bfloat16"] = DERIVED
    """The compute dtype. Weights stay float32. Default: bfloat16 on accelerators, else float32."""


class GenerationOptions(FormatOptions):
    seed: Count = 0
    """The random seed, which fixes the initial weights, the order of the prompts and every sample."""
    max_new_tokens: Annotated[Size, Follows("task options")] = DERIVED
    """The maximum number of tokens in a completion. Default: the task's, else 256."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. 0 always takes the likeliest token, and cannot be used in training."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling: draw only from the smallest set of likeliest tokens whose total probability reaches this."""
    stop: Annotated[list[Text], OneOrMore] = []
    """Strings that end a completion, as the model's end token does. The string stays in the text."""

    @property
    def nucleus(self) -> float | None:
        """The value of top_p, or None where it keeps every token and so needs no sorting."""
        return self.top_p if self.top_p < 1 else None


@dataclasses.dataclass(frozen=True)
class Generation:
    model: ModelSource
    form: PromptFormat
    stopping: Stopping
    decoding: Decoding  # For groups of one.
    dtype: str

    @classmethod
    def resolve(cls, options: GenerationOptions, model: ModelSource, stopping: Stopping | None = None) -> "Generation":
        """Fill in the model's defaults. `stopping`, from an earlier call with the same stops, saves building it."""
        tokenizer, context = model.tokenizer, model.architecture.context
        limit = options.max_new_tokens or min(_MAX_NEW_TOKENS, context // 2)
        if limit >= context:
            raise UserError(f"--max-new-tokens {limit} leaves no room for a prompt in the model's {context} tokens")
        return cls(
            model,
            PromptFormat.from_options(options, tokenizer),
            stopping or Stopping.build(tokenizer, model.architecture.vocab_size, options.stop),
            Decoding(options.temperature, options.nucleus, 1, limit),
            model.dtype(options.dtype),
        )

    @property
    def room(self) -> int:
        """The most tokens that a prompt may have."""
        return self.model.architecture.context - self.decoding.max_new_tokens

    def bucket(self, prompt_tokens: int) -> int:
        """Round a prompt's length up to one of a few widths, so that few programs are compiled."""
        return min(padded_length(prompt_tokens), self.room)

    def render(self, row: Row) -> str:
        return self.form.render(row, self.model.tokenizer)

    def encode(self, rows: Sequence[Row]) -> Prompts:
        """Tokenise every row's prompt. One that cannot be used is an error, since the caller counts on their order."""
        ids = self.model.tokenizer.encode([self.render(row) for row in rows])
        for index, length in enumerate(map(len, ids)):
            if length == 0:
                raise UserError(f"prompt {index} is empty, so there is nothing to continue")
            if length > self.room:
                raise UserError(
                    f"prompt {index} has {length} tokens, and the model's context leaves {self.room} "
                    f"beside max_new_tokens={self.decoding.max_new_tokens}"
                )
        return Prompts.pad(ids, self.bucket(max(map(len, ids))))

    def prompts(self, rows: Sequence[Row], limit: int | None, kind: str, display: Display) -> PromptSet:
        limit = min(limit or self.room, self.room)
        prompts = PromptSet(rows, self.form, self.model.tokenizer, limit, kind)
        if unknown := self.form.unknown_fields(rows[0]):
            display.warn(f"{{{unknown[0]}}} in --prompt-template is not a column, so it stays as it is")
        if prompts.skipped:
            display.warn(f"left out {prompts.skipped} of {len(rows)} {kind} prompts, longer than {limit} tokens")
        return prompts
