"""The training loop: advance, evaluate, checkpoint and log, for any Learner."""

import dataclasses
import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rlx.errors import Interrupted, RunFailed, UserError
from rlx.run import devices
from rlx.run.checkpoints import Checkpoints
from rlx.run.console import Display
from rlx.run.curves import draw_curves
from rlx.run.folder import CURVES, RunFolder
from rlx.run.learner import Learner
from rlx.run.record import Record
from rlx.run.signals import StopRequest

_SECONDS_A_CALL = 0.5  # Long enough to hide Python's cost, and short enough to answer a signal.
_STEPS_BEFORE_ADVICE = 5


@dataclasses.dataclass(frozen=True)
class Plan:
    """An interval of 0 means at the start and the end only."""

    steps: int
    eval_every: int
    checkpoint_every: int
    keep_checkpoints: int


class Loop:
    """Trains a learner with one member in `folder`, from its latest checkpoint if it has one."""

    def __init__(
        self, learner: Learner, folder: RunFolder, plan: Plan, facts: dict[str, Any], display: Display
    ) -> None:
        self._learner, self._folder, self._plan, self._display = learner, folder, plan, display
        self._checkpoints = Checkpoints(folder)
        self._stop = StopRequest()
        resumed_step = max(self._checkpoints.steps(), default=None)
        self._step = resumed_step or 0
        self._frozen = self._state = None
        if resumed_step is not None:  # Before any log is cut back, in case the checkpoint is damaged.
            restored = self._checkpoints.restore(resumed_step, *learner.shapes())
            self._frozen, self._state = devices.place(devices.stack_members([restored]))
            display.note(f"resuming from step {resumed_step}")
        self._record = Record(folder, facts, learner.score, resumed_step)
        self._steps_a_call = 1

    def run(self) -> None:
        with self._stop:
            try:
                self._train()
            except (Interrupted, UserError) as error:
                if self._state is not None and (self._step > 0 or isinstance(error, Interrupted)):
                    self._save()
                    error.args = (f"{error}\nsaved step {self._step} in {self._folder.path}",)
                raise
        self._display.summary(self._record.summary, self._record.samples, self._folder.path / CURVES)

    def _train(self) -> None:
        plan, record = self._plan, self._record
        if self._state is None:
            self._frozen, self._state = self._learner.init(self._report)
        while self._step < plan.steps:
            evaluates = self._is_due(plan.eval_every) and not record.is_evaluated(self._step)
            if evaluates:
                self._evaluate()
            if self._is_due(plan.checkpoint_every) or (evaluates and self._best_step() == self._step):
                self._save()
            self._report("training", self._step, plan.steps, record.rows[-1] if record.rows else {})
            self._advance()
        self._report("training", self._step, plan.steps, record.rows[-1] if record.rows else {})
        record.final = (self._step, self._evaluate())
        self._save()
        record.finish()
        self._folder.write(CURVES, draw_curves(record.rows, record.evaluations()))

    def _is_due(self, interval: int) -> bool:
        return self._step % interval == 0 if interval else self._step == 0

    def _advance(self) -> None:
        plan = self._plan
        until_due = [n - self._step % n for n in (plan.eval_every, plan.checkpoint_every) if n]
        wanted = min(self._steps_a_call, plan.steps - self._step, *until_due)
        began = time.perf_counter()
        self._state, metrics = self._learner.advance(self._frozen, self._state, wanted)
        taken = metrics["loss"].shape[1]
        seconds = (time.perf_counter() - began) / taken
        self._steps_a_call = math.ceil(_SECONDS_A_CALL / seconds)
        for index in range(taken):
            self._step += 1
            row = {name: float(values[0, index]) for name, values in metrics.items()}
            self._record.add([{"step": self._step, **row, "step_time": seconds}])
            for name in ("loss", "grad_norm"):
                if not math.isfinite(row.get(name, 0)):
                    raise self._diverged(f"the {name} is not finite")
        if self._step >= min(_STEPS_BEFORE_ADVICE, plan.steps):
            for warning in self._learner.advice(self._record.rows[-_STEPS_BEFORE_ADVICE:]):
                self._display.warn(warning)

    def _evaluate(self) -> dict[str, Any]:
        self._check_finite()
        (evaluation,) = self._learner.evaluate(self._state, self._report)
        self._record.add_evaluation(self._step, evaluation, scheduled=self._is_due(self._plan.eval_every))
        self._display.evaluation(self._step, evaluation.results)
        return evaluation.results

    def _best_step(self) -> int | None:
        return self._record.best_step([*self._checkpoints.steps(), self._step])

    def _save(self) -> None:
        self._check_finite()
        # The logs go first: a checkpoint must never be ahead of them.
        best_step = self._best_step()
        self._record.flush(self._step, best_step)
        if self._step not in self._checkpoints.steps():
            self._checkpoints.save(self._step, *devices.member((self._frozen, self._state), 0))
        latest = self._checkpoints.steps()[-self._plan.keep_checkpoints :]
        self._checkpoints.keep_only(latest if best_step is None else [*latest, best_step])

    def _check_finite(self) -> None:
        """A step's loss is that of the weights before it, so the last update is still unchecked."""
        if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(self._state)):
            raise self._diverged("the weights are not finite")

    def _diverged(self, what: str) -> RunFailed:
        saved = self._checkpoints.steps()
        self._record.flush(self._step, self._record.best_step(saved))
        intact = f" The checkpoint of step {saved[-1]} is intact." if saved else ""
        return RunFailed(f"{what} at step {self._step}: try a lower --lr.{intact}")

    def _report(self, phase: str, done: int, total: int, figures: Mapping[str, Any]) -> None:
        self._stop.honour()
        self._display.progress(phase, done, total, figures)
