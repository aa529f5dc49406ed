"""Completions of any prompts, batch by batch, outside a run."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from rlx.api import memory
from rlx.api.generation import Generation
from rlx.generation.decoding import Decoding
from rlx.generation.engine import Completions, generate
from rlx.models.base import Prompts
from rlx.models.network import Network, Params
from rlx.parallel import devices
from rlx.tasks.prompts import PromptSet

_MOST_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Sample:
    """`token_ids` includes the end token, if there was one. `logprobs` are at the sampling temperature."""

    completion: str
    token_ids: list[int]
    logprobs: list[float]
    truncated: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    generation: Generation
    params: Params  # With a member axis of length 1.

    def groups(self, prompts: PromptSet, size: int, seed: int, start: int = 0) -> Iterator[list[Sample]]:
        """`size` completions of each prompt from the one at `start`. Where it starts changes none of them."""
        decoding, count = self.generation.decoding.replace(group_size=size), len(prompts)
        cache_bytes = self.generation.model.architecture.cache_bytes(prompts.longest, decoding.max_new_tokens, size)
        rows = max(1, min(devices.activation_budget() // (2 * cache_bytes), _MOST_ROWS // size, count))
        for first in range(start - start % rows, count, rows):
            batch = prompts.encode(np.minimum(first + np.arange(rows), count - 1))
            inputs = devices.stack_members([(batch, jax.random.PRNGKey(seed), decoding, first)])
            with memory.explaining(memory.IN_SAMPLING):
                drawn = devices.member(self._draw(self.params, *inputs), 0)
            for row in range(max(start - first, 0), min(rows, count - first)):
                yield [self._sample(drawn, (row, place)) for place in range(size)]

    def _sample(self, drawn: Completions, at: tuple[int, int]) -> Sample:
        ids, logprobs = (x[at][drawn.mask[at]].tolist() for x in (drawn.tokens, drawn.logprobs))
        text = self.generation.stopping.trim(self.generation.model.tokenizer.decode([ids])[0])
        return Sample(text, ids, logprobs, drawn.truncated[at].item())

    @functools.cached_property
    def _draw(self) -> Any:
        network = Network(self.generation.model.architecture, self.generation.dtype)

        def draw(params: Params, batch: Prompts, key: jax.Array, decoding: Decoding, first: Any) -> Completions:
            return generate(network.bind(params), batch, key, decoding, self.generation.stopping, first)

        return devices.compile_step(draw)
