"""Sort a sweep's jobs into batches that share a compiled step, and train those batches."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from etils import epath

from rlx.api import resuming
from rlx.api.jobs import Job, begin_fork, run_together, write_options
from rlx.errors import Diverged
from rlx.io.console import Display
from rlx.parallel import devices
from rlx.parallel.memory import IN_TRAINING, explaining_out_of_memory
from rlx.runs.checkpoints import has_tree, read_tree, write_tree
from rlx.runs.folder import CONFIG
from rlx.runs.stored import read_stored
from rlx.training.callbacks import Callback
from rlx.training.learner import side_by_side

WARM_STARTS, TEST = "warm-starts", "test"

_MAX_RUNS_PER_CPU_DEVICE, _MAX_CONTROL_RUNS_PER_CPU_DEVICE = 8, 32


@dataclasses.dataclass(frozen=True)
class RunBatch:
    jobs: Sequence[Job]
    size: int  # Of the compiled step. A last batch is padded to it, which is quicker than compiling again.


def unfinished_jobs(jobs: Sequence[Job]) -> list[Job]:
    """Leave out the jobs that have taken their steps, and those that would only diverge again."""

    def has_ended(job: Job) -> bool:
        summary = job.folder.read_summary(missing_ok=True)
        if summary.get("diverged"):
            return job.saved_step is not None or read_stored(job.folder.path / CONFIG) == job.setup.config
        if summary.get("final") and job.saved_step is None:  # Its checkpoints were deleted, and its results stand.
            resuming.require_same_options(job.folder, read_stored(job.folder.path / CONFIG), job.setup.config)
            resuming.require_same_inputs(job.folder, job.setup.facts)
        return bool(summary.get("final")) and bool(
            summary["steps"] == job.setup.config["steps"] or summary.get("stopped")
        )

    return [job for job in jobs if not has_ended(job)]


def train_all(
    jobs: Sequence[Job],
    sweep: epath.Path,
    runs_per_batch: int | None,
    display: Display,
    callbacks: Sequence[Callback] = (),
) -> None:
    # All at once, since a parent that is still training removes its older checkpoints.
    for note in dict.fromkeys(note for job in jobs if job.fork for note in job.fork.notes[1:]):
        display.note(note)
    jobs = [begin_fork(job, display) for job in jobs]
    warm_starts, reasons = needing_warm_starts(jobs, sweep), {}
    for number, job in enumerate(warm_starts, 1):
        display.note(f"warm start {number} of {len(warm_starts)}")
        if reason := compute_warm_start(job, sweep, display):
            reasons[job.setup.warm_start] = reason
    trainable = []
    for job in jobs:
        if job.setup.warm_start in reasons and job.saved_step is None:
            _mark_diverged(job, reasons[job.setup.warm_start], display)
        else:
            trainable.append(job)
    batches = [batch for batches in plan_batches(trainable, runs_per_batch) for batch in batches]
    for number, batch in enumerate(batches, 1):
        display.note(f"batch {number} of {len(batches)}: {len(batch.jobs)} runs")
        _train_batch(batch, sweep, display, callbacks)


def plan_batches(jobs: Sequence[Job], runs_per_batch: int | None) -> list[list[RunBatch]]:
    """Return a list of batches for each compiled step."""
    by_program: dict[Hashable, list[Job]] = {}
    for job in jobs:
        by_program.setdefault((job.setup.program, job.saved_step is None and not job.fork), []).append(job)
    programs = []
    for alike in by_program.values():
        # Runs side by side would each be whole on a device.
        size = 1 if alike[0].is_sharded else _batch_size(len(alike), _runs_per_device(alike[0]), runs_per_batch)
        # Runs of one length end together.
        alike.sort(key=lambda job: job.setup.config["steps"] - (job.saved_step or 0))
        programs.append([RunBatch(alike[at : at + size], size) for at in range(0, len(alike), size)])
    return programs


def needing_warm_starts(jobs: Sequence[Job], sweep: epath.Path) -> list[Job]:
    """Return one job for each warm start that is still to be computed."""
    first = {job.setup.warm_start: job for job in reversed(jobs) if job.setup.warm_start and job.saved_step is None}
    return [job for job in reversed(first.values()) if not has_tree(_warm_start_path(job, sweep))]


def compute_warm_start(job: Job, sweep: epath.Path, display: Display) -> str | None:
    """Compute a warm start and save it in the sweep's folder, or return the reason why it diverged."""
    try:
        with explaining_out_of_memory(IN_TRAINING):
            weights = job.setup.learner.first_weights[0](display.progress)
    except Diverged as error:
        return str(error)
    write_tree(_warm_start_path(job, sweep), weights)
    return None


def _mark_diverged(job: Job, reason: str, display: Display) -> None:
    display.warn(reason, about=job.folder.path.name)
    with job.folder.claim():
        write_options(job)
        job.folder.write_summary({**job.setup.facts, "steps": 0, "start": None, "final": None, "diverged": reason})


def _train_batch(batch: RunBatch, sweep: epath.Path, display: Display, callbacks: Sequence[Callback]) -> None:
    padded = [*batch.jobs, *[batch.jobs[0]] * (batch.size - len(batch.jobs))]
    learner = side_by_side([_with_saved_warm_start(job, sweep) for job in padded])
    group = f"{sweep.parent.name}/{TEST}" if sweep.name == TEST else sweep.name
    for member in run_together(batch.jobs, learner, display, callbacks, group):
        if member.failure:
            display.warn(member.failure, about=member.folder.path.name)


def _with_saved_warm_start(job: Job, sweep: epath.Path) -> Any:
    learner = job.setup.learner
    if job.setup.warm_start is None:
        return learner
    path = _warm_start_path(job, sweep)
    return dataclasses.replace(learner, first_weights=[lambda _: read_tree(path, learner.weight_shapes)])


def _warm_start_path(job: Job, sweep: epath.Path) -> epath.Path:
    return sweep / WARM_STARTS / str(job.setup.warm_start)


def _batch_size(runs: int, per_device: int, runs_per_batch: int | None) -> int:
    """Choose the batch size. With a multiple of the device count each device has whole runs, and otherwise all."""
    count = devices.count()
    limit = runs_per_batch or max(1, per_device * count)
    size = math.ceil(runs / math.ceil(runs / limit))
    spread = math.ceil(size / count) * count
    return spread if size > 1 and spread <= limit and (size >= count or size > per_device) else size


def _runs_per_device(job: Job) -> int:
    per_device = 2 * devices.activation_budget() // job.setup.memory(job.setup.learner, 1).peak
    limit = _MAX_RUNS_PER_CPU_DEVICE if job.model else _MAX_CONTROL_RUNS_PER_CPU_DEVICE
    return min(per_device, limit) if jax.default_backend() == "cpu" else per_device
