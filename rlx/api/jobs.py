"""Prepare jobs, and train them side by side. A job is a run that has passed every check and written nothing."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath

from rlx.api import forking, layers, model_choice, prompt_records, resuming
from rlx.api.setup import find_schemas, set_up
from rlx.config.schema import Values, parse, require_known
from rlx.data.formats.memory import keep_rows
from rlx.data.held_out import Past
from rlx.errors import Interrupted, RunFailed, UserError
from rlx.io import storage
from rlx.io.console import Display
from rlx.models.source import ModelSource
from rlx.parallel import devices, hosts
from rlx.parallel.memory import IN_TRAINING, explaining_out_of_memory
from rlx.preference.refitting import RefittingLearner
from rlx.runs import forks, trackers
from rlx.runs.checkpoints import Checkpoints, Damaged
from rlx.runs.folder import CONFIG, METRICS, MODEL, PROMPTS, SUMMARY, RunFolder
from rlx.runs.saved import run_options
from rlx.runs.stored import copy_code, read_stored, storable, write_config
from rlx.runs.sweep_index import SWEEP, read_index
from rlx.training.callbacks import Callback
from rlx.training.learner import Learner
from rlx.training.loop import Loop
from rlx.training.member import Member, restore_latest
from rlx.training.method import Setup, Shared
from rlx.training.options import ModelOptions, is_model


@dataclasses.dataclass(frozen=True)
class Job:
    folder: RunFolder
    setup: Setup
    model: ModelSource | None
    may_resume: bool
    saved_step: int | None  # Of the latest checkpoint.
    fork: forking.Fork | None = None  # Until `begin_fork` has given the run a checkpoint of its own.
    has_just_forked: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.model is not None and self.setup.learner.shards_weights


def prepare(
    algorithm: Any,
    options: Values,
    config: epath.PathLike | None,
    folder: RunFolder,
    resume: bool,
    display: Display,
    shared: Shared,
) -> Job:
    """Set up a run, and check that it may start or resume in `folder`."""
    forks.refuse_own_folder(options.get("fork"), folder)
    resuming.require_free(folder, resume)
    values = layers.gather_options(algorithm, options, config, folder, shared)
    require_known(values, *(schemas := find_schemas(algorithm, values)))
    saved_step = max(Checkpoints(folder).steps(), default=None)
    saved = None if saved_step is None else read_stored(folder.path / CONFIG)
    origin = forks.open_origin(values["fork"]) if values.get("fork") and not saved else None
    if issubclass(schemas.method, ModelOptions):
        given, shape, resumed = model_choice.model_in(values), parse(schemas.model, values), folder if saved else None
        if origin:
            forking.require_same_model(origin, values)
            resumed = origin.run.folder
        step = model_choice.step_to_start_from(given, values, origin.run.options if origin else saved)
        values["checkpoint"], model = step, model_choice.open_for_run(given, shape, resumed, shared, step)
        build = functools.partial(set_up, algorithm, values, model, display, shared)
        if origin:
            setup = _with_parents_past(build, origin, display, shared)
        else:
            setup = build(_past(given, folder, resumed, display, shared))
        setup = model_choice.with_model(setup, given, model, shape, shared)
        if "data" in values and "reward" in setup.config.keys() - values.keys() and run_options(given).get("reward"):
            display.warn(f"the rewards of the model's task stay with it, so this run uses {setup.config['reward'][0]}")
    else:
        model, setup = None, set_up(algorithm, values, None, display, shared)
    setup = dataclasses.replace(setup, config=storable(setup.config))
    if isinstance(setup.learner, RefittingLearner):
        setup.learner.folders = [folder]
    if saved and saved_step is not None:
        resuming.require_same_options(folder, saved, setup.config)
        resuming.require_same_inputs(folder, setup.facts)
        resuming.require_steps(folder, saved_step, setup.config["steps"])
        if started_from := folder.read_summary().get("model"):  # Those files may be gone by now.
            setup.facts["model"] = started_from
    trackers.require(setup.config["track"])
    if origin is None:
        return Job(folder, setup, model, resume, saved_step)
    if started_from := origin.run.summary.get("model"):
        setup.facts["model"] = started_from
    fork = forking.plan_fork(origin, algorithm, setup, schemas)
    return Job(folder, dataclasses.replace(setup, warm_start=None), model, resume, None, fork)


def _with_parents_past(build: Callable[[Past], Setup], origin: forks.Origin, display: Display, shared: Shared) -> Setup:
    """Set up a fork, which holds out what its parent did and scores nothing that its parent trained on."""
    record, data = prompt_records.stored_record(origin.run.folder), origin.run.summary["data"]
    if record is None or data.get("held_out_in_train"):  # That rule would split the same rows in another way.
        setup = build(record.past if record else Past(keeps_first_split=True))
        if not forking.changed_data(data, setup.data):
            return setup
    return build(shared.once(_models_past, str(storage.absolute(origin.run.folder.path)), display))


def _past(model: Any, folder: RunFolder, resumed: RunFolder | None, display: Display, shared: Shared) -> Past:
    """Find which prompts the model had met before this run."""
    if resumed and (record := prompt_records.stored_record(resumed)):
        return record.past
    sweeps = (folder.path.parent, folder.path.parent.parent) if "-seed=" in folder.path.name else ()
    if resumed or any(shared.once(_has_first_split, str(path)) for path in sweeps):
        return Past(keeps_first_split=True)
    return shared.once(_models_past, model, display)


def _has_first_split(sweep: str) -> bool:
    """Tell whether the first release began this sweep, whose new runs must then be comparable with its old ones."""
    folders = [entry.folder for entry in read_index(sweep).entries] if RunFolder(sweep).has(SWEEP) else []
    return any(folder.has(SUMMARY) and not folder.has(PROMPTS) for folder in folders)


def _models_past(model: Any, display: Display) -> Past:
    return model.past if is_model(model) else prompt_records.known_record(model, display).inherited


def require_agreement(job: Job) -> None:
    """Check that all processes have the same run, or they would wait for ever or add up unrelated gradients."""
    mine = {**job.setup.config, "code and data": job.setup.facts, "latest checkpoint": job.saved_step}
    mine["whether their memory calls for --shard-weights"] = job.is_sharded
    # Each machine may keep the same files in a place of its own, and their hashes are compared.
    mine = {name: x for name, x in mine.items() if name not in ("data", "eval_data", "test_data")}
    first, *others = hosts.exchange({k: hashlib.sha256(json.dumps(x).encode()).hexdigest() for k, x in mine.items()})
    if differing := [name for other in others for name in first if other.get(name) != first[name]]:
        raise UserError(f"the processes differ in {differing[0]}: each needs the same options and one shared --out")


def run_together(
    jobs: Sequence[Job],
    learner: Learner,
    display: Display,
    callbacks: Sequence[Callback] = (),
    group: str | None = None,
    profile: bool = False,
) -> list[Member]:
    """Train `jobs`, which are the first members of `learner`. `group` names their sweep."""
    members: list[Member] = []
    with explaining_out_of_memory(IN_TRAINING), contextlib.ExitStack() as held:
        for job in jobs:
            members.append(held.enter_context(_opened(job, learner, display, group)))
            members[-1].share_frozen(members[0])
        Loop(learner, members, display, callbacks).run(profile)
    return members


@contextlib.contextmanager
def naming_the_folder(folder: RunFolder) -> Iterator[None]:
    """Add to the message about a signal which folder to resume."""
    try:
        yield
    except Interrupted as stop:
        stop.args = (f"{stop}\nto carry on, run the command again with --out {folder.path} --resume",)
        raise


def write_options(job: Job) -> None:
    """Write what opens the run again: its options, the user's code, its prompts and its model's description."""
    keep_rows(job.folder.path, job.folder.write)
    write_config(job.folder, CONFIG, job.setup.config)
    copy_code(job.folder, job.setup.config)
    if (record := job.setup.record) and not record.past.keeps_first_split:
        job.folder.write(PROMPTS, record.to_bytes())
    if job.model is not None:
        job.folder.write(MODEL, job.model.to_json())


def begin_fork(job: Job, display: Display) -> Job:
    """Give a fork its parent's logs and state, and return it as a run that resumes. Other jobs stay as they are."""
    if (fork := job.fork) is None:
        return job
    try:
        with explaining_out_of_memory(IN_TRAINING):
            frozen, state = fork.read(display.progress)
    except Damaged:
        forks.open_origin(str(fork.origin))  # A parent that is still training may just have removed the step.
        raise

    def write() -> dict[str, Any]:
        with contextlib.ExitStack() as held:
            _claim(job, held, display)
            try:
                sources = forking.copy_rows(job.setup.config, job.folder)
                write_options(_with_config(job, sources))
                keeps_rollouts = bool(job.setup.config.get("log_rollouts"))
                forks.copy_history(fork.origin, job.folder, job.setup.facts, fork.keeps_results, keeps_rollouts)
                Checkpoints(job.folder).save(fork.origin.step, frozen, state)  # Until now a kill starts it again.
            except OSError as error:
                raise RunFailed(f"could not write to {job.folder.path}: {error}") from error
        return sources

    begun = _with_config(job, hosts.on_writer(write))
    return dataclasses.replace(begun, may_resume=True, saved_step=fork.origin.step, fork=None, has_just_forked=True)


