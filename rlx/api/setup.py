"""Set up a run of any method: parse its options, fill in their defaults, build it, and record what was built."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlx.api import provenance
from rlx.api.catalog import (
    ALGORITHMS,
    RECIPES,
    call_factory,
    environment_factory,
    find_factory,
    find_optimizer,
    make_task,
    make_world,
    task_schema,
    task_spec,
)
from rlx.api.labellers import with_refitting
from rlx.api.model_choice import model_in, model_schema, open_teacher
from rlx.api.rewards import build_rewards
from rlx.api.tools import with_tools
from rlx.config import user_code
from rlx.config.schema import Options, Values, keyword_schema, merged, parse, plain_values, require_known
from rlx.control.build import CONTROL, ControlInputs, suited_options
from rlx.control.catalog import ENVIRONMENTS
from rlx.control.gym.registry import PREFIX as ANY_GYMNASIUM
from rlx.control.offline.minari_sets import is_minari, recorded_environment
from rlx.data.held_out import Past
from rlx.errors import UserError
from rlx.io.console import Display
from rlx.models.source import ModelSource
from rlx.online.build import build_online
from rlx.online.curriculum import find_curriculum
from rlx.online.learner import OnlineLearner
from rlx.online.options import OnlineOptions, online_defaults
from rlx.online.recipe import Recipe
from rlx.preference.comparing import Comparing
from rlx.preference.refitting import RefitOptions
from rlx.recipes.declare import published_name, with_published_defaults
from rlx.rollout.problem import ModelInputs, ScoringOptions
from rlx.supervised.build import SUPERVISED
from rlx.supervised.options import PreferenceOptions
from rlx.tasks.load import data_task
from rlx.tasks.options import TaskOptions
from rlx.tasks.task import Task
from rlx.training.method import Inputs, Method, RunOptions, Setup, Shared
from rlx.training.options import ModelOptions

_NOT_OPTIONS = ("algorithm", "config", "out", "resume", "quiet", "dry_run", "profile", "callbacks")


class TrainOptions(RefitOptions, OnlineOptions):
    """The options of online RL, with those of refitting its reward model."""


def _build_online(options: TrainOptions, recipe: Recipe, inputs: ModelInputs) -> Setup:
    teacher = inputs.shared.once(open_teacher, options.teacher) if options.teacher else None
    curriculum = inputs.shared.once(find_curriculum, options.curriculum)
    return with_refitting(build_online(options, recipe, inputs, teacher, curriculum), inputs)


# An algorithm belongs to the first whose base it has. A function is taken to make a Recipe.
METHODS = (
    CONTROL,
    SUPERVISED._replace(base=Comparing, options=PreferenceOptions),
    SUPERVISED,
    Method(Recipe, TrainOptions, online_defaults, _build_online),
)


def find_method(algorithm: Any) -> Method:
    found = user_code.find(algorithm, "algorithm", ALGORITHMS)
    kind = found if isinstance(found, type) else type(found)
    return next((method for method in METHODS if issubclass(kind, method.base)), METHODS[-1])


def takes_rows(algorithm: Any) -> bool:
    """Tell whether the algorithm's `data` is rows. To a control method it is a keyword of its own."""
    return find_method(algorithm) is not CONTROL


def algorithm_factory(algorithm: Any) -> Callable[..., Any]:
    """Find the function or class whose keywords are the algorithm's options."""
    return find_factory(algorithm, "algorithm", ALGORITHMS, find_method(algorithm).base)


def build_algorithm(algorithm: Any, values: Values) -> Any:
    """Build an earlier run's algorithm, or return None if its code is gone, not trusted, or takes other options."""
    with contextlib.suppress(UserError):
        factory = algorithm_factory(algorithm)
        return call_factory(factory, parse(keyword_schema(factory, ()), values), find_method(algorithm).base)
    return None


def algorithm_defaults(run: Values, shared: Shared) -> dict[str, Any]:
    """Work out the options that a stored run would have had from its algorithm and task. Empty if they are gone."""
    with contextlib.suppress(UserError):
        schemas, suited = find_schemas(algorithm := run["algorithm"], run), {}
        if "env" in run:
            world = shared.once(make_world, run["env"], parse(schemas.problem, run))
            suited = suited_options(user_code.find(algorithm, "algorithm", ALGORITHMS), world, run["env"], {})
        elif run.get("task"):
            task = shared.once(make_task, run["task"], parse(schemas.problem, run))
            suited = _task_defaults(task, algorithm, schemas)
        built, usual = build_algorithm(algorithm, suited), dict[str, Any]()
        if isinstance(built, Recipe):
            usual = {"minibatches": 1, "epochs": 1, **(built.defaults or {}), **suited}
            usual["minibatches"] = math.gcd(usual["minibatches"], run["prompts_per_step"])
        elif run.get("lr") in getattr(built, "rates", ()):
            usual = {"lr": run["lr"]}
        return usual | plain_values(parse(schemas.algorithm, suited))
    return {}


class Schemas(NamedTuple):
    """All of a run's options, by who declares them."""

    method: type[RunOptions]
    algorithm: type[Options]
    problem: type[Options]  # The task, or the environment.
    model: type[Options]


