"""Rewards written in JAX, which let whole training steps run without returning to Python."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rlx.config.schema import function_name
from rlx.rewards.built_in import completion_text

END = -1


class Verifier:
    """A reward written in JAX, which lets whole training steps stay on the device. Use it as a decorator.

    `check(prompt, answer)` scores one completion, and returns a scalar or a boolean. `prompt` `[P]` and `answer` `[T]`
    are int32 vectors of UTF-8 bytes, each followed by one or more entries of -1, so their lengths say nothing about
    the texts. It runs under `jax.jit` and `jax.vmap`. A model that does not read bytes calls the result as an
    ordinary reward function:

    >>> count_a = Verifier(lambda prompt, answer: (answer == ord("a")).sum())
    >>> count_a(prompts=["Fruit:", "Fruit:"], completions=["banana", "fig"])
    [3.0, 0.0]
    """

    def __init__(self, check: Callable[[jax.Array, jax.Array], jax.Array]) -> None:
        self.__wrapped__ = check
        self.__name__ = function_name(check)
        self.over_rows = jax.jit(jax.vmap(check))

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = ([completion_text(item) for item in items] for items in (prompts, completions))
        return np.asarray(self.over_rows(*map(as_bytes, texts)), float).tolist()


def as_bytes(texts: Sequence[str]) -> np.ndarray:
    """Encode N texts as UTF-8 bytes `[N, width]`, padded with END to a power of two so that few shapes are compiled."""
    encoded = [text.encode() for text in texts]
    table = np.full((len(encoded), 1 << max(map(len, encoded)).bit_length()), END, np.int32)
    for row, text in zip(table, encoded, strict=True):
        row[: len(text)] = list(text)
    return table