def _with_config(job: Job, changes: Values) -> Job:
    return dataclasses.replace(job, setup=dataclasses.replace(job.setup, config={**job.setup.config, **changes}))


def _claim(job: Job, held: contextlib.ExitStack, display: Display) -> None:
    """Lock the job's folder, and empty it unless it has a checkpoint."""
    folder, first_step = job.folder, job.fork.origin.step if job.fork else 0
    held.enter_context(folder.claim())
    if (not job.may_resume and folder.is_taken()) or job.saved_step != max(Checkpoints(folder).steps(), default=None):
        raise UserError(f"another process has just trained in {folder.path}")
    if job.saved_step is None:
        if any(row["step"] > first_step for row in folder.read_rows(METRICS)):  # Someone has removed the checkpoints.
            display.warn(f"there is no checkpoint, so the run starts again. Its results are in {folder.set_aside()}")
        folder.clear()


@contextlib.contextmanager
def _opened(job: Job, learner: Learner, display: Display, group: str | None) -> Iterator[Member]:
    folder, config, checkpoints = job.folder, job.setup.config, Checkpoints(job.folder)
    with contextlib.ExitStack() as held:
        hosts.on_writer(lambda: _claim(job, held, display))
        names = config["track"] if hosts.is_writer() else []
        try:
            restored = restore_latest(folder, learner, display)  # Before anything is written or cut back.
            write_options(job)
            with trackers.open_trackers(names, folder, config, group, restored and restored.step) as track:
                facts = {**_environment(), **job.setup.facts}
                member = Member(folder, job.setup.options, facts, job.setup.learner.score, restored, track)
                del restored  # The host's copy, which the member frees once it is on the devices.
                if gap := member.record.missing_steps:
                    display.warn(f"{METRICS} was cut short, and stays without {gap}", about=folder.path.name)
                yield member
        except (UserError, RunFailed) as error:
            is_copy = job.has_just_forked and checkpoints.steps() == [job.saved_step] and isinstance(error, UserError)
            if is_copy or not checkpoints.steps():  # Nothing was trained, so the corrected command may use the folder.
                error.args = (str(error).partition("\nsaved step")[0],)
                folder.clear()
            raise
        except OSError as error:
            raise RunFailed(f"could not write to {folder.path}: {error}") from error


def _environment() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("rlx", "jax", "flax", "optax")}
    return {
        "versions": {**versions, "python": platform.python_version()},
        "device_count": devices.count(),
        "device": jax.devices()[0].device_kind,
    }
