"""Tell a user how much memory a run needs on each device, and how many devices would do."""

import dataclasses
import math

from rlx.api.jobs import Job
from rlx.io.console import Display
from rlx.parallel import devices
from rlx.parallel.memory import IN_TRAINING, in_gib
from rlx.training.options import why_not_sharded

_DEVICE_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256)
_COUNTS_SHOWN = 6


def describe_memory(job: Job) -> str:
    needs, there = job.setup.memory(job.setup.learner, devices.count()), in_gib(devices.memory_bytes())
    parts = ", ".join(f"{name} {in_gib(size)}" for name, size in needs._asdict().items() if size)
    sharded = ", with sharded weights" if job.is_sharded else ""
    lines = [f"memory: roughly {in_gib(needs.peak)} of a device's {there}, besides the program itself"]
    lines.append(f"({parts}{sharded})")
    peaks = _sharded_peaks(job)
    if job.model is not None:
        lines.append(_enough_devices(job, peaks))
    if shown := list(peaks.items())[:_COUNTS_SHOWN]:
        lines += ["With --shard-weights:", *(f"{n:4} devices need {in_gib(x)} each" for n, x in shown)]
    return "\n".join(lines)


def warn_of_memory(job: Job, display: Display, runs: int = 1) -> None:
    """Warn of too little memory before the run, since the system may later end the process without a word."""
    count, runs = devices.count(), 1 if job.is_sharded else runs
    needs = job.setup.memory(job.setup.learner, 1 if devices.spreads(runs) else count)
    needed, there = math.ceil(runs / count) * needs.peak, devices.memory_bytes()
    if needed > there:
        enough = f" {_enough_devices(job, _sharded_peaks(job))}" if job.model is not None and runs == 1 else ""
        display.warn(f"training needs about {in_gib(needed)}, and a device has {in_gib(there)}.{enough} {IN_TRAINING}")


def _enough_devices(job: Job, sharded_peaks: dict[int, int]) -> str:
    there = devices.memory_bytes()
    if job.setup.memory(job.setup.learner, 1).peak <= there:
        return "One such device would do."
    for count, peak in sharded_peaks.items():
        if peak <= there:
            return f"With sharded weights, {count} such devices would do."
    assert job.model is not None
    reason = why_not_sharded(job.setup.options, job.model)
    return f"{reason}." if reason else f"Even {_DEVICE_COUNTS[-1]} such devices would not do."


def _sharded_peaks(job: Job) -> dict[int, int]:
    """Estimate a device's peak with sharded weights, for each number of devices."""
    if job.model is None or why_not_sharded(job.setup.options, job.model):
        return {}
    learner = dataclasses.replace(job.setup.learner, shards_weights=True)
    return {count: job.setup.memory(learner, count).peak for count in _DEVICE_COUNTS}
