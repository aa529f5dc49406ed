"""A trained reward model as a reward function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rlx.data.examples import Example
from rlx.models.network import Network, Params, Weights
from rlx.preference.reward_model import RewardModel
from rlx.rewards.keywords import NOT_COLUMNS, TrainerState
from rlx.supervised.batches import Encoder
from rlx.supervised.scoring import compute_outputs, flatten_answers, group_by_prompt

NAME = "reward_model"


@dataclasses.dataclass(eq=False)
class LearnedReward:
    """A reward model's score. It reads text in its own run's format, so the policy may have any other tokenizer."""

    network: Network
    encoder: Encoder
    read_weights: Callable[[], Weights]
    offset: float
    name: str = NAME
    pass_mark = 0.0  # Better than the mean of the answers that it was judged on.

    def __post_init__(self) -> None:
        self.__name__ = self.name

    @functools.cached_property
    def weights(self) -> Weights:
        return jax.device_put(self.read_weights())

    def __call__(
        self, prompts: list[Any], completions: list[Any], trainer_state: TrainerState | None = None, **others: Any
    ) -> list[float]:
        columns = {name: x for name, x in others.items() if name not in NOT_COLUMNS} | {"prompt": prompts}
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        examples = group_by_prompt(rows, completions, self.encoder)
        refitted = trainer_state.refitted if trainer_state and self.name == NAME else None
        params, offset = refitted or (self.weights.params, self.offset)
        return (self.scores(params, examples) - float(offset)).tolist()

    def scores(self, params: Params, examples: Sequence[Example]) -> np.ndarray:
        """Score every answer in turn, before centring."""
        network, params = self.network.over(self.weights.base), jax.device_put(params)
        return flatten_answers(
            compute_outputs(RewardModel(), network, params, self.encoder, examples)["scores"], examples
        )
