"""What a step sampled, as arrays and as the rows of rollouts.jsonl."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx.data.rows import Row
from rlx.generation.engine import Completions
from rlx.online.step import Trained
from rlx.rollout.grading import Grader
from rlx.rollout.rollout import Rollout
from rlx.tasks.environment import Episode


@dataclasses.dataclass(frozen=True)
class StepRollout:
    """One member's rollout of one step, on the host."""

    trained: Trained
    grader: Grader
    prompt_rows: Sequence[Row]
    episodes: Sequence[Episode]  # Those of every round, in the order in which they were played.
    step: int

    @property
    def rollout(self) -> Rollout:
        return self.trained.pool.rollout

    @property
    def advantages(self) -> np.ndarray:
        return np.asarray(self.trained.advantages)

    def rows(self, groups: int | None = None) -> list[dict[str, Any]]:
        """Describe each completion of the first `groups`, or of all."""
        places = np.ndindex(self.rollout.truncated[:groups].shape)
        return [self._scores(*at) | self._tokens(*at) for at in places]

    def _scores(self, group: int, index: int) -> dict[str, Any]:
        at, pool, rollout, episode = (group, index), self.trained.pool, self.rollout, self._episode(group, index)
        if episode is None:
            one = Completions(rollout.tokens[at], rollout.mask[at], *[None] * 3)  # type: ignore[arg-type]
            row, (text,) = self.prompt_rows[int(rollout.prompt_ids[group])], self.grader.texts(one)
        else:
            row, text = episode.row, episode.text
        own = self._token_advantages[at][rollout.mask[at]]
        rewards = zip(self.grader.rewards.names, pool.rewards[at].tolist(), strict=True)
        is_scored = not np.isnan(pool.rewards[at][self.grader.rewards.correct_index])
        shaped = self.trained.shaped_reward
        return {
            "step": self.step,
            "group": group,
            "prompt": row["prompt"],
            "completion": text,
            "reward": rollout.total_reward[at].item(),
            "advantage": own.mean(dtype=float).item() if pool.kept[group] and len(own) else None,
            **{f"rewards/{name}": reward for name, reward in rewards},
            **({} if shaped is None else {"shaped_reward": shaped[at].item()}),
            "correct": rollout.correct[at].item() if is_scored else None,
            "truncated": rollout.truncated[at].item(),
            "length": len(own),
            **({"messages": episode.messages} if episode else {}),
        }

    def _tokens(self, group: int, index: int) -> dict[str, Any]:
        at, episode = (group, index), self._episode(group, index)
        is_own = self.rollout.mask[at][: len(episode.tokens) if episode else self.rollout.mask[at].sum()].tolist()

        def by_token(values: Any) -> list[float | None]:
            rounded = values[at][: len(is_own)].astype(float).round(3).tolist()
            return [x if own else None for x, own in zip(rounded, is_own, strict=True)]

        pieces = self.grader.tokenizer.pieces(self.rollout.tokens[at][: len(is_own)].tolist())
        differing = {"advantages": by_token(self.advantages)} if self.advantages.shape[-1] > 1 else {}
        return {"tokens": pieces, "logprobs": by_token(self.rollout.logprobs), **differing}

    def _episode(self, group: int, index: int) -> Episode | None:
        first = int(self.trained.pool.origins[group]) * self.rollout.mask.shape[1]
        return self.episodes[first + index] if self.episodes else None

    @functools.cached_property
    def _token_advantages(self) -> np.ndarray:
        return np.broadcast_to(self.advantages, self.rollout.mask.shape)
