"""A module of one's own and its tokenizer, as a ModelSource."""

from collections.abc import Callable, Mapping
from typing import Any

import tokenizers

from rlx.errors import UserError
from rlx.models.own_architecture import OwnArchitecture
from rlx.models.source import ModelSource
from rlx.models.tokenizer import Tokenizer, byte_tokenizer

_END_TOKENS = ("<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


def source_of_module(module: Any, tokenizer: Tokenizer | tokenizers.Tokenizer | None = None) -> ModelSource:
    """Take a copy of a module with its present weights. It reads bytes unless it is given a tokenizer."""
    architecture = OwnArchitecture(module, type(module).__name__, {}, None)
    return ModelSource(
        _fitting(architecture, tokenizer := _as_tokenizer(tokenizer)), tokenizer, lambda: architecture.params
    )


def source_of_function(make: Callable[[int], Any], name: str, origin: Mapping[str, Any]) -> ModelSource:
    """Take the function that builds a module from a seed. The module reads bytes, and is not trained yet."""
    return ModelSource(_fitting(OwnArchitecture(make(0), name, origin, make), byte_tokenizer()), byte_tokenizer(), None)


def _fitting(architecture: OwnArchitecture, tokenizer: Tokenizer) -> OwnArchitecture:
    size, wanted = architecture.vocab_size, tokenizer.model_vocab_size or tokenizer.size
    if size < wanted or (size > wanted and tokenizer.ids_are_bytes):  # Other vocabularies are often padded.
        raise UserError(f"the model {architecture.name} must return logits [N, T, {wanted}], not [N, T, {size}]")
    return architecture


def _as_tokenizer(given: Any) -> Tokenizer:
    if isinstance(given, Tokenizer | None):
        return given or byte_tokenizer()
    if not isinstance(given, tokenizers.Tokenizer):
        raise UserError(f"the tokenizer must be a model's `tokenizer` or a tokenizers.Tokenizer, not {given!r:.60}")
    ends = {token: index for token in _END_TOKENS if (index := given.token_to_id(token)) is not None}
    if not ends:
        raise UserError(f"the tokenizer needs a token that ends a text: add one of {', '.join(_END_TOKENS)}")
    return Tokenizer(given.to_str(), [*ends.values()], special_tokens={"eos_token": next(iter(ends))})
