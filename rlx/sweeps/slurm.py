"""Hand a sweep's work to Slurm through submitit: first the warm starts, and then a job for each batch."""

import contextlib
import dataclasses
import io
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from rlx.api import forking, jobs
from rlx.errors import Interrupted, RunFailed, UserError, exit_soon, explaining, require_extra
from rlx.io.console import Display
from rlx.parallel import devices
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import RunFolder
from rlx.sweeps.batches import compute_warm_start, needing_warm_starts, plan_batches, train_all, unfinished_jobs
from rlx.sweeps.points import SweepOptions
from rlx.training.method import Shared

_LOGS = "jobs"
_RESOURCES = {"name": "rlx", "timeout_min": 240}  # submitit's own limit is five minutes.
_SECONDS_BETWEEN_POLLS = 1
_MAX_FRUITLESS_STARTS = 10
_LOCAL_STARTS = 6  # submitit's local executor starts a job no more often, and has no option for it.
_TASK_COUNTS = ("nodes", "tasks_per_node", "ntasks_per_node")
_REFUSALS = (RuntimeError, NameError, ValueError, TypeError, AssertionError, OSError, pickle.PicklingError)


@dataclasses.dataclass(frozen=True)
class Request:
    """A run as the user gave it. The machine that trains it works out the defaults that depend on its devices."""

    algorithm: Any
    options: Mapping[str, Any]
    out: str

    def prepare(self, display: Display, shared: Shared) -> jobs.Job:
        return jobs.prepare(self.algorithm, self.options, None, RunFolder(self.out), True, display, shared)


@dataclasses.dataclass
class _Work:
    requests: Sequence[Request]
    sweep: str
    runs_per_batch: int | None
    only_warm_start: bool = False
    reached: tuple[int, ...] = ()  # The runs' saved steps, added up, each time that the job was queued again.
    is_requeued: bool = False

    def __call__(self) -> str | None:
        """Train, and return a user's mistake as text, since submitit would turn the error into a traceback."""
        from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE

        devices.use_compilation_cache()
        try:
            while True:
                try:
                    self._train()
                    return None
                except Interrupted as stop:
                    # It has saved. Like any submitit job it works on, until it is killed or told to queue again.
                    if stop.signal_number != signal.SIGTERM:
                        raise
        except UserError as error:
            return str(error)
        finally:
            if self.is_requeued:  # Even if submitit's SystemExit was taken for that of a user's file as it loaded.
                exit_soon(LOCAL_REQUEUE_RETURN_CODE)
                sys.exit(LOCAL_REQUEUE_RETURN_CODE)

    def _train(self) -> None:
        display, shared, sweep = Display(in_sweep=True), Shared(), epath.Path(self.sweep)
        pending = unfinished_jobs([request.prepare(display, shared) for request in self.requests])
        if not self.only_warm_start:
            train_all(pending, sweep, self.runs_per_batch, display)
        elif needing_warm_starts(pending, sweep):
            compute_warm_start(pending[0], sweep, display)

    def checkpoint(self) -> Any:
        """Queue the work again. submitit calls this at a preemption or a timeout, once the runs have saved."""
        import submitit

        steps = sum(max(Checkpoints(RunFolder(request.out)).steps(), default=0) for request in self.requests)
        reached = (*self.reached, steps)
        if (0, *self.reached).count(steps) >= _MAX_FRUITLESS_STARTS:
            raise UserError(
                f"a job was stopped {_MAX_FRUITLESS_STARTS} times in a row before it could finish "
                f"{'its warm start' if self.only_warm_start else 'a step'}: see {epath.Path(self.sweep) / _LOGS}, "
                "and --resume with a larger --resources timeout_min"
            )
        self.is_requeued = True
        return submitit.helpers.DelayedSubmission(dataclasses.replace(self, reached=reached, is_requeued=False))


