"""The checks of a fork, and what it changes. Once its parent's state and logs are copied, it resumes like any run."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from rlx.api import model_choice, provenance, resuming
from rlx.api.setup import Schemas, build_algorithm
from rlx.config import user_code
from rlx.config.code_hash import is_unchanged
from rlx.config.schema import Values, flag, parse_one
from rlx.data.formats.memory import FOLDER as USER_DATA
from rlx.errors import UserError
from rlx.generation.options import GenerationOptions
from rlx.io import storage
from rlx.rewards.options import CompositionOptions
from rlx.runs.folder import RunFolder
from rlx.runs.forks import Origin
from rlx.runs.sweep_index import SWEEP
from rlx.supervised.learner import FitLearner
from rlx.tasks.options import ToolOptions
from rlx.training.forking import ALGORITHM, ALGORITHM_OPTIONS, TRAINING_DATA, Carried, Parent
from rlx.training.method import Setup
from rlx.training.options import ModelOptions

_HELD_OUT_DATA = "the held-out data"
_SOURCES = ("fork", "data", "eval_data", "test_data")  # Their contents are compared.
_WARM_START = ("warm_start_steps", "warm_start_lr")
# What a held-out result depends on, besides the weights and the seed.
_MEASURING = {_HELD_OUT_DATA, "task", "env", "environment", "eval_samples", "eval_episodes", "diversity"}
_MEASURING |= {*CompositionOptions.model_fields, *GenerationOptions.model_fields, *ToolOptions.model_fields}
_MEASURING = (_MEASURING | {"max_turns", "max_turn_tokens"}) - {"seed"}
_KEPT_ROWS = re.compile(rf"([\w+-]+=)?(.*/({USER_DATA}/[^/]+\.jsonl))")  # With the name of any held-out set.


@dataclasses.dataclass(frozen=True)
class Fork:
    """A fork that has passed every check, and has copied nothing yet."""

    origin: Origin
    notes: list[str]  # What differs from the parent, and what starts afresh.
    read: Callable[[Any], Any]  # As in `Carried`.
    keeps_results: bool  # Whether the parent's held-out results measure what the fork's will.


def require_same_model(origin: Origin, values: Values) -> None:
    parent, model = origin.run.options, provenance.recorded("model", model_choice.model_in(values))
    if not user_code.is_same(model, parent["model"]):
        raise _fixed_model("model", parent["model"])
    if parse_one(ModelOptions, "checkpoint", values.get("checkpoint")) not in (None, parent.get("checkpoint")):
        raise UserError("--checkpoint goes with --model: give a fork's step as --fork RUN@STEP")
    if parse_one(ModelOptions, "lora_rank", values.get("lora_rank", 0)) != parent.get("lora_rank", 0):
        raise _fixed_model("lora_rank", parent.get("lora_rank", 0))


def _fixed_model(name: str, before: Any) -> UserError:
    return UserError(f"{flag(name)} cannot change in a fork, which goes on with its parent's weights: it was {before}")


def plan_fork(origin: Origin, algorithm: Any, setup: Setup, schemas: Schemas) -> Fork:
    """Compare a run that is set up with its parent, and refuse the changes that could not act."""
    parent, config = origin.run.options, setup.config
    if config["steps"] <= origin.step:
        raise UserError(
            f"--steps counts from 0 as in the parent, so a fork from step {origin.step} needs more than "
            f"{origin.step}, and has {config['steps']}"
        )
    differing = resuming.differences(parent, {name: x for name, x in config.items() if name not in _SOURCES})
    inputs = _changed_inputs(origin.run.summary, setup.facts)
    changed = (differing.keys() - resuming.MAY_CHANGE_OPTIONS) | {name.partition(" ")[0] for name in inputs} | inputs
    changed |= {ALGORITHM_OPTIONS} if changed & schemas.algorithm.model_fields.keys() else set()
    changed |= {"env" if "env" in config else "task"} if changed & schemas.problem.model_fields.keys() else set()
    _refuse_idle_changes(origin, config, changed, schemas)

    before = None
    if changed & {ALGORITHM, ALGORITHM_OPTIONS} and ALGORITHM not in inputs:
        # A control algorithm is compared on the fork's own data.
        options = {**parent, "data": config.get("data")}
        before = build_algorithm(parent["algorithm"] if ALGORITHM in changed else algorithm, options)
    carried: Carried = setup.learner.fork(Parent(origin.run.checkpoints, origin.step, parent, before, changed))

    loss = {ALGORITHM, ALGORITHM_OPTIONS} if isinstance(setup.learner, FitLearner) else set()  # It is then a result.
    keeps_results = not changed & (_MEASURING | loss)
    changes = [*differing.values(), *(f"{_described(name)} has changed" for name in sorted(inputs))]
    notes = [f"forked from {origin}: {'; '.join(changes) or 'nothing differs'}", *carried.notes]
    if not keeps_results:
        notes.append(
            f"the parent's held-out results measured something else, so the fork's begin at step {origin.step}"
        )
    return Fork(origin, notes, carried.read, keeps_results)


def _changed_inputs(before: Values, now: Values) -> set[str]:
    """Name the data and the pieces of the user's code whose hashes differ."""
    code, earlier = now["user_code"], before["user_code"]
    edited = {name for name in code.keys() & earlier.keys() if not is_unchanged(code[name], earlier[name])}
    return edited | changed_data(before["data"], now["data"])


def changed_data(before: Values, now: Values) -> set[str]:
    both = zip((TRAINING_DATA, _HELD_OUT_DATA), *map(provenance.data_hashes, (before, now)), strict=True)
    return {name for name, old, new in both if old != new}


def _described(name: str) -> str:
    return name if name.startswith("the ") else f"the {name}"


def _refuse_idle_changes(origin: Origin, config: Values, changed: set[str], schemas: Schemas) -> None:
    parent = origin.run.options
    for name in sorted(changed & schemas.model.model_fields.keys()):
        raise _fixed_model(name, parent[name])
    if model_choice.WEIGHTS in changed:
        raise UserError("the model that was passed has other weights than the one from which the parent started")
    for name in (name for name in _WARM_START if name in changed):
        if config[name] or not changed & {"task", TRAINING_DATA}:  # On other data a fork has no warm start.
            raise UserError(f"{flag(name)} acts only before a run's first step, so a fork cannot change it")
    is_constant = "warmup_steps" in changed and config.get("lr_schedule") == "constant"
    if is_constant and max(config["warmup_steps"], parent.get("warmup_steps", 0)) <= origin.step:
        raise UserError(f"--warmup-steps counts from step 0, so it does nothing unless it is above {origin.step}")


def copy_rows(config: Values, folder: RunFolder) -> dict[str, Any]:
    """Copy the rows that the parent was passed from Python, once for a whole sweep, and return their options."""
    sweep = RunFolder(storage.absolute(folder.path).parent)
    home = sweep if sweep.has(SWEEP) else folder

    def own(source: Any) -> Any:
        if isinstance(source, list):
            return list(map(own, source))
        if not (found := _KEPT_ROWS.fullmatch(str(source))) or not storage.exists(file := storage.locate(found[2])):
            return source
        if not home.has(found[3]):
            home.write(found[3], storage.read(file))
        return f"{found[1] or ''}{storage.absolute(home.path) / found[3]}"

    return {name: own(config[name]) for name in ("data", "eval_data", "test_data") if name in config}
