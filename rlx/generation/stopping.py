"""When a completion ends: an automaton over tokens, so that stop strings work in a compiled loop."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rlx.errors import UserError
from rlx.models.tokenizer import Tokenizer, utf8

STOPPED = -1


@dataclasses.dataclass(frozen=True)
class Stopping:
    """An automaton in which `transitions[state, token]` is the next state, or STOPPED. It starts in state 0.

    A state is the longest ending of the text so far that begins a stop string.
    """

    transitions: np.ndarray
    strings: Sequence[str]

    @classmethod
    def build(cls, tokenizer: Tokenizer, vocab_size: int, strings: Sequence[str] = ()) -> "Stopping":
        if "" in strings:
            raise UserError("a stop string cannot be empty")
        stops = tuple(map(utf8, strings))
        # In one order in every process, or the compiled sampler would not be found in the cache.
        beginnings = sorted({b"", *(s[:n] for s in stops for n in range(len(s)))}, key=lambda b: (len(b), b))
        # An id that the model has and the tokenizer lacks adds no text, and so keeps the state.
        transitions = np.repeat(np.arange(len(beginnings), dtype=np.int32)[:, None], vocab_size, axis=1)
        if stops:
            by_byte = np.array([[_next(b + bytes([n]), stops, beginnings) for n in range(256)] for b in beginnings])
            by_byte = np.vstack([by_byte, np.full(256, STOPPED)])  # Row -1: once stopped, always stopped.
            for token, spelling in tokenizer.token_bytes.items():
                states = np.arange(len(beginnings))
                for byte in spelling:
                    states = by_byte[states, byte]
                transitions[:, token : token + 1] = states[:, None]
        transitions[:, list(tokenizer.end_ids)] = STOPPED
        return cls(transitions, strings)

    def trim(self, text: str) -> str:
        """Cut what the last token added after a stop string. The string itself stays, as in transformers."""
        ends = [text.index(stop) + len(stop) for stop in self.strings if stop in text]
        return text[: min(ends, default=None)]


def _next(text: bytes, stops: tuple[bytes, ...], beginnings: list[bytes]) -> int:
    if text.endswith(stops):
        return STOPPED
    return max(state for state, beginning in enumerate(beginnings) if text.endswith(beginning))
