"""`rlx.train`: start a run in a folder, or carry one on."""

import dataclasses
import datetime
import importlib.metadata
import platform
import secrets
from typing import Any

import jax
import yaml
from etils import epath

from rlx.api import layering, parsing, resuming, user_code
from rlx.api.catalog import ALGORITHMS
from rlx.api.layering import Values
from rlx.api.options import TrainOptions
from rlx.api.setup import Setup, schemas, set_up
from rlx.api.sources import model_of_run, open_model, options_of_run
from rlx.errors import RunFailed, UserError
from rlx.models.architecture import SIZES
from rlx.models.source import ModelSource, find_model
from rlx.run import devices
from rlx.run.checkpoints import Checkpoints
from rlx.run.console import Display
from rlx.run.folder import CONFIG, METRICS, MODEL, RunFolder
from rlx.run.loop import Loop, Plan


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of its summary.json."""

    path: epath.Path
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path.resolve())


def train(
    algorithm: Any,
    *,
    out: epath.PathLike | None = None,
    config: epath.PathLike | None = None,
    resume: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Trains a policy, as `rlx train` does.

    Args:
        algorithm: a name from `rlx list`, FILE.py:NAME, a Recipe, or a function that returns one.
        out: the run folder. Default: a new one under `runs/`.
        config: a YAML file of options, which `options` override.
        resume: carry on from the latest checkpoint in `out`, or start if it has none.
        quiet: show no progress.
        options: those of `rlx train --help`, with underscores. `task`, `reward` and `optimizer` take objects.
    """
    if resume and out is None:
        raise UserError("--resume needs --out, the folder of the run to carry on")
    folder = RunFolder(out if out is not None else _unused_path(user_code.recorded(algorithm, ALGORITHMS)))
    saved = resuming.saved_options(folder, resume)
    values = gather_options(algorithm, options, config, folder, saved)
    parsing.require_known(values, TrainOptions, *schemas(algorithm, values))

    devices.use_compilation_cache()
    with Display(quiet) as display:
        if Checkpoints(folder).steps():
            model = model_of_run(folder)
            setup = set_up(algorithm, values, model, display)
            resuming.require_same_options(folder, saved, setup.config)
        else:
            name = parsing.parse(TrainOptions, values).model
            model = find_model(name) if name in SIZES else open_model(name)
            setup = set_up(algorithm, values, model, display)
        with folder.claim():
            if not resume and folder.is_taken():
                raise UserError(f"another process has just started a run in {folder.path}")
            _run(setup, model, folder, display)
    return Run(folder.path, folder.read_summary())


def gather_options(
    algorithm: Any, options: Values, config: epath.PathLike | None, folder: RunFolder, saved: Values
) -> dict[str, Any]:
    """`options`, over the config file's, over those `saved` in the folder, over the problem of a run as model."""
    name = user_code.recorded(algorithm, ALGORITHMS)
    from_file = parsing.read_config(config) if config is not None else {}
    if (named := from_file.pop("algorithm", name)) != name:
        raise UserError(f"{config} is for the algorithm {named}, not {name}")
    of_recipe = schemas(algorithm, {})[0].model_fields
    is_whole = layering.is_resolved(from_file)
    given = layering.inherit(from_file, options, of_recipe) if is_whole else layering.override(from_file, options)
    earlier = {key: value for key, value in saved.items() if key != "algorithm"}
    if saved and Checkpoints(folder).steps():
        resuming.require_same_code(folder, saved, name, given)
        return layering.override(earlier, given)
    if saved or is_whole:
        return layering.inherit(earlier, given, of_recipe)
    model = parsing.parse(TrainOptions, {"model": given.get("model", "tiny")}).model
    return layering.problem_of({} if model in SIZES else options_of_run(model), given)


def _run(setup: Setup, model: ModelSource, folder: RunFolder, display: Display) -> None:
    checkpoints, config = Checkpoints(folder), setup.config
    if checkpoints.steps():
        resuming.require_same_inputs(folder, setup.facts, config["steps"])
    else:
        if folder.read_rows(METRICS):  # Someone has removed the checkpoints.
            display.warn(f"there is no checkpoint, so the run starts again. Its results are in {folder.set_aside()}")
        folder.clear()
    folder.write(CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    folder.write(MODEL, model.to_json())
    device = jax.devices()[0].device_kind
    versions = {name: importlib.metadata.version(name) for name in ("rlx", "jax", "flax", "optax")}
    facts = {"versions": {**versions, "python": platform.python_version()}, **setup.facts}
    facts |= {"device_count": jax.device_count(), "device": device}
    plan = Plan(**{field.name: config[field.name] for field in dataclasses.fields(Plan)})
    display.note(f"training {config['model']} on {jax.device_count()} x {device} in {folder.path}")
    try:
        Loop(setup.learner, folder, plan, facts, display).run()
    except (UserError, RunFailed):
        if not checkpoints.steps():  # Nothing was trained, so the corrected command may use the same folder.
            folder.clear()
        raise
    except OSError as error:
        raise RunFailed(f"could not write to {folder.path}: {error}") from error


def _unused_path(algorithm: str) -> str:
    stem = f"runs/{algorithm.rpartition(':')[2]}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    return f"{stem}-{secrets.token_hex(2)}"  # Jobs of an array may start in the same second.
