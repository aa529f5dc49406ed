"""A sweep's work handed to Slurm through submitit: first the warm starts, and then a job for each batch."""

import dataclasses
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from rlx.api import batching, jobs
from rlx.api.options import SweepOptions
from rlx.api.sharing import Shared
from rlx.errors import Interrupted, RunFailed, UserError, first_line
from rlx.parallel import devices
from rlx.run.console import Display, SweepDisplay
from rlx.run.folder import RunFolder

_LOGS = "jobs"
_RESOURCES = {"name": "rlx", "timeout_min": 240}  # submitit's own limit is five minutes.
_SECONDS_BETWEEN_LOOKS = 1


@dataclasses.dataclass(frozen=True)
class Request:
    """A run as the user gave it. The machine that trains it works out the defaults that depend on its devices."""

    algorithm: Any
    options: Mapping[str, Any]
    out: str

    def prepare(self, display: Display, shared: Shared) -> jobs.Job:
        return jobs.prepare(self.algorithm, self.options, None, RunFolder(self.out), True, display, shared)


@dataclasses.dataclass(frozen=True)
class _Work:
    requests: Sequence[Request]
    sweep: str
    runs_per_batch: int | None
    only_warm_start: bool = False

    def __call__(self) -> str | None:
        """Gives a user's mistake back as text, which submitit would turn into a traceback."""
        devices.use_compilation_cache()
        display, shared, sweep = SweepDisplay(), Shared(), epath.Path(self.sweep)
        try:
            pending = batching.unfinished([request.prepare(display, shared) for request in self.requests])
            if not self.only_warm_start:
                batching.train_all(pending, sweep, self.runs_per_batch, display)
            elif batching.needing_warm_starts(pending, sweep):
                batching.compute_warm_start(pending[0], sweep, display)
        except UserError as error:
            return str(error)
        except Interrupted as stop:
            if stop.signal_number != signal.SIGTERM:
                raise
            # It has saved. Like any submitit job it now works on, until it is killed or told to queue again.
            return self()
        return None

    def checkpoint(self) -> Any:
        """submitit calls this at a preemption or a timeout, and queues the same work again, which then resumes."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def check(how: SweepOptions, sweep: epath.Path) -> None:
    if "://" in str(sweep):
        raise UserError("--submit needs an --out on the cluster's shared disk, and not a bucket")
    with tempfile.TemporaryDirectory() as scratch:  # Making an executor makes its folder.
        _executor(how, scratch)


def _executor(how: SweepOptions, logs: str) -> Any:
    try:
        import submitit
    except ImportError:
        raise UserError("--submit needs submitit: install rlx with the extra `slurm`") from None
    try:
        made = submitit.AutoExecutor(logs, cluster=how.submit)
        made.update_parameters(**_RESOURCES | how.resources)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UserError(f"--submit {how.submit}: {first_line(error)}") from error
    return made


def submit(
    pending: Sequence[jobs.Job],
    requests: Mapping[epath.Path, Request],
    sweep: epath.Path,
    how: SweepOptions,
    display: Display,
) -> None:
    """Waits until every job has ended."""

    def work(some: Sequence[jobs.Job], **more: bool) -> _Work:
        return _Work([requests[job.folder.path] for job in some], str(sweep), how.runs_per_batch, **more)

    warm_starts = [work([job], only_warm_start=True) for job in batching.needing_warm_starts(pending, sweep)]
    batches = [work(batch.jobs) for batches in batching.plan_batches(pending, how.runs_per_batch) for batch in batches]
    for phase, works in (("warm-start jobs", warm_starts), ("training jobs", batches)):
        if works:
            _wait(_executor(how, str(sweep / _LOGS)).submit_array(works), phase, display)


def _wait(submitted: Sequence[Any], phase: str, display: Display) -> None:
    from submitit.core.utils import UncompletedJobError

    try:
        while (done := sum(job.done() for job in submitted)) < len(submitted):
            display.progress(phase, done, len(submitted), {})
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    except KeyboardInterrupt:
        for job in submitted:
            job.cancel(check=False)
        raise
    for job in submitted:
        try:
            mistake = job.result()
        except UncompletedJobError as error:
            raise RunFailed(f"job {job.job_id} failed: see {job.paths.stderr}, then carry on with --resume") from error
        if mistake:
            raise UserError(mistake)
