"""A MODEL argument, which may also be a run folder."""

from typing import Any

from rlx.api.parsing import read_config
from rlx.errors import UserError
from rlx.models.network import Network, Params
from rlx.models.source import ModelSource, find_model
from rlx.run.checkpoints import Checkpoints
from rlx.run.folder import CONFIG, MODEL, RunFolder


def options_of_run(name: str) -> dict[str, Any]:
    """Empty where `name` is not a run folder."""
    folder = RunFolder(name)
    return read_config(folder.path / CONFIG) if folder.has(CONFIG) and folder.has(MODEL) else {}


def open_model(name: str, checkpoint: int | str | None = None) -> ModelSource:
    if options_of_run(name):
        return model_of_run(RunFolder(name), checkpoint)
    if checkpoint is not None:
        raise UserError(f"--checkpoint needs a run folder, and {name} is not one")
    return find_model(name)


def model_of_run(folder: RunFolder, checkpoint: int | str | None = None) -> ModelSource:
    checkpoints = Checkpoints(folder)
    steps = checkpoints.steps()
    if not steps:
        raise UserError(f"the run in {folder.path} has no checkpoint yet")
    best = folder.read_summary()["best"] or {}
    by_name = {"last": steps[-1], "best": best.get("step"), **{str(step): step for step in steps}}
    step = by_name.get("last" if checkpoint is None else str(checkpoint))
    if step not in steps:
        raise UserError(f"{folder.path} has no checkpoint {checkpoint}, only: {', '.join(by_name)}")

    def read_params() -> Params:
        return checkpoints.restore_params(step, Network(source.architecture).shapes)

    try:
        source = ModelSource.from_json(folder.read(MODEL), read_params)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder.path / MODEL} is damaged: {error}") from error
    return source
