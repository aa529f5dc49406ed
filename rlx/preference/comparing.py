"""What DPO and a reward model share: each gives every answer a reward, and is judged on the pairs of them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rlx import kernels
from rlx.data.examples import Example
from rlx.supervised.objective import Objective, Outputs

_BINS = 5


class Comparing(Objective):
    """An objective on comparisons. K answers give K (K - 1) / 2 pairs, averaged within their example."""

    score: ClassVar[str] = "accuracy"
    compares: ClassVar[bool] = True

    def rewards(self, outputs: Any, reference: Any) -> Any:
        """Return each answer's reward, `[..., K]`."""
        raise NotImplementedError

    def pair_loss(self, chosen: jax.Array, rejected: jax.Array, preference: jax.Array) -> jax.Array:
        """Return Bradley-Terry's cross-entropy. `preference` is the probability that the chosen answer is better."""
        if_right, if_wrong = kernels.bradley_terry_loss(chosen, rejected), kernels.bradley_terry_loss(rejected, chosen)
        return preference * if_right + (1 - preference) * if_wrong

    def logged(self, outputs: Outputs) -> Outputs:
        """Return further values `[B, K]`, whose means over the chosen and the rejected answers are logged."""
        return {}

    def count(self, lengths: jax.Array) -> jax.Array:
        return (lengths[:, 0] > 0).astype(jnp.float32)

    def measure(self, outputs: Outputs, reference: Outputs | None, lengths: jax.Array, wins: jax.Array) -> Outputs:
        better, worse = np.triu_indices(lengths.shape[1], 1)  # Answers come the best first.
        rewards, preference, is_pair = self.rewards(outputs, reference), wins[:, better, worse], lengths[:, worse] > 0
        margins = rewards[:, better] - rewards[:, worse]
        by_pair = {
            "loss": self.pair_loss(rewards[:, better], rewards[:, worse], preference),
            "accuracy": (1 + jnp.sign(margins) * jnp.sign(preference - 0.5)) / 2,  # Either kind of tie is a half.
            "rewards/margins": margins,
        }
        for name, values in {"rewards": rewards, **self.logged(outputs)}.items():
            by_pair |= {f"{name}/chosen": values[:, better], f"{name}/rejected": values[:, worse]}
        return {name: jnp.where(is_pair, x, 0).sum(1) / jnp.maximum(is_pair.sum(1), 1) for name, x in by_pair.items()}

    def set_metrics(self, outputs: Any, reference: Any, examples: Sequence[Example]) -> dict[str, Any]:
        margins, preferences = [], []
        for rewards, example in zip(np.asarray(self.rewards(outputs, reference)), examples, strict=True):
            better, worse = np.triu_indices(len(example.answers), 1)
            margins.append(rewards[better] - rewards[worse])
            preferences.append(example.wins[better, worse])
        by_length = np.array([example.share_won_by_longer() for example in examples])
        return {"longer_accuracy": by_length, **calibration(np.concatenate(margins), np.concatenate(preferences))}

    def shown(self, outputs: Any, reference: Any, example: Example) -> dict[str, Any]:
        rewards = np.asarray(self.rewards(outputs, reference))[: len(example.answers)]
        return {"ranking": example.texts, "rewards": rewards.tolist()}


def calibration(margins: np.ndarray, preferences: np.ndarray) -> dict[str, float]:
    """Measure how sure the model is of the answer that it favours, and the binned gap to how often that wins."""
    confidence = 1 / (1 + np.exp(-np.abs(margins, dtype=float)))
    won = 0.5 + np.sign(margins) * (preferences - 0.5)
    bins = np.nan_to_num((2 * confidence - 1) * _BINS).clip(0, _BINS - 1).astype(int)
    gap = np.abs(np.bincount(bins, confidence - won)).sum() / len(margins)
    return {"confidence": confidence.mean(), "calibration_error": gap}
