"""Sample completions of any prompts, batch by batch, outside a run."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from rlx.data.prompts import PromptSet
from rlx.generation.decoding import Decoding
from rlx.generation.engine import Completions, generate
from rlx.generation.options import Generation
from rlx.generation.stopping import Stopping
from rlx.models.base import Prompts
from rlx.models.network import Network, Params
from rlx.parallel import devices
from rlx.parallel.memory import IN_SAMPLING, explaining_out_of_memory

_MAX_ROWS = 1024  # On a device.


@dataclasses.dataclass(frozen=True)
class Sample:
    """One completion. `token_ids` includes its end token, if any, and `logprobs` are at the sampling temperature."""

    completion: str
    token_ids: list[int]
    logprobs: list[float]
    truncated: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Drawn:
    """G completions of each of B prompts. The arrays are read-only NumPy, and 0 wherever `mask` is not set."""

    texts: list[list[str]]
    tokens: np.ndarray  # [B, G, T], where T is `max_new_tokens`.
    mask: np.ndarray  # [B, G, T]. The token that ends a completion is inside it.
    logprobs: np.ndarray  # [B, G, T], at the sampling temperature (1 if greedy), before top-p.
    entropies: np.ndarray  # [B, G, T], of the same distributions.
    truncated: np.ndarray  # [B, G]: reached the length limit without ending.
    prompts: Prompts  # Token ids `[B, P]`, padded on the left, and their mask.
    seed: int  # With which `generate` draws the same again.
    generation: Generation = dataclasses.field(repr=False)
    prompt_keys: Any = dataclasses.field(default=None, repr=False)  # [B], for the record of what was trained on.

    @property
    def temperature(self) -> float:
        """The temperature of `logprobs`."""
        return self.generation.decoding.temperature or 1.0

    def select(self, groups: Any) -> "Drawn":
        """Keep some groups, such as a minibatch, by a slice, a list of indices or a boolean mask."""
        chosen = np.atleast_1d(np.arange(len(self.texts))[groups])
        names = ("tokens", "mask", "logprobs", "entropies", "truncated", "prompts", "prompt_keys")
        kept = jax.tree.map(lambda x: _read_only(x[chosen]), {name: getattr(self, name) for name in names})
        return dataclasses.replace(self, texts=[self.texts[index] for index in chosen], **kept)

    def sample(self, group: int, place: int) -> Sample:
        """Return one completion, without its padding."""
        at = (group, place)
        ids, logprobs = (x[at][self.mask[at]].tolist() for x in (self.tokens, self.logprobs))
        return Sample(self.texts[group][place], ids, logprobs, self.truncated[at].item())


@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """A model's sampler. A completion follows from the seed and its prompt's place, however prompts are batched."""

    generation: Generation
    params: Params  # With a member axis of length 1.

    def draw(self, prompts: Prompts, size: int, seed: int) -> Drawn:
        """Sample `size` completions of each prompt, in as many batches as their KV caches need."""
        count, width = prompts.tokens.shape
        batches = self._batches(lambda ids: Prompts(*(x[ids] for x in prompts)), count, width, size, seed)
        copies, completions = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        return self._decoded(copies, completions, seed)

    def groups(self, prompts: PromptSet, size: int, seed: int, start: int = 0) -> Iterator[list[Sample]]:
        """Yield `size` completions of each prompt from the one at `start`, as their batches are sampled."""
        for batch in self._batches(prompts.encode, len(prompts), prompts.longest, size, seed, start):
            drawn = self._decoded(*batch, seed)
            for group in range(len(drawn.texts)):
                yield [drawn.sample(group, place) for place in range(size)]

    def _batches(
        self, encode: Callable[[np.ndarray], Prompts], count: int, width: int, size: int, seed: int, start: int = 0
    ) -> Iterator[tuple[Prompts, Completions]]:
        """Yield the prompts from `start` to `count`, which `encode` gives by index, with their completions."""
        generation, limit = self.generation, self.generation.decoding.max_new_tokens
        cache_bytes = generation.model.architecture.cache_bytes(width, limit, size)
        rows = prompts_per_batch(count, size, cache_bytes, devices.count())
        draw = _compile_generate(Network(generation.model.architecture, generation.dtype))
        decoding = generation.decoding.replace(group_size=size)
        for first in range(start - start % rows, count, rows):
            prompts = encode(np.arange(first, min(first + rows, count)))
            # Empty prompts, which cost no tokens, keep a short batch in shape.
            padded = Prompts(*(np.pad(x, [(0, rows - len(x)), (0, 0)]) for x in prompts))
            inputs = devices.stack_members([(padded, decoding, generation.stopping.transitions, seed, first)])
            with explaining_out_of_memory(IN_SAMPLING):
                completions = devices.member(draw(self.params, *inputs), 0)
            wanted = slice(max(start - first, 0), len(prompts.tokens))
            yield jax.tree.map(operator.itemgetter(wanted), (prompts, completions))

    def _decoded(self, prompts: Prompts, completions: Completions, seed: int) -> Drawn:
        tokens, mask, logprobs, entropies, truncated, prompts = jax.tree.map(_read_only, (*completions[:5], prompts))
        generation, (count, size, limit) = self.generation, tokens.shape
        ids = [row[:n].tolist() for row, n in zip(tokens.reshape(-1, limit), mask.sum(-1).flat, strict=True)]
        flat = [generation.stopping.trim(text) for text in generation.model.tokenizer.decode(ids)]
        texts = [flat[group * size : (group + 1) * size] for group in range(count)]
        return Drawn(texts, tokens, mask, logprobs, entropies, truncated, prompts, seed, generation)


def prompts_per_batch(count: int, group_size: int, cache_bytes: int, device_count: int) -> int:
    """Share `count` prompts about equally among the fewest batches that fit. `cache_bytes` is one group's KV cache."""
    fit = device_count * max(1, min(devices.activation_budget() // (2 * cache_bytes), _MAX_ROWS // group_size))
    return math.ceil(count / math.ceil(count / fit))


@functools.lru_cache(maxsize=16)
def _compile_generate(network: Network) -> Callable[..., Completions]:
    """Compile the sampler once for all models of one architecture, at any temperature and with any stop strings."""

    def draw(params: Params, prompts: Prompts, decoding: Decoding, stops: Any, seed: Any, first: Any) -> Completions:
        drawn = generate(network.bind(params), prompts, jax.random.PRNGKey(seed), decoding, Stopping(stops, ()), first)
        return drawn._replace(experts=None)

    return devices.compile_step(draw)


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
