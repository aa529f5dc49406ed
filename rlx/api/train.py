"""`rlx.train`: start a run in a folder, or carry one on."""

import dataclasses
import datetime
import secrets
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from rlx.api import jobs
from rlx.api.catalog import ALGORITHMS
from rlx.api.memory import describe_memory, warn_of_memory
from rlx.api.setup import takes_rows
from rlx.config import user_code
from rlx.data.formats.memory import holding_rows
from rlx.data.sources import with_sources
from rlx.errors import RunFailed, UserError
from rlx.io import storage
from rlx.io.console import Display, plain_console, printable
from rlx.parallel import devices, hosts
from rlx.runs.folder import CURVES, RunFolder, WatchedFolder
from rlx.training.callbacks import find_callbacks
from rlx.training.method import Shared


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its summary.json."""

    path: epath.Path
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return str(storage.absolute(self.path))


@holding_rows()
def train(
    algorithm: Any,
    *,
    out: epath.PathLike | None = None,
    config: epath.PathLike | None = None,
    resume: bool = False,
    quiet: bool = False,
    dry_run: bool = False,
    profile: bool = False,
    callbacks: Any = None,
    **options: Any,
) -> Run:
    """Train a policy, as `rlx train` does.

    Args:
        algorithm: a name from `rlx list`, FILE.py:NAME, a Recipe, or a function that returns one.
        out: the run folder. Default: a new one under `runs/`.
        config: a YAML file of options, which `options` override.
        resume: carry on from the latest checkpoint in `out`, or start if it has none.
        quiet: show no progress.
        dry_run: check the data and rewards, show a prompt and estimate the memory. The Run has an empty summary.
        profile: trace a few steps with JAX's profiler, into the folder's `profile/`.
        callbacks: functions, or FILE.py:FUNC, that are given a `TrainingStep` after each step. One that returns True
            ends the run there, with an evaluation and a checkpoint. The run does not store them.
        options: those of `rlx train --help`, with underscores. `task`, `reward` and `optimizer` take objects,
            and `data`, `eval_data` and `test_data` take a list of dicts, a DataFrame or a Dataset.
            `fork` takes RUN@STEP, a path or a Run.
    """
    if resume and out is None:
        raise UserError("--resume needs --out, the folder of the run to carry on")
    if out is None:
        out = hosts.on_writer(lambda: unused_path(user_code.recorded(algorithm, ALGORITHMS)))
    folder = RunFolder(out) if hosts.is_writer() else WatchedFolder(out)
    devices.use_compilation_cache()
    with (
        Display(quiet, silent=not hosts.is_writer()) as display,
        hosts.watching_for_lost_processes(),
        jobs.naming_the_folder(folder),
    ):
        callbacks = hosts.on_each(lambda: find_callbacks(callbacks))
        given = hosts.on_each(lambda: with_sources(options, folder.path) if takes_rows(algorithm) else options)
        job = hosts.on_each(lambda: jobs.prepare(algorithm, given, config, folder, resume, display, Shared()))
        jobs.require_agreement(job)
        warn_of_memory(job, display)
        notes = job.fork.notes if job.fork else []
        if dry_run:
            report_dry_run(job, notes)
            return Run(folder.path, {})
        device = jax.devices()[0].device_kind
        subject = job.setup.config.get("model") or job.setup.config["algorithm"]
        how = " with sharded weights" if job.is_sharded else ""
        display.note(f"training {subject} on {devices.count()} x {device}{how}, into {folder.path}")
        for note in notes:
            display.note(note)
        job = jobs.begin_fork(job, display)
        (member,) = jobs.run_together([job], job.setup.learner, display, callbacks, profile=profile)
        hosts.exchange(None)  # The writer has finished.
        if member.failure:
            raise RunFailed(member.failure)
        display.summary(member.record.summary, member.record.samples, folder.path / CURVES)
    return Run(folder.path, folder.read_summary())


def unused_path(name: str) -> str:
    """Make up a new folder under `runs/`."""
    stem = f"runs/{name.rpartition(':')[2]}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    return f"{stem}-{secrets.token_hex(2)}"  # Jobs of an array may start in the same second.


def report_dry_run(job: jobs.Job, notes: Sequence[str]) -> None:
    """Print what a run would start with, and raise as it would if a reward fails on the first rows."""
    console = plain_console(stderr=False)
    for part in (*job.setup.preview(), *map(printable, notes), describe_memory(job)):
        console.print(part, "", sep="\n", soft_wrap=isinstance(part, str))
    console.print("Nothing was trained or written.")
