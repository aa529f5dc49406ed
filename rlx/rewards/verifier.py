"""Rewards written in JAX, which let whole training steps run without returning to Python."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rlx.rewards.built_in import text_of

END = -1


class Verifier:
    """Decorates `check(prompt, answer) -> reward`, a JAX function of two texts.

    Each text is a vector of its UTF-8 bytes, followed by one or more entries of -1. The result can
    also be called as an ordinary reward function, which is how models with other tokenizers use it.
    """

    def __init__(self, check: Callable[[jax.Array, jax.Array], jax.Array]) -> None:
        self.__wrapped__ = check
        self.__name__ = check.__name__
        self.over_rows = jax.jit(jax.vmap(check))

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = ([text_of(item) for item in items] for items in (prompts, completions))
        return np.asarray(self.over_rows(*map(as_bytes, texts)), float).tolist()


def as_bytes(texts: Sequence[str]) -> np.ndarray:
    """`[N, width]`. The width is a power of two, so that few shapes are compiled."""
    encoded = [text.encode() for text in texts]
    table = np.full((len(encoded), 1 << max(map(len, encoded)).bit_length()), END, np.int32)
    for row, text in zip(table, encoded, strict=True):
        row[: len(text)] = list(text)
    return table