def find_schemas(algorithm: Any, values: Values) -> Schemas:
    options = find_method(algorithm).options
    taken = [*_NOT_OPTIONS, *options.model_fields]
    keywords = keyword_schema(algorithm_factory(algorithm), taken)
    taken += keywords.model_fields
    if not issubclass(options, ModelOptions):
        return Schemas(options, keywords, keyword_schema(environment_factory(_env(algorithm, values)), taken), Options)
    problem = task_schema(task_spec(values), taken)
    return Schemas(options, keywords, problem, model_schema(model_in(values), [*taken, *problem.model_fields]))


def set_up(
    algorithm: Any,
    values: Values,
    model: ModelSource | None,
    display: Display,
    shared: Shared | None = None,
    past: Past | None = None,
) -> Setup:
    """Check everything, and write nothing. Runs that are given one `shared` read their data and compile once."""
    values, shared = merged(values), shared or Shared()
    if find_method(algorithm) is CONTROL and is_minari(values.get("data")):
        values = merged(shared.once(recorded_environment, values["data"], values.get("env")), values)
    method, schemas = find_method(algorithm), find_schemas(algorithm, values)
    name, problem = user_code.recorded(algorithm, ALGORITHMS), parse(schemas.problem, values)
    inputs: Inputs
    if model is None:
        source, task = {"env": _env(algorithm, values)}, None
        env = user_code.recorded(source["env"], ENVIRONMENTS)
        world = shared.once(make_world, source["env"], problem)
        suited = suited_options(user_code.find(algorithm, "algorithm", ALGORITHMS), world, env, values)
        inputs = ControlInputs(name, values, suited, display, shared, world, env)
    else:
        source, past = {"task": task_spec(values)}, past or Past()
        task = _task(schemas.method, values, problem, past, display, shared)
        suited = _task_defaults(task, algorithm, schemas) if task else {}
        optimizer = find_optimizer(values.get("optimizer"))
        inputs = ModelInputs(name, values, suited, display, shared, model, task, past, optimizer, build_rewards)

    keywords = parse(schemas.algorithm, merged(suited, values))
    inputs = dataclasses.replace(inputs, keywords=keywords)
    built = call_factory(algorithm_factory(algorithm), keywords, method.base)
    setup = method.build(parse(method.options, merged(*method.defaults(built, inputs), values)), built, inputs)

    options = {**dict(setup.options), **source}
    named = provenance.as_config({"algorithm": algorithm, **options}, task)
    config = {"algorithm": name, **plain_values(keywords), **source, **plain_values(problem), **named}
    config |= {"data": provenance.absolute(config["data"])} if "data" in config else {}
    code = provenance.code_hashes({"algorithm": algorithm, **options}, task, _reward_names(setup))
    facts = {"user_code": code, "data": setup.data}
    has_warm_start = bool(config.get("warm_start_steps"))
    warm_start = provenance.warm_start_name(config, facts, task, problem) if has_warm_start else None
    return dataclasses.replace(setup, config=config, facts=facts, warm_start=warm_start)


def _env(algorithm: Any, values: Values) -> Any:
    given = values.get("env")
    if given is None and is_minari(values.get("data")):
        return ANY_GYMNASIUM  # Enough to know its options, before the data set is opened.
    return user_code.find(algorithm, "algorithm", ALGORITHMS).default_env if given is None else given


def _task(
    schema: type[Options], values: Values, keywords: Options, past: Past, display: Display, shared: Shared
) -> Task | None:
    """Make the task. A method that samples answers also makes one of a data file, and any other reads its examples."""
    if not issubclass(schema, ScoringOptions):
        return shared.once(make_task, spec, keywords) if (spec := task_spec(values)) else None
    if values.get("data") is None:
        task = shared.once(make_task, task_spec(values), keywords)
    else:
        task = shared.once(data_task, parse(TaskOptions, values), past, display)
    return with_tools(task, values, shared)


def _task_defaults(task: Task, algorithm: Any, schemas: Schemas) -> dict[str, Any]:
    """Check a task's defaults, and choose this algorithm's. ALGORITHM:OPTION is for one and its descendants."""
    task = dataclasses.replace(task, defaults=with_published_defaults(task.defaults))
    values = {name: value for name, value in task.defaults.items() if ":" not in name}
    if unknown := values.keys() - {*TrainOptions.model_fields, *schemas.algorithm.model_fields}:
        others = (keyword_schema(each, ()) for name, each in ALGORITHMS.items() if find_method(name) is not CONTROL)
        require_known(dict.fromkeys(sorted(unknown)), TrainOptions, schemas.algorithm, *others)
    factory = algorithm_factory(algorithm)
    for key in task.defaults.keys() - values.keys():
        name, _, keyword = key.partition(":")
        if name not in RECIPES or keyword not in keyword_schema(RECIPES[name], ()).model_fields:
            raise UserError(f"the task's default {key} must name a built-in algorithm and one of its own options")
        if RECIPES[name] is factory or name == published_name(factory, keyword):
            values[keyword] = task.defaults[key]
    return values


def _reward_names(setup: Setup) -> Sequence[str]:
    return setup.learner.step.grader.rewards.names if isinstance(setup.learner, OnlineLearner) else ()
