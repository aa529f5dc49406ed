"""A language model as the labeller, as in Constitutional AI (arXiv:2212.08073) and RLAIF (arXiv:2309.00267).

    q(A, B) = p(A) / (p(A) + p(B)), for the token after a question that holds one principle and both answers
    label = (q(first, second) + 1 - q(second, first)) / 2

Asked in one order alone, a judge would pass on its liking for a position.
"""

import bisect
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlx.data.prompts import PromptFormat, padded_length
from rlx.errors import UserError
from rlx.io.console import warn
from rlx.models.base import Prompts, Sequences, compute_dtype
from rlx.models.logprobs import hidden_states, tempered_logits
from rlx.models.network import Network, Params
from rlx.models.source import ModelSource
from rlx.parallel import devices
from rlx.preference.labellers.labels import Judged, Pair
from rlx.preference.labellers.principles import as_text, fill

QUESTION = "{principle}\n\nPrompt: {prompt}\n\nAnswer A: {a}\n\nAnswer B: {b}\n\nWhich answer is better, A or B?"
LEAD = "The better one is Answer "  # Begins the reply to QUESTION, so that a letter is what comes next.

_MAX_PAIRS, _MIN_WIDTH, _MIN_CHARACTERS, _MIN_LETTER_PROBABILITY = 128, 32, 16, 0.1


class _Question(NamedTuple):
    orders: list[list[int]]
    principle: str
    is_blind: bool  # What tells the answers apart was cut off.


