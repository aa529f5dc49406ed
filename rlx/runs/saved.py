"""Open a stored run again. Every command that takes a run, or a model that may be one, goes through here."""

import dataclasses
import os
from typing import Any, Self

from rlx.config.schema import Values, parse
from rlx.errors import UserError
from rlx.models.architecture import SIZES
from rlx.models.lora import Lora, LoraOptions
from rlx.models.network import Network, Params, Weights
from rlx.models.own import is_model_file, open_own_model, rebuild_own_model
from rlx.models.source import ModelSource, find_model
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import CONFIG, METRICS, MODEL, SUMMARY, RunFolder
from rlx.runs.stored import read_stored, reopened

OWN_LOOP = "own-loop"  # The algorithm in the config.yaml of `trainer.save`.


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A run folder, and its options as `read_stored` gives them."""

    folder: RunFolder
    options: dict[str, Any]

    def __str__(self) -> str:
        return str(self.folder.path)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder)

    @property
    def summary(self) -> dict[str, Any]:
        return self.folder.read_summary(missing_ok=True)

    @property
    def is_control(self) -> bool:
        return not self.folder.has(MODEL)

    @property
    def is_reward_model(self) -> bool:
        """Whether the run is a reward model. Its results have an offset, even from a user's own subclass."""
        return "offset" in (self.summary.get("start") or {})

    @property
    def lora(self) -> Lora | None:
        return parse(LoraOptions, self.options).lora

    def require_language_model(self) -> Self:
        if self.is_control:
            raise UserError(
                f"{self} is a control run, and holds no language model. It works with `rlx eval` and `rlx collect`"
            )
        return self

    def require_policy(self) -> Self:
        if self.require_language_model().is_reward_model:
            raise UserError(f"{self} is a reward model, which scores text and writes none: give it as --reward")
        return self

    def step(self, checkpoint: int | str | None = None) -> int:
        """Choose the run's weights. With no `checkpoint` they are those with which it ended."""
        steps, summary, planned = self.checkpoints.steps(), self.summary, self.options.get("steps")
        if not steps:
            raise UserError(f"the run in {self} has no checkpoint yet")
        is_whole = planned in (None, steps[-1]) or summary.get("stopped")
        has_ended = summary.get("final") and summary["steps"] == steps[-1] and is_whole
        if checkpoint is None and not has_ended and self.options.get("algorithm") != OWN_LOOP:
            reached = max([summary.get("steps", 0), *(row["step"] for row in self.folder.read_rows(METRICS))])
            raise UserError(
                f"the run in {self} is unfinished: it reached step {reached} of {planned}, and its last checkpoint is "
                f"of step {steps[-1]}. Finish it with --resume, or give --checkpoint {steps[-1]}"
            )
        by_name = {"last": steps[-1], "best": (summary.get("best") or {}).get("step"), **{str(n): n for n in steps}}
        step = by_name.get("last" if checkpoint is None else str(checkpoint))
        if step not in steps:
            raise UserError(f"{self} has no checkpoint {checkpoint}, only: {', '.join(by_name)}")
        return step

    def weights(self, step: int, network: Network, head: Params | None = None) -> Weights:
        """Read what was trained, with the shapes of any `head`, and the base under a LoRA adapter."""
        shapes = network.weight_shapes
        params = self.checkpoints.restore_params(step, shapes.params | (head or {}))
        return Weights(params, shapes.base and self.checkpoints.restore_frozen("base", shapes.base))

    def model(self, checkpoint: int | str | None = None, module: Any = None) -> ModelSource:
        """Open the model, with any adapter merged in. `module` gives the structure of one that was passed as one."""
        step = self.require_language_model().step(checkpoint)

        def read_params() -> Params:
            network = Network(source.architecture, lora=self.lora)
            params, base = self.weights(step, network)
            return network.merged(base, params) if base else params

        try:
            own = rebuild_own_model(reopened(self.folder.read_model(), self.folder.path / CONFIG), self, module)
            source = ModelSource.from_json(self.folder.read(MODEL), read_params, own)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder.path / MODEL} is damaged: {error}") from error
        return source


def find_run(name: Any) -> SavedRun | None:
    """Open the run in a folder, or return None for any other name or object."""
    if not isinstance(name, str | os.PathLike) or (isinstance(name, str) and name in SIZES):
        return None
    folder = RunFolder(name)
    is_run = folder.has(CONFIG) and (folder.has(MODEL) or (folder.has(SUMMARY) and "env" in folder.read_options()))
    return SavedRun(folder, read_stored(folder.path / CONFIG)) if is_run else None


def open_run(name: str | os.PathLike[str]) -> SavedRun:
    if run := find_run(name):
        return run
    raise UserError(f"{os.fspath(name)} is not a run folder. Of a sweep, give one of its runs")


def run_options(model: Any) -> Values:
    """Return the options of the language model's run that a name or an `rlx.Model` comes from, if there is one."""
    run = find_run(model)
    return run.options if run and not run.is_control else getattr(model, "run_options", {})


def open_model(name: str, checkpoint: int | str | None = None, module: Any = None) -> ModelSource:
    """Open a run's model, a FILE.py:NAME, a built-in size, a model folder or a Hugging Face id."""
    if run := find_run(name):
        return run.model(checkpoint, module)
    if (before_step := str(name).rpartition("@")[0]) and find_run(before_step) and not RunFolder(name).path.exists():
        raise UserError(f"{name}: only --fork takes RUN@STEP. A run as --model takes --checkpoint STEP")
    if checkpoint is not None:
        raise UserError(f"--checkpoint needs a run folder, and {name} is not one")
    if module is not None:
        raise UserError(f"module= needs a run folder, and {name} is not one: use rlx.Model(module)")
    return open_own_model(name, {}) if is_model_file(name) else find_model(name)
