"""Combine options from flags, files and earlier runs. None always means "not set"."""

import contextlib
from collections.abc import Mapping
from typing import Any

from etils import epath
from pydantic.fields import FieldInfo

from rlx.api import provenance, resuming
from rlx.api.catalog import ALGORITHMS, own_task, task_schema, task_spec
from rlx.api.model_choice import model_in, model_schema
from rlx.api.setup import (
    TrainOptions,
    algorithm_defaults,
    algorithm_factory,
    build_algorithm,
    find_method,
    find_schemas,
)
from rlx.config import user_code
from rlx.config.schema import Options, Values, as_list, following, keyword_schema, merged, parse_one
from rlx.data.sources import DATA_OPTIONS
from rlx.errors import UserError
from rlx.preference.refitting import RefitOptions
from rlx.rewards.built_in import REWARDS
from rlx.rewards.options import CompositionOptions
from rlx.rollout.problem import ScoringOptions
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import CONFIG, RunFolder
from rlx.runs.forks import is_same_fork, open_origin
from rlx.runs.saved import run_options
from rlx.runs.stored import is_resolved, read_given, read_stored
from rlx.training.method import Shared
from rlx.training.options import ADAMW_OPTIONS, ModelOptions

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
        return name in given and not user_code.is_same(_comparable(given[name]), _comparable(run.get(name)))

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


def _comparable(value: Any) -> list[str]:
    """Spell a value as a run records it, so that a relative path to the same file is no change."""
    return [user_code.recorded(provenance.absolute(str(x)), {}) for x in as_list(value) or ()]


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


def inherit_for_fork(algorithm: Any, parent: Values, given: Values, shared: Shared) -> dict[str, Any]:
    """Put `given` over a parent's options, less those that followed from something that the fork changes."""
    run = {name: value for name, value in parent.items() if name != "algorithm"}
    for name in (given.keys() & run.keys()) - {"task", "env"}:
        if user_code.is_same(provenance.recorded(name, given[name]), run[name]):
            run[name] = given[name]  # An object or a relative path that is given again is no change.
    stale = {*(ADAMW_OPTIONS if "optimizer" in given else ())}
    stale |= {"schedule_steps"} if given.get("lr_schedule") == "constant" else set()
    stale |= {*RefitOptions.model_fields} if str(given.get("refit_every")) == "0" else set()
    is_same = user_code.is_same(user_code.recorded(algorithm, ALGORITHMS), parent["algorithm"])
    stale |= set() if is_same else _left_to_algorithm(algorithm, parent, given, shared)
    values = repeat({name: x for name, x in run.items() if name not in stale}, given, own_options(algorithm))
    if is_same:
        return values
    needs = getattr(build_algorithm(algorithm, values), "needs", ())
    known = {name for schema in find_schemas(algorithm, values) for name in schema.model_fields}
    known -= {name for name, need in (("teacher", "teacher"), ("step_reward", "step rewards")) if need not in needs}
    return {name: x for name, x in values.items() if name in known or name in given}


def _left_to_algorithm(algorithm: Any, parent: Values, given: Values, shared: Shared) -> set[str]:
    """Name the options for which a fork's new algorithm gives the defaults. What the parent's user chose stays."""
    names = {*keyword_schema(algorithm_factory(algorithm), ()).model_fields, "minibatches", "epochs"} - {"data"}
    if not (defaults := algorithm_defaults(parent, shared)):
        return names
    names |= {"lr", "max_new_tokens", *(getattr(build_algorithm(algorithm, given), "defaults", None) or {})}
    return {name for name in names - {"steps"} if defaults.get(name) == parent.get(name)}


def _require_family(algorithm: Any, parent: Values) -> None:
    families = {"env": "a control algorithm", "skip_bad_rows": "a supervised method", "group_size": "online RL"}
    fields = find_method(algorithm).options.model_fields
    was, now = (next((text for name, text in families.items() if name in each), "unknown") for each in (parent, fields))
    if was != now:
        way_on = "" if "env" in (*parent, *fields) else ". To start from its weights, give it as --model"
        raise UserError(f"--fork: the parent's method is {was}, and the fork's would be {now}{way_on}")


def gather_options(
    algorithm: Any,
    options: Values,
    config: epath.PathLike | None = None,
    folder: RunFolder | None = None,
    shared: Shared | None = None,
) -> dict[str, Any]:
    """Put `options` over the config file's, over those in a folder to resume, over those of a parent or a model."""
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
        if "fork" in given and is_same_fork(given["fork"], saved.get("fork")):
            given["fork"] = saved["fork"]
        return override(earlier, given)
    if fork := given.get("fork", earlier.get("fork")):
        origin = open_origin(fork)
        _require_family(algorithm, origin.run.options)
        parent = saved if is_same_fork(fork, saved.get("fork")) else origin.run.options  # If it was killed as it began.
        given["fork"] = str(origin)
        # A run's config.yaml has every option, and so can unset one of the parent's.
        return given if is_resolved(from_file) else inherit_for_fork(algorithm, parent, given, shared or Shared())
    if saved or is_resolved(from_file) or not issubclass(schema, ModelOptions):
        return repeat(earlier, given, own)
    values = inherit_problem(run_options(model_in(given)), given, schema)
    return override({"task": None if values.get("environment_factory") else own_task(algorithm)}, values)
