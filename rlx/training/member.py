"""Follow one of the runs that a loop trains: its progress, its logs and its checkpoints."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rlx.io.console import TRAINED_ON, Display
from rlx.parallel import devices, hosts
from rlx.parallel.devices import PyTree
from rlx.runs.checkpoints import Checkpoints, Damaged
from rlx.runs.folder import CURVES, RunFolder
from rlx.runs.record import NOTHING_SCORED, Evaluation, Record, is_finite
from rlx.runs.rollouts import RolloutLog, RolloutLogOptions
from rlx.training.learner import Learner, Sampled
from rlx.training.method import RunOptions

# A data set may be mostly rows that no reward scores, so one such step proves nothing.
_UNSCORED_AT_FIRST, _UNSCORED_LATER = 5, 25


class Restored(NamedTuple):
    step: int
    frozen: PyTree
    state: PyTree


def restore_latest(folder: RunFolder, learner: Learner, display: Display) -> Restored | None:
    """Read the latest checkpoint that is whole, and set aside the damaged ones after it. None if there is none."""
    checkpoints, faults = Checkpoints(folder), list[str]()
    for step in reversed(steps := checkpoints.steps()):
        try:
            trees, fault = checkpoints.restore(step, *learner.shapes()), ""
        except Damaged as error:
            fault = str(error)
        if fault := max(hosts.exchange(fault)):
            faults.append(fault)
            continue
        if faults:
            display.warn(f"{faults[0]}. Going back to step {step}", about=folder.path.name)
            hosts.on_writer(lambda: checkpoints.set_aside(steps[-len(faults) :]))
        return Restored(step, *trees)
    if faults:
        raise Damaged(faults[0])
    return None


class Member:
    """One run in a loop, new or `restored`. `score` chooses the best step, and `track` is given each logged row."""

    def __init__(
        self,
        folder: RunFolder,
        plan: RunOptions,
        facts: dict[str, Any],
        score: str,
        restored: Restored | None,
        track: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> None:
        self.folder, self.plan = folder, plan
        self._checkpoints = Checkpoints(folder)
        self._saved = self._checkpoints.steps()
        self.step = restored.step if restored else 0
        self.restored = restored and (restored.frozen, restored.state)
        self.record = Record(folder, facts, score, restored and restored.step, track)
        if self.record.summary["stopped"]:
            self.plan = plan.model_copy(update={"steps": self.step})
        if self.is_at_end and self.record.keep_final():
            self._prune((self.record.summary["best"] or {}).get("step"))
        self.rollouts = RolloutLog(folder, plan, self.step) if isinstance(plan, RolloutLogOptions) else None
        self.failure: str | None = None
        self._last_saved = time.monotonic()

    def share_frozen(self, other: "Member") -> None:
        """Reuse the other's equal frozen arrays, so that the host holds one copy however many members resume."""
        if self.restored and other.restored and other is not self:
            self.restored = (devices.share_equal_leaves(self.restored[0], other.restored[0]), self.restored[1])

    @property
    def is_live(self) -> bool:
        return self.failure is None and self.record.summary["final"] is None

    @property
    def is_at_end(self) -> bool:
        return self.step == self.plan.steps

    @property
    def needs_evaluation(self) -> bool:
        is_due = self._is_due(self.plan.eval_every) or self.record.summary["start"] is None
        return self.is_at_end or (is_due and not self.record.is_evaluated(self.step))

    @property
    def needs_checkpoint(self) -> bool:
        is_due = self.is_at_end or self._is_due(self.plan.checkpoint_every) or self._best_step() == self.step
        return is_due and self.step not in self._saved

    @property
    def is_overdue(self) -> bool:
        """Whether `checkpoint_minutes` have passed since the last save, by this process's clock."""
        return 0 < 60 * self.plan.checkpoint_minutes <= time.monotonic() - self._last_saved

    @property
    def steps_until_due(self) -> int:
        intervals = (self.plan.eval_every, self.plan.checkpoint_every)
        return min([self.plan.steps - self.step, *(n - self.step % n for n in intervals if n)])

    def add_step(self, row: dict[str, float], sampled: Callable[[], Sampled | None]) -> None:
        self.step += 1
        self.record.add({"step": self.step, **row})
        if self.rollouts and hosts.is_writer():
            self.rollouts.add(self.step, lambda groups: rollout.rows(groups) if (rollout := sampled()) else [])
        for name in ("loss", "grad_norm"):
            if not math.isfinite(row.get(name, 0)):
                return self.diverge(f"the {name} is not finite")
        if "reward" in row and self._scores_nothing():
            return self.diverge(NOTHING_SCORED, "check the rewards with `rlx score`")

    def stop(self, by: str) -> None:
        """Make this step the last, so that it is evaluated and saved as any run's end is."""
        self.record.summary["stopped"] = f"by {by} at step {self.step} of {self.plan.steps}"
        self.plan = self.plan.model_copy(update={"steps": self.step})

    def _scores_nothing(self) -> bool:
        has_scored = is_finite((self.record.summary["start"] or {}).get("reward"))
        is_early = not has_scored and self.step == min(_UNSCORED_AT_FIRST, self.plan.steps)
        recent = self.record.rows[-_UNSCORED_LATER:]
        return (is_early or len(recent) == _UNSCORED_LATER) and not any(is_finite(row.get("reward")) for row in recent)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        if seen := self.record.summary.get("data", {}).get("held_out_in_train"):
            evaluation.results[TRAINED_ON] = seen
        latest = self.rollouts.latest if self.rollouts else []
        self.record.add_evaluation(self.step, evaluation, self._is_due(self.plan.eval_every), latest)
        if self.is_at_end:
            self.record.final = (self.step, evaluation.results)

    def save(self, frozen: PyTree, state: PyTree) -> None:
        # The logs go first, since a checkpoint must never be ahead of them. The summary names only what is saved.
        self.record.flush(self.step, self.record.best_step(self._saved))
        if self.step not in self._saved:
            if hosts.is_writer():
                self._checkpoints.save(self.step, frozen, state)
            self._saved.append(self.step)
        if (best_step := self._best_step()) == self.step:
            self.record.flush(self.step, best_step)
        self._prune(best_step)
        self._last_saved = time.monotonic()

    def _prune(self, best_step: int | None) -> None:
        self._saved = sorted({*self._saved[-self.plan.keep_checkpoints :], *([] if best_step is None else [best_step])})
        if hosts.is_writer():
            self._checkpoints.keep_only(self._saved)

    def finish(self) -> None:
        from rlx.plots.curves import draw_run  # matplotlib is slow to import.

        self.folder.write(CURVES, draw_run(self.record.rows, self.record.evaluations(), self.record.summary["score"]))
        self.record.finish()

    def diverge(self, what: str, advice: str = "try a lower --lr") -> None:
        self.record.summary["diverged"] = f"{what} at step {self.step}"
        self.record.flush(self.step, self.record.best_step(self._saved))
        intact = f" The checkpoint of step {self._saved[-1]} is intact." if self._saved else ""
        self.failure = f"{what} at step {self.step}: {advice}.{intact}"

    def _is_due(self, interval: int) -> bool:
        return self.step % interval == 0 if interval else self.step == 0

    def _best_step(self) -> int | None:
        return self.record.best_step([*self._saved, self.step])