@dataclasses.dataclass(eq=False)
class Judge:
    model: ModelSource
    chat: bool
    principles: Sequence[str]
    template: str | None
    credit: Mapping[str, str]
    _warn: Callable[[str], None] = dataclasses.field(default_factory=lambda: functools.cache(warn))  # Once for each.

    def __call__(self, pairs: Sequence[Pair]) -> Iterator[float | None]:
        for at in range(0, len(pairs), _MAX_PAIRS):
            waiting = list(map(self._ask, pairs[at : at + _MAX_PAIRS]))
            while waiting:
                count = self._batch_size(waiting)
                batch, waiting = waiting[:count], waiting[count:]
                shares = self._probabilities_for_a([*batch, *batch[-1:] * (count - len(batch))])
                for asked, (as_given, swapped) in zip(batch, shares.tolist(), strict=False):
                    yield None if asked.is_blind else Judged.of(as_given, swapped, asked.principle)

    def _ask(self, pair: Pair) -> _Question:
        """Tokenise the question in both orders. To fit the context, cut a prompt's beginning and the answers' ends."""
        principle, prompt = self.principles[pair.draw(len(self.principles))], as_text(pair.row)
        context, longest = self.model.architecture.context, max(map(len, (prompt, pair.first, pair.second)))

        def orders(kept: int) -> list[list[int]]:
            values, answers = {"principle": principle, "prompt": prompt[-kept:]}, (pair.first, pair.second)
            texts = [self._text(values | {"a": a[:kept], "b": b[:kept]}) for a, b in (answers, answers[::-1])]
            return self.model.tokenizer.encode(texts)

        def is_over(kept: int) -> bool:
            return max(map(len, orders(kept))) > context

        if max(map(len, whole := orders(longest))) <= context:
            return _Question(whole, principle, is_blind=False)
        if is_over(_MIN_CHARACTERS):
            raise UserError(
                f"the principle {principle!r:.60} leaves no room for answers in the judge's {context} tokens"
            )
        self._warn(f"some pairs are longer than the judge's {context} tokens, so it reads only part of them")
        kept = bisect.bisect(range(longest), False, lo=_MIN_CHARACTERS, key=is_over) - 1
        return _Question(orders(kept), principle, is_blind=pair.first[:kept] == pair.second[:kept])

    def _text(self, values: Mapping[str, str]) -> str:
        text = PromptFormat(self.chat).render({"prompt": fill(self.template or QUESTION, values)}, self.model.tokenizer)
        if self.template is None:
            text += LEAD if self.chat else f"\n{LEAD}"
        # Where " A" is a token, a space of its own before it is something that the model has hardly seen.
        return text.rstrip(" ") if b" A" in self._spellings.values() else text

    def _batch_size(self, waiting: Sequence[_Question]) -> int:
        """Choose how many pairs to judge at once: a power of two, so that few shapes are compiled."""
        count, architecture = padded_length(len(waiting), 1), self.model.architecture
        while count > 1:
            longest = max(len(asked.orders[0]) for asked in waiting[:count])
            if 32 * count * architecture.activation_bytes(2 * longest) <= devices.activation_budget():
                break
            count //= 2
        return count

    def _probabilities_for_a(self, batch: Sequence[_Question]) -> np.ndarray:
        """Return the probability of A in each order, `[pairs, 2]`. What both begin with is computed once."""
        common = min(len(os.path.commonprefix(asked.orders)) for asked in batch)  # noqa: RUF071
        shared, group = (1 << common.bit_length() - 1, 2) if common else (1, 1)
        rows = [ids for asked in batch for ids in asked.orders]
        ends = np.array([len(ids) - shared for ids in rows])
        width = min(_bucket(ends.max() + 1), self.model.architecture.context - shared + 1)
        rest = np.zeros((len(rows), width), np.int32)
        for row, ids in zip(rest, rows, strict=True):
            row[: len(ids) - shared] = ids[shared:]
        prompts = Prompts.pad([ids[:shared] for ids in rows[::group]], shared)
        network = Network(self.model.architecture, self.model.dtype())
        inputs = (prompts, rest.reshape(-1, group, rest.shape[1]), ends.reshape(-1, group), self._letters)
        logprobs = np.asarray(_letter_logprobs(network, self._params, *inputs), float).reshape(-1, 2, 2)
        either = np.logaddexp(logprobs[..., 0], logprobs[..., 1])
        if not np.isfinite(either).all():
            raise UserError(f"the judge {self.credit['labeller']} gives probabilities that are not numbers")
        if np.exp(either).mean() < _MIN_LETTER_PROBABILITY:
            self._warn("the judge's next token is seldom A or B, so its labels may mean little")
        return np.exp(logprobs[..., 0] - either)

    @functools.cached_property
    def _spellings(self) -> dict[int, bytes]:
        tokens, size = self.model.tokenizer.token_bytes, self.model.architecture.vocab_size
        return {index: x for index, x in tokens.items() if x in (b"A", b" A", b"B", b" B") and index < size}

    @functools.cached_property
    def _letters(self) -> np.ndarray:
        """The mask `[2, vocabulary]` of the tokens that spell A, and B, with or without a space."""
        letters = np.zeros((2, self.model.architecture.vocab_size), bool)
        for index, spelling in self._spellings.items():
            letters[int(spelling.endswith(b"B")), index] = True
        if not letters.any(1).all():
            raise UserError(f"the judge {self.credit['labeller']} has no token for A, or none for B")
        return letters

    @functools.cached_property
    def _params(self) -> Params:
        return jax.device_put(self.model.params(seed=0))


def _bucket(length: int) -> int:
    """Round a length up to a power of two, or to three quarters of one."""
    whole = padded_length(int(length), _MIN_WIDTH)
    return whole * 3 // 4 if _MIN_WIDTH < length <= whole * 3 // 4 else whole


@functools.partial(jax.jit, static_argnums=0)
def _letter_logprobs(
    network: Network, params: Params, prompts: Prompts, rest: jax.Array, ends: jax.Array, letters: jax.Array
) -> jax.Array:
    """Return log P(A) and log P(B), `[B, G, 2]`. It uses one device, since only one process may be asking."""
    with jax.default_matmul_precision("float32"):
        model = network.bind(params)
        is_end = jnp.arange(rest.shape[-1]) == ends[..., None]
        hidden = hidden_states(model, Sequences(prompts, rest, is_end)).sum(2).astype(compute_dtype(model))
        logprobs = jax.nn.log_softmax(tempered_logits(hidden, model.output_matrix(), 1.0))
        return jax.nn.logsumexp(jnp.where(letters, logprobs[:, :, None], -jnp.inf), axis=-1)
