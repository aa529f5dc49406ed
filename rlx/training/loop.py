"""Run the training loop: advance, evaluate, checkpoint and log, for any Learner and any number of members."""

import contextlib
import functools
import itertools
import math
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from rlx.errors import Interrupted, UserError
from rlx.io.console import Display
from rlx.parallel import devices, hosts
from rlx.parallel.signals import StopRequest
from rlx.runs.folder import PROFILE, RunFolder
from rlx.training.callbacks import Callback, TrainingStep, call_back
from rlx.training.learner import Learner
from rlx.training.member import Member

_SECONDS_PER_CALL = 0.5  # Long enough to hide Python's cost, and short enough to answer a signal.
_STEPS_BEFORE_ADVICE = 5
_STEPS_BEFORE_PROFILE = 2  # The first steps compile.
_PROFILED_STEPS = 3  # A trace of many would be too large to open.


class Loop:
    """The loop that trains `members` until each has finished or diverged. All start, or all resume at their own steps.

    The learner may have more members than these, which only keep its compiled shape. They, and those that
    have ended, still go through the compiled steps, and nothing reads their results.
    """

    def __init__(
        self, learner: Learner, members: Sequence[Member], display: Display, callbacks: Sequence[Callback] = ()
    ) -> None:
        self._learner, self._members, self._display, self._callbacks = learner, members, display, callbacks
        self._stop = StopRequest()
        self._frozen = self._state = None
        self._steps_per_call = 1
        self._stepped: list[int] = []  # The members that the callbacks have yet to see.

    def run(self, profile: bool = False) -> None:
        with self._stop:
            try:
                self._train(profile)
            except (Interrupted, UserError) as error:
                with contextlib.suppress(Interrupted, UserError):  # An evaluation may have been cut short.
                    self._call_back()
                step = max(member.step for member in self._members)
                if self._state is not None and (step > 0 or isinstance(error, Interrupted)):
                    self._save(self._keep_finite(self._live()))
                    error.args = (f"{error}\nsaved step {step}",)
                if isinstance(error, Interrupted):
                    hosts.exchange(None)  # No process leaves, or queues its job again, before the writer has saved.
                raise
            self._stop.raise_if_signalled()  # One that came during the last save must still stop a sweep.

    def _train(self, profile: bool) -> None:
        self._start()
        self._evaluate_and_save()
        if profile:
            self._profile(self._members[0])
        while self._live():
            self._advance(1 if self._callbacks else self._steps_per_call)
            self._evaluate_and_save()

    def _profile(self, member: Member) -> None:
        """Trace a few steps, with no evaluation or checkpoint between them."""
        first = min(member.step + _STEPS_BEFORE_PROFILE, member.plan.steps - 1)
        while member.is_live and member.step < first:
            self._advance(1)
            self._evaluate_and_save()
        if not member.is_live:
            return self._display.warn("there is no step left to profile")
        last = member.step + min(1 if self._callbacks else _PROFILED_STEPS, member.steps_until_due)
        with _tracing(member.folder):
            while member.is_live and member.step < last:
                with jax.profiler.StepTraceAnnotation("rlx/step", step_num=member.step + 1):
                    self._advance(1)
        self._display.note(f"to see the profile: xprof --logdir {member.folder.path / PROFILE}")
        self._evaluate_and_save()

    def _start(self) -> None:
        restored = [member.restored for member in self._members if member.restored]
        if not restored:
            self._frozen, self._state = self._learner.init(self._report)
            return
        assert len(restored) == len(self._members)
        padding = restored[:1] * (len(self._learner.seeds) - len(restored))
        frozen, states = zip(*restored, *padding, strict=True)
        self._frozen, self._state = devices.place((devices.stack_or_share(frozen), devices.stack_members(states)))
        for member in self._members:
            member.restored = None  # Frees the host's copy.
        self._display.note(f"resuming from step {min(member.step for member in self._members)}")

    def _live(self) -> list[int]:
        return [index for index, member in enumerate(self._members) if member.is_live]

    def _evaluate_and_save(self) -> None:
        members, live = self._members, self._live()
        overdue = hosts.on_writer(lambda: [i for i in live if members[i].is_overdue])
        due = self._keep_finite(
            i for i in live if i in overdue or members[i].needs_evaluation or members[i].needs_checkpoint
        )
        if evaluated := [i for i in due if members[i].needs_evaluation]:
            self._report_training()
            evaluations = self._learner.evaluate(self._frozen, self._state, evaluated, self._report)
            for i, evaluation in zip(evaluated, evaluations, strict=True):
                members[i].add_evaluation(evaluation)
                self._display.evaluation(members[i].step, evaluation.results)
        self._save([i for i in due if i in overdue or members[i].needs_checkpoint or members[i].is_at_end])
        for i in due:
            if members[i].is_at_end:
                members[i].finish()
        if self._call_back():
            self._evaluate_and_save()

    def _call_back(self) -> bool:
        """Show the callbacks the latest step, and tell whether they have stopped a run."""
        has_stopped = False
        while self._callbacks and self._stepped:
            member = self._members[index := self._stepped.pop(0)]
            metrics, sampled = dict(member.record.rows[-1]), self._learner.sampled(index, 0)
            step = TrainingStep(member.folder.path, member.step, metrics, sampled)
            if (name := hosts.on_writer(functools.partial(call_back, self._callbacks, step))) and member.is_live:
                member.stop(name)
                self._display.note(f"{member.folder.path.name} was stopped {member.record.summary['stopped']}")
                has_stopped = True
        return has_stopped

    def _advance(self, max_steps: int) -> None:
        self._report_training()
        live = self._live()
        wanted = min(max_steps, *(self._members[i].steps_until_due for i in live))
        began = time.perf_counter()
        self._state, metrics = self._learner.advance(self._frozen, self._state, wanted, live)
        taken = metrics["loss"].shape[1]
        seconds = (time.perf_counter() - began) / taken
        self._steps_per_call = hosts.on_writer(lambda: math.ceil(_SECONDS_PER_CALL / seconds))
        share = {"step_time": seconds / len(self._learner.seeds)}
        for i, n in itertools.product(live, range(taken)):
            if self._members[i].is_live:
                row = {name: float(x[i, n]) for name, x in metrics.items()} | share
                self._members[i].add_step(row, functools.partial(self._learner.sampled, i, n))
                self._advise(self._members[i])
        self._stepped = live

    def _advise(self, member: Member) -> None:
        recent = member.record.recent_rows
        if member.is_live and (len(recent) >= _STEPS_BEFORE_ADVICE or member.is_at_end):
            for warning in self._learner.advice(recent):
                if member.record.add_advice(member.step, warning):
                    self._display.warn(warning, about=member.folder.path.name)

    def _keep_finite(self, indices: Iterable[int]) -> list[int]:
        """Return the members whose state is finite, and end the rest. No loss has yet checked the last update."""
        finite = []
        for index in indices:
            if all(hosts.exchange(devices.is_finite(self._state, index))):
                finite.append(index)
            else:
                self._members[index].diverge("the weights are not finite")
        return finite

    def _save(self, indices: list[int]) -> None:
        for index in indices:
            self._members[index].save(*devices.member((self._frozen, self._state), index))

    def _report_training(self) -> None:
        live = [self._members[i] for i in self._live()]
        rows = [member.record.rows[-1] for member in live if member.record.rows]
        shared = [name for name in (rows[0] if rows else ()) if all(row.get(name) is not None for row in rows)]
        means = {name: sum(row[name] for row in rows) / len(rows) for name in shared}
        self._report("training", min(m.step for m in live), max(m.plan.steps for m in live), means)

    def _report(self, phase: str, done: int, total: int, figures: Mapping[str, Any]) -> None:
        self._stop.raise_if_signalled()
        self._display.progress(phase, done, total, figures)


@contextlib.contextmanager
def _tracing(folder: RunFolder) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host's share of a step several times over.
    with tempfile.TemporaryDirectory() as scratch:  # The folder may be in a bucket.
        with jax.profiler.trace(scratch, profiler_options=options):
            yield
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            folder.write(f"{PROFILE}/{file.relative_to(scratch).as_posix()}", file.read_bytes())
