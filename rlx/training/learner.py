"""Define what the training loop needs from any method."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from rlx.parallel.devices import PyTree
from rlx.runs.record import Evaluation
from rlx.training.forking import Carried, Parent

# (phase, done, total, figures to show). It raises if a signal has asked the run to stop.
Report = Callable[[str, int, int, Mapping[str, Any]], None]


class Sampled(Protocol):
    """What one member sampled in one step."""

    @property
    def rollout(self) -> Any: ...

    @property
    def advantages(self) -> np.ndarray: ...

    def rows(self, groups: int | None = None) -> list[dict[str, Any]]:
        """Describe each completion of the first `groups`, or of all, as rollouts.jsonl does."""


class Learner(Protocol):
    """One or more members that differ only in seed and traced options, trained side by side.

    `state` is all that changes, with the weights under the name `params`. `frozen` never changes,
    and is saved once. Every leaf of both has a leading member axis, of length 1 where members share a frozen one.
    """

    seeds: Sequence[int]  # One for each member.
    score: str  # The held-out result by which the best checkpoint is chosen.
    by_member: ClassVar[tuple[str, ...]]  # The fields that have an entry for each member.

    @property
    def result_names(self) -> Sequence[str]:
        """The held-out results by which runs can be compared."""

    def init(self, report: Report) -> tuple[PyTree, PyTree]:
        """Return `(frozen, state)` before the first step, after any warm start."""

    def shapes(self) -> tuple[PyTree, PyTree]:
        """Return the shapes and dtypes of one member's `(frozen, state)`, into which a checkpoint is read."""

    def fork(self, parent: Parent) -> Carried:
        """Plan how a lone member takes over another run's state, or raise a UserError if it cannot."""

    def advance(
        self, frozen: PyTree, state: PyTree, steps: int, members: Sequence[int]
    ) -> tuple[PyTree, dict[str, np.ndarray]]:
        """Take at least one step and at most `steps`. Return the state, and metrics `[members, steps taken]`.

        `state` is donated, unless this raises a UserError. How steps are cut into calls changes no bit.
        Only the results of `members` are read, so no work on the host need be spent on the others.
        """

    def sampled(self, member: int, number: int) -> Sampled | None:
        """Return a member's rollout in that step of the last `advance`, or None for a method that samples no text."""

    def evaluate(self, frozen: PyTree, state: PyTree, members: Sequence[int], report: Report) -> list[Evaluation]:
        """Evaluate `members` on held-out problems, without changing what training does next."""

    def advice(self, recent: list[dict[str, Any]]) -> list[str]:
        """Return warnings about a run whose latest metrics are `recent`."""


def side_by_side(learners: Sequence[Any]) -> Learner:
    """Join dataclass learners, each with one member and all with the same compiled step, into one learner."""
    first = learners[0]
    return dataclasses.replace(first, **{name: [getattr(x, name)[0] for x in learners] for name in first.by_member})
