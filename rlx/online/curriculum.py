"""Curricula, which choose a step's prompts from the rewards that each prompt has had."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.config import user_code
from rlx.config.schema import function_name
from rlx.data.rows import Row
from rlx.errors import UserError, blaming

_STREAM = 3  # Tells a curriculum's random numbers from others of the same seed and step.


class Tally(NamedTuple):
    """The arrays of a `PromptHistory`, as a checkpoint holds them."""

    visits: np.ndarray
    ties: np.ndarray
    reward: np.ndarray
    pass_rate: np.ndarray
    last_step: np.ndarray

    @classmethod
    def empty(cls, prompts: int) -> "Tally":
        return cls(*(np.zeros(prompts, dtype) for dtype in (np.int32, np.int32, np.float32, np.float32, np.int32)))

    def after(self, step: int, ids: np.ndarray, rewards: np.ndarray, correct: np.ndarray) -> "Tally":
        """Add the groups `[groups, G]` that were sampled in a step."""
        new = Tally(*map(np.array, self))
        for at, group, is_right in zip(ids, rewards, correct, strict=True):
            scored = group[~np.isnan(group)]
            new.visits[at] += 1
            new.ties[at] = new.ties[at] + 1 if len(set(scored)) < 2 else 0
            new.reward[at], new.pass_rate[at] = (x.sum() / max(len(scored), 1) for x in (scored, is_right))
            new.last_step[at] = step
        return new


@dataclasses.dataclass(frozen=True)
class PromptHistory:
    """What a curriculum knows of the N training prompts. Each array is `[N]`, and 0 for a prompt not yet sampled.

    Attributes:
        step: the steps before the one whose prompts are being chosen.
        rows: each prompt's row, with all its columns.
        visits: how many groups have been sampled for it.
        ties: how many of its latest groups in a row gave all their completions the same reward.
        reward: the mean total reward of its latest group.
        pass_rate: the share of right answers in its latest group.
        last_step: the step of its latest group, from 1.
    """

    step: int
    rows: Sequence[Row]
    visits: np.ndarray
    ties: np.ndarray
    reward: np.ndarray
    pass_rate: np.ndarray
    last_step: np.ndarray


Curriculum = Callable[[PromptHistory], Any]  # Gives each prompt a weight of 0 or more.


def skip_ties(history: PromptHistory) -> np.ndarray:
    """Draw a prompt ten times less often after two tied groups in a row, and a hundred times after three.

    One tie may be chance. No weight is 0, since a prompt that is too hard today may not be so later.
    """
    return 0.1 ** np.clip(history.ties - 1, 0, 2)


CURRICULA = {"none": None, "skip-ties": skip_ties}


def find_curriculum(spec: Any) -> Curriculum | None:
    found = user_code.find(spec, "curriculum", CURRICULA)
    if found is not None and not callable(found):
        raise UserError(f"a curriculum must be a function of a PromptHistory, not {found!r:.60}")
    return found


def choose_prompts(curriculum: Curriculum, history: PromptHistory, seed: int, count: int, rounds: int = 1) -> list[int]:
    """Draw batches of `count` prompts by their weights. A batch has no repeats unless too few have any weight."""
    name, size = f"the curriculum {function_name(curriculum)}", len(history.rows)
    with blaming(name):
        weights = np.asarray(curriculum(history), float)
    if weights.shape != (size,):
        raise UserError(f"{name} must return a weight for each of the {size} prompts, not the shape {weights.shape}")
    if not (np.isfinite(weights).all() and weights.min() >= 0 < weights.max()):
        raise UserError(f"{name} must return finite weights of 0 or more, and at least one above 0")
    chances = weights / weights.max() / (weights / weights.max()).sum()
    rng = np.random.default_rng([seed, history.step, _STREAM])
    repeats = count > int(np.count_nonzero(chances))
    return [int(n) for _ in range(rounds) for n in rng.choice(size, count, replace=repeats, p=chances)]
