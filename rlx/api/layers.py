"""Combine options from flags, files and earlier runs. None always means "not set"."""

import contextlib
from collections.abc import Mapping
from typing import Any

from etils import epath
from pydantic.fields import FieldInfo

from rlx.api import provenance, resuming
from rlx.api.catalog import ALGORITHMS, own_task, task_schema, task_spec
from rlx.api.model_choice import model_in, model_schema
from rlx.api.setup import TrainOptions, algorithm_factory, find_method
from rlx.config import user_code
from rlx.config.schema import Options, Values, as_list, following, keyword_schema, merged, parse_one
from rlx.data.sources import DATA_OPTIONS
from rlx.errors import UserError
from rlx.rewards.built_in import REWARDS
from rlx.rewards.options import CompositionOptions
from rlx.rollout.problem import ScoringOptions
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import CONFIG, RunFolder
from rlx.runs.saved import run_options
from rlx.runs.stored import is_resolved, read_given, read_stored
from rlx.training.options import ModelOptions

Fields = Mapping[str, FieldInfo]

# What a run's weights take with them to a new run.
PROBLEM_OPTIONS = {*ScoringOptions.model_fields, *CompositionOptions.model_fields, "eval_data", "test_data"}


def override(lower: Values, upper: Values) -> dict[str, Any]:
    """Put one layer of options over another. A task and a data file replace each other."""
    upper = merged(upper)
    replaced = ["task"] if "data" in upper else ["data", *DATA_OPTIONS] if "task" in upper else []
    return merged({name: value for name, value in lower.items() if name not in replaced}, upper)


def own_options(algorithm: Any) -> Fields:
    """Return the algorithm's keywords, and those options of its method that online RL lacks."""
    fields = find_method(algorithm).options.model_fields
    extra = {name: field for name, field in fields.items() if name not in TrainOptions.model_fields}
    return keyword_schema(algorithm_factory(algorithm), ()).model_fields | extra


def uses_task_rewards(run: Values) -> bool:
    """Tell whether a run has a reward that only its task can supply."""
    names = parse_one(TrainOptions, "reward", run.get("reward")) or ["the task's"]
    return bool(run.get("task")) and any(name not in REWARDS and not {":", "/"} & set(str(name)) for name in names)


def inherit(run: Values, given: Values, own: Fields | None = None) -> dict[str, Any]:
    """Put `given` over a run's options, less those that followed from something that `given` changes."""
    given, fields = merged(given), {**TrainOptions.model_fields, **(own or {})}

    def changes(name: str) -> bool:
        now, before = ([user_code.recorded(str(x), {}) for x in as_list(each.get(name)) or ()] for each in (given, run))
        return name in given and not user_code.is_same(now, before)

    changed = set(filter(changes, given.keys() & fields.keys() - {"task"}))
    if "env" in run:
        changed = (
            set()
            if user_code.is_same(provenance.recorded("env", given.get("env", run["env"])), run["env"])
            else {"env"}
        )
    else:
        spec = task_spec(override(run, given))
        if run and not user_code.is_same(provenance.recorded("task", spec), run.get("task")):
            # On a data file the run keeps its rewards, unless they are its task's own.
            changed |= {"task", "task options", *(["reward"] if spec or uses_task_rewards(run) else [])}
        changed |= {"task options"} if any(map(changes, task_schema(spec, ()).model_fields)) else set()
    if "lora_rank" in changed and (str(given["lora_rank"]) != "0") != bool(run.get("lora_rank")):
        changed.add("adapter")
    stale = following(fields, changed) | (run.keys() - fields.keys() if changed & {"task", "env"} else set())
    return override({name: value for name, value in run.items() if name not in stale}, given)


def repeat(run: Values, given: Values, own: Fields) -> dict[str, Any]:
    """Inherit for a new run with the options of another. A model's keywords stay as long as the model does."""
    values = inherit(run, given, own)
    if "model" not in run:
        return values
    if not user_code.is_same(*(provenance.recorded("model", each["model"]) for each in (values, run))):
        kept = {*TrainOptions.model_fields, *own, *task_schema(task_spec(values), ()).model_fields, *given}
        return {name: value for name, value in values.items() if name in kept}
    dropped = (model_schema(model_in(values)).model_fields.keys() & run.keys()) - values.keys()
    with contextlib.suppress(UserError):  # The earlier task's file may be gone.
        dropped -= task_schema(run["task"], ()).model_fields.keys() if dropped else set()
    return {name: run[name] for name in dropped} | values


def inherit_problem(run: Values, given: Values, schema: type[Options]) -> dict[str, Any]:
    """Put `given` over what a run's weights take to a new run: the task or data, rewards and prompt format."""
    values = inherit(run, given)
    names = (PROBLEM_OPTIONS & schema.model_fields.keys()) - {"seed", "dtype", "eval_split", "run_code"}
    if given.get("data") is not None and provenance.absolute(given["data"]) != run.get("data"):
        names -= set(DATA_OPTIONS)
    names |= task_schema(task_spec(values), ()).model_fields.keys()
    return {name: value for name, value in values.items() if name in names or name in given}


def gather_options(
    algorithm: Any, options: Values, config: epath.PathLike | None = None, folder: RunFolder | None = None
) -> dict[str, Any]:
    """Put `options` over the config file's, over those in a folder to resume, over the problem of a run as model."""
    name, own = user_code.recorded(algorithm, ALGORITHMS), own_options(algorithm)
    # Only now, since a run may use the files that the user has named.
    saved = read_stored(folder.path / CONFIG) if folder and folder.has(CONFIG) else {}
    from_file = read_given(config) if config is not None else {}
    if not user_code.is_same(named := from_file.pop("algorithm", name), name):
        raise UserError(f"{config} is for the algorithm {named}, not {name}")
    given = repeat(from_file, options, own) if is_resolved(from_file) else override(from_file, options)
    schema = find_method(algorithm).options
    earlier = {key: value for key, value in saved.items() if key != "algorithm"}
    if saved and folder and Checkpoints(folder).steps():
        resuming.require_same_code(folder, saved, name, given)
        return override(earlier, given)
    if saved or is_resolved(from_file) or not issubclass(schema, ModelOptions):
        return repeat(earlier, given, own)
    values = inherit_problem(run_options(model_in(given)), given, schema)
    return override({"task": None if values.get("environment_factory") else own_task(algorithm)}, values)
