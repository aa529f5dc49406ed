"""A task's demonstrations as examples. They are drawn anew each time, so a model cannot learn their noise."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.data.prompts import PromptSet, padded_length
from rlx.models.base import Prompts
from rlx.models.source import ModelSource
from rlx.rollout.dialogue import Dialogue
from rlx.rollout.problem import Problem
from rlx.supervised.batches import Batch
from rlx.tasks.builtin.common import Demonstrate
from rlx.tasks.environment import Episode
from rlx.training.method import Shared


class _Drawn(NamedTuple):
    prompts: Prompts
    tokens: Sequence[list[int]]
    turns: Sequence[list[int]]  # Of each token, and 0 for an environment's.
    cut_short: Sequence[bool]


@dataclasses.dataclass(frozen=True, eq=False)
class Demonstrations:
    model: ModelSource
    prompts: PromptSet
    demonstrate: Demonstrate
    max_new_tokens: int
    dialogue: Dialogue | None = None
    max_answers = 1

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def longest(self) -> tuple[int, int]:
        return self.prompts.longest, self.max_new_tokens

    def batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        prompts, answers, turns, _ = self._draw(indices, rng)
        tokens, mask = np.zeros((2, len(indices), self.max_new_tokens), np.int32)
        for table, rows in ((tokens, answers), (mask, turns)):
            for line, row in zip(table, rows, strict=True):
                line[: len(row)] = row[: self.max_new_tokens]
        return Batch(prompts, tokens[:, None], mask[:, None] > 0, np.zeros((len(indices), 1, 1), np.float32))

    def share_cut_short(self, count: int) -> float:
        """Estimate the share of demonstrations that lose their ending to the length limit."""
        return float(np.mean(self._draw(self.prompts.draw(0, 0, count), np.random.default_rng(0)).cut_short))

    def _draw(self, indices: np.ndarray, rng: np.random.Generator) -> _Drawn:
        rows = [self.prompts.rows[index] for index in indices]
        answers = [self.demonstrate(row, rng) for row in rows]
        if self.dialogue is not None:
            seeds = rng.spawn(1)[0].integers(2**63, size=len(rows)).astype(str).tolist()
            return self._from_episodes(self.dialogue, self.dialogue.replay(rows, answers, seeds))
        ids = self.prompts.encode_replies(indices, answers)
        cut_short = [len(row) > self.max_new_tokens for row in ids]
        return _Drawn(self.prompts.encode(indices), ids, [[1] * len(row) for row in ids], cut_short)

    def _from_episodes(self, dialogue: Dialogue, episodes: list[Episode]) -> _Drawn:
        """Encode episodes. Every other one is told its outcome, since a small model must learn to read that."""
        ids: list[Any] = [None] * len(episodes)
        tell = dialogue.hindsight_ids if self.model.is_built_in or not dialogue.has_tools else dialogue.prompt_ids
        ids[::2], ids[1::2] = tell(episodes[::2]), dialogue.prompt_ids(episodes[1::2])
        room = self.model.architecture.context - self.max_new_tokens
        ids = [row[-room:] for row in ids]
        prompts = Prompts.pad(ids, min(padded_length(max(map(len, ids))), room))
        return _Drawn(prompts, *zip(*((e.tokens, e.turn_of_token, e.truncated) for e in episodes), strict=True))


def build_demonstrations(problem: Problem, shared: Shared) -> Demonstrations:
    model, new_tokens = problem.generation.model, problem.generation.decoding.max_new_tokens
    demonstrate, dialogue = problem.task.demonstrate, problem.grader.dialogue
    return shared.once(Demonstrations, model, problem.train, demonstrate, new_tokens, dialogue)
