"""What is minimised on fixed examples, and supervised fine-tuning, which is the simplest case."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from rlx.config.tunable import Tunable
from rlx.data.examples import Example
from rlx.models.base import LanguageModel, Sequences
from rlx.models.logprobs import Head, logprob_and_hit_head, logprob_head, token_outputs
from rlx.models.network import Network, Params
from rlx.supervised.batches import Batch

Outputs = dict[str, jax.Array]  # [B, ...], with no axis of tokens.


class Objective(Tunable):
    """A loss on fixed examples, whose fields are its options. A metric is its summed `measure` over the `count`."""

    score: ClassVar[str]
    needs_reference: ClassVar[bool] = False
    compares: ClassVar[bool] = False  # Its examples are comparisons of answers.
    scores_text: ClassVar[bool] = False  # What it trains scores text, and writes none.
    rates: ClassVar[tuple[float, float, float]]  # For a built-in model, a pretrained one below 1B, and a larger one.

    def head(self, width: int) -> Params:
        """Make the first values of any weights besides the transformer's."""
        return {}

    def sequences(self, batch: Batch) -> Sequences:
        """Choose the tokens at which the head is read."""
        return Sequences(batch.prompts, batch.tokens, batch.mask)

    def bind(self, network: Network, params: Params) -> tuple[LanguageModel, Head]:
        """Make the model and the head that gives its output at a token."""
        raise NotImplementedError

    def summed(self, by_token: Any) -> Outputs:
        """Sum the head's outputs over each answer's tokens."""
        raise NotImplementedError

    def stand_in(self, sequences: Sequences) -> Any:
        """If the loss is linear in the head's outputs, make any outputs: its gradient is the same at all of them."""
        return None

    def outputs(self, network: Network, params: Params, batch: Batch, microbatches: int = 1) -> Outputs:
        return self.summed(token_outputs(*self.bind(network, params), self.sequences(batch), microbatches))

    def count(self, lengths: jax.Array) -> jax.Array:
        """Weigh each example `[B]`, from the lengths of its answers `[B, K]`. One with none weighs 0."""
        raise NotImplementedError

    def measure(self, outputs: Outputs, reference: Outputs | None, lengths: jax.Array, wins: jax.Array) -> Outputs:
        """Return each example's `loss` and other metrics, `[B]`."""
        raise NotImplementedError

    def set_metrics(self, outputs: Any, reference: Any, examples: Sequence[Example]) -> dict[str, Any]:
        """Return further held-out results: numbers, or arrays with a value for each example."""
        return {}

    def shown(self, outputs: Any, reference: Any, example: Example) -> dict[str, Any]:
        """Return what samples.jsonl says of one held-out example."""
        raise NotImplementedError


class AnswerLogprobs(Objective):
    """The base of objectives whose output `logps` `[B, K]` is each answer's log-probability."""

    def bind(self, network: Network, params: Params) -> tuple[LanguageModel, Head]:
        model = network.bind(params)
        return model, logprob_head(model)

    def summed(self, by_token: jax.Array) -> Outputs:
        return {"logps": by_token.sum(-1)}


class SFT(Objective):
    """Supervised fine-tuning: raise the likelihood of given answers.

        L = -mean over the answers' tokens of log pi(y_t | prompt, y_<t)

    A prompt's own tokens carry no loss. Where an example has several answers, the best is imitated.
    """

    score: ClassVar[str] = "loss"
    rates: ClassVar[tuple[float, float, float]] = (2e-3, 5e-5, 2e-5)

    def sequences(self, batch: Batch) -> Sequences:
        """Choose the best answer, where there are several."""
        return Sequences(batch.prompts, batch.tokens[:, :1], batch.mask[:, :1])

    def bind(self, network: Network, params: Params) -> tuple[LanguageModel, Head]:
        model = network.bind(params)
        return model, logprob_and_hit_head(model)

    def summed(self, by_token: Any) -> Outputs:
        logprobs, hits = by_token
        return {"loss": -logprobs.sum((1, 2)), "mean_token_accuracy": hits.sum((1, 2))}

    def stand_in(self, sequences: Sequences) -> Any:
        # A subclass's loss need not be linear.
        return (jnp.zeros(sequences.mask.shape),) * 2 if type(self) is SFT else None

    def count(self, lengths: jax.Array) -> jax.Array:
        return lengths[:, 0]

    def measure(self, outputs: Outputs, reference: Outputs | None, lengths: jax.Array, wins: jax.Array) -> Outputs:
        return outputs

    def shown(self, outputs: Any, reference: Any, example: Example) -> dict[str, Any]:
        return {"answer": example.texts[0], "logprob": -outputs["loss"].item()}