def check(how: SweepOptions, sweep: epath.Path) -> None:
    if "://" in str(sweep):
        raise UserError("--submit needs an --out on the cluster's shared disk, and not a bucket")
    for name, count in how.resources.items():
        if name.removeprefix(f"{how.submit}_") in _TASK_COUNTS and count not in (1, None):
            raise UserError(
                f"--resources {name}={count}: a job is one process, which uses all its GPUs. "
                "Ask for gpus_per_node, or for more jobs with a smaller --runs-per-batch"
            )
    with tempfile.TemporaryDirectory() as scratch:  # Making an executor makes its folder.
        _executor(how, scratch)


def _executor(how: SweepOptions, logs: str) -> Any:
    require_extra("slurm", "submitit", "--submit")
    import submitit

    with explaining(f"--submit {how.submit}", *_REFUSALS):
        # By default it gives up at the fourth time limit. `_Work.checkpoint` decides instead.
        executor = submitit.AutoExecutor(logs, cluster=how.submit, **{f"{how.submit}_max_num_timeout": sys.maxsize})
        executor.update_parameters(**_RESOURCES | how.resources)
    return executor


def submit(
    pending: Sequence[jobs.Job],
    requests: Mapping[epath.Path, Request],
    sweep: epath.Path,
    how: SweepOptions,
    display: Display,
) -> None:
    """Submit the pending runs, and wait until every job has ended."""

    def work(some: Sequence[jobs.Job], only_warm_start: bool = False) -> _Work:
        return _Work([requests[job.folder.path] for job in some], str(sweep), how.runs_per_batch, only_warm_start)

    for job in (job for job in pending if job.fork):  # Here, since the jobs would all write the one copy at once.
        forking.copy_rows(job.setup.config, job.folder)
    warm_starts = [work([job], only_warm_start=True) for job in needing_warm_starts(pending, sweep)]
    batches = [work(batch.jobs) for batches in plan_batches(pending, how.runs_per_batch) for batch in batches]
    for phase, works in (("warm-start jobs", warm_starts), ("training jobs", batches)):
        _complete(works, sweep, how, phase, display)


def _complete(works: Sequence[_Work], sweep: epath.Path, how: SweepOptions, phase: str, display: Display) -> None:
    ended = []
    while works:
        submitted, again = _queue(works, sweep, how), []
        _wait(submitted, phase, display)
        for job, work in zip(submitted, works, strict=True):
            is_cut_short = how.submit == "local" and not job.paths.result_pickle.exists()
            if is_cut_short and len((rest := job.submission().function).reached) >= len(work.reached) + _LOCAL_STARTS:
                again.append(rest)
            else:
                ended.append(job)
        works = again
    _require_success(ended)


def _queue(works: Sequence[_Work], sweep: epath.Path, how: SweepOptions) -> list[Any]:
    executor = _executor(how, str(sweep / _LOGS))
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # submitit prints what sbatch said, and also raises it.
            return executor.submit_array(works)
    except _REFUSALS as error:
        reason = str(error).strip()[:600] or "sbatch failed, and gave no reason"
        raise UserError(
            f"the jobs could not be submitted: {reason}\nput that right, and carry on with --resume"
        ) from error


def _wait(submitted: Sequence[Any], phase: str, display: Display) -> None:
    try:
        while (done := sum(job.done() for job in submitted)) < len(submitted):
            display.progress(phase, done, len(submitted), {})
            time.sleep(_SECONDS_BETWEEN_POLLS)
    except KeyboardInterrupt:
        for job in submitted:
            job.cancel(check=False)
        raise


def _require_success(ended: Sequence[Any]) -> None:
    from submitit.core.utils import UncompletedJobError

    for job in ended:
        try:
            mistake = job.result()
        except UncompletedJobError as error:
            raise RunFailed(f"job {job.job_id} failed: see {job.paths.stderr}, then carry on with --resume") from error
        if mistake:
            raise UserError(mistake)
