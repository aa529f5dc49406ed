"""One run among those that a loop trains: its place in its plan, its logs and its checkpoints."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from rlx.parallel import devices, hosts
from rlx.parallel.devices import PyTree
from rlx.run.checkpoints import Checkpoints
from rlx.run.curves import draw_curves
from rlx.run.folder import CURVES, RunFolder
from rlx.run.learner import Evaluation, Learner
from rlx.run.record import Record


@dataclasses.dataclass(frozen=True)
class Plan:
    """An interval of 0 means at the start and the end only."""

    steps: int
    eval_every: int
    checkpoint_every: int
    keep_checkpoints: int
    checkpoint_minutes: float = 0


class Member:
    """Starts from the latest checkpoint in `folder`, if there is one. `track` is given each logged row."""

    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        facts: dict[str, Any],
        learner: Learner,
        track: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> None:
        self.folder, self.plan = folder, plan
        self._checkpoints = Checkpoints(folder)
        self._saved = self._checkpoints.steps()
        resumed_step = max(self._saved, default=None)
        self.step = resumed_step or 0
        self.restored: tuple[PyTree, PyTree] | None = None
        if resumed_step is not None:  # Before any log is cut back, in case the checkpoint is damaged.
            self.restored = self._checkpoints.restore(resumed_step, *learner.shapes())
        self.record = Record(folder, facts, learner.score, resumed_step, track)
        self.failure: str | None = None
        self._last_saved = time.monotonic()

    def share_frozen(self, other: "Member") -> None:
        """So that the host holds one copy of a frozen model, however many members resume."""
        if self.restored and other.restored and other is not self:
            self.restored = (devices.reusing(self.restored[0], other.restored[0]), self.restored[1])

    @property
    def is_live(self) -> bool:
        return self.failure is None and self.record.summary["final"] is None

    @property
    def is_at_end(self) -> bool:
        return self.step == self.plan.steps

    @property
    def needs_evaluation(self) -> bool:
        return self.is_at_end or (self._is_due(self.plan.eval_every) and not self.record.is_evaluated(self.step))

    @property
    def needs_checkpoint(self) -> bool:
        is_due = self.is_at_end or self._is_due(self.plan.checkpoint_every) or self._best_step() == self.step
        return is_due and self.step not in self._saved

    @property
    def is_overdue(self) -> bool:
        """By this process's clock."""
        return 0 < 60 * self.plan.checkpoint_minutes <= time.monotonic() - self._last_saved

    @property
    def steps_until_due(self) -> int:
        intervals = (self.plan.eval_every, self.plan.checkpoint_every)
        return min([self.plan.steps - self.step, *(n - self.step % n for n in intervals if n)])

    def add_steps(self, rows: list[dict[str, float]]) -> None:
        for row in rows:
            self.step += 1
            self.record.add({"step": self.step, **row})
            for name in ("loss", "grad_norm"):
                if not math.isfinite(row.get(name, 0)):
                    return self.diverge(f"the {name} is not finite")

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self.record.add_evaluation(self.step, evaluation, scheduled=self._is_due(self.plan.eval_every))
        if self.is_at_end:
            self.record.final = (self.step, evaluation.results)

    def save(self, frozen: PyTree, state: PyTree) -> None:
        # The logs go first: a checkpoint must never be ahead of them.
        best_step = self._best_step()
        self.record.flush(self.step, best_step)
        if self.step not in self._saved:
            if hosts.is_writer():
                self._checkpoints.save(self.step, frozen, state)
            self._saved.append(self.step)
        self._saved = sorted({*self._saved[-self.plan.keep_checkpoints :], *([] if best_step is None else [best_step])})
        if hosts.is_writer():
            self._checkpoints.keep_only(self._saved)
        self._last_saved = time.monotonic()

    def finish(self) -> None:
        self.folder.write(
            CURVES, draw_curves(self.record.rows, self.record.evaluations(), self.record.summary["score"])
        )
        self.record.finish()

    def diverge(self, what: str) -> None:
        self.record.summary["diverged"] = f"{what} at step {self.step}"
        self.record.flush(self.step, self.record.best_step(self._saved))
        intact = f" The checkpoint of step {self._saved[-1]} is intact." if self._saved else ""
        self.failure = f"{what} at step {self.step}: try a lower --lr.{intact}"

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 if interval else self.step == 0

    def _best_step(self) -> int | None:
        return self.record.best_step([*self._saved, self.step])
