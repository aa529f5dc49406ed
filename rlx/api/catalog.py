"""Everything that rlx knows by name, and turning a name or a FILE.py:NAME into its object."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import optax

from rlx import control
from rlx.config import user_code
from rlx.config.schema import Options, Values, function_name, keyword_schema, parse
from rlx.control.gym import registry
from rlx.control.gym.environment import GymnasiumEnv
from rlx.control.world import World
from rlx.errors import UserError, blaming
from rlx.models.architecture import SIZES
from rlx.online.recipe import Recipe
from rlx.preference.dpo import DPO
from rlx.preference.reward_model import RewardModel
from rlx.recipes.declare import DEFAULT_TASKS, PUBLISHED, published_name
from rlx.recipes.mix import mix
from rlx.rewards.built_in import REWARDS
from rlx.supervised.objective import SFT, Objective
from rlx.tasks.builtin.brackets import brackets
from rlx.tasks.builtin.calculator import calculator
from rlx.tasks.builtin.countdown import countdown
from rlx.tasks.builtin.grid import grid
from rlx.tasks.builtin.key_door import key_door
from rlx.tasks.builtin.lookup import lookup
from rlx.tasks.builtin.route import route
from rlx.tasks.builtin.sort import sort
from rlx.tasks.builtin.track import track
from rlx.tasks.builtin.tune import tune
from rlx.tasks.builtin.walk import walk
from rlx.tasks.load import checked_task, task_without_data
from rlx.tasks.reasoning_gym import task as reasoning_gym
from rlx.tasks.task import Task

RECIPES: dict[str, Callable[..., Recipe]] = {**PUBLISHED, "mix": mix}
OBJECTIVES: dict[str, type[Objective]] = {"sft": SFT, "dpo": DPO, "reward-model": RewardModel}
ALGORITHMS: dict[str, Callable[..., Any]] = {**RECIPES, **OBJECTIVES, **control.ALGORITHMS}
TASKS: dict[str, Callable[..., Task]] = {"track": track, "grid": grid, "countdown": countdown, "sort": sort}
TASKS |= {"route": route, "brackets": brackets, "key-door": key_door, "calculator": calculator, "tune": tune}
TASKS |= {"lookup": lookup, "walk": walk}
DEFAULT_TASK = "track"
# For algorithms whose point the default task cannot show. In a sweep of several, the first here decides.
OWN_TASKS = dict(reversed(DEFAULT_TASKS.items())) | {name: "tune" for name, x in OBJECTIVES.items() if x.compares}


Built = TypeVar("Built")


def names() -> dict[str, list[str]]:
    known: dict[str, Any] = {"algorithms": ALGORITHMS, "tasks": TASKS, "models": SIZES, "rewards": REWARDS}
    return {kind: [*each] for kind, each in (known | {"environments": control.ENVIRONMENTS}).items()}


def find_factory(
    spec: Any, kind: str, built_in: Mapping[str, Any], base: type[Built], other_forms: Sequence[str] = ()
) -> Callable[..., Built]:
    """Find the function that makes a recipe or a task. A finished object counts as one with no keywords."""
    found = user_code.find(spec, kind, built_in, other_forms)
    if isinstance(found, base):
        return lambda: found
    if not callable(found):
        raise UserError(f"the {kind} must be a {base.__name__} or a function that returns one, not {found!r:.60}")
    return found


def call_factory(function: Callable[..., Built], keywords: Options, base: type[Built]) -> Built:
    with blaming(function_name(function)):
        result = function(**dict(keywords))
    if not isinstance(result, base):
        raise UserError(f"{function_name(function)} must return a {base.__name__}, not {result!r:.60}")
    return result


def own_task(algorithm: Any) -> str | None:
    """Return the default task of an algorithm, or of the recipe that it extends, unless that is the usual one."""
    name = published_name(user_code.find(algorithm, "algorithm", ALGORITHMS))
    return OWN_TASKS.get(name or user_code.recorded(algorithm, ALGORITHMS))


def task_spec(values: Mapping[str, Any]) -> Any:
    """Return the task that these options name, or None where a data file or an environment factory has the prompts."""
    if values.get("data") is None:
        return values.get("task") or (None if values.get("environment_factory") else DEFAULT_TASK)
    if values.get("task") is not None:
        raise UserError("give --task or --data, not both")
    return None


def task_factory(spec: Any) -> Callable[..., Task]:
    if isinstance(spec, str) and f"{spec}:".startswith(reasoning_gym.PREFIX):
        return reasoning_gym.task_factory(spec.partition(":")[2])
    return find_factory(spec, "task", TASKS, Task, [f"{reasoning_gym.PREFIX}NAME"])


def task_schema(spec: Any, reserved: Collection[str]) -> type[Options]:
    return Options if spec is None else keyword_schema(task_factory(spec), reserved)


def make_task(spec: Any, keywords: Options) -> Task:
    if spec is None:
        return task_without_data()
    return checked_task(call_factory(task_factory(spec), keywords, Task))


def task_from(values: Values) -> Task:
    """Make the task that options name, with those of them that are its keywords."""
    return make_task(spec := task_spec(values), parse(task_schema(spec, ()), values))


def task_with_rewards_only(run: Mapping[str, Any]) -> Task:
    """Take the rewards of a run's task to other data."""
    task = task_from(run)
    if task.environment is not None:
        raise UserError("the run's rewards come from its task's environment, so --data needs another reward")
    return Task([], [], task.rewards)


def environment_factory(spec: Any) -> Callable[..., Any]:
    if isinstance(spec, str) and f"{spec}:".startswith(registry.PREFIX):
        return registry.gymnasium_factory(spec)
    found = user_code.find(spec, "environment", control.ENVIRONMENTS, [f"{registry.PREFIX}ID"])
    return found if callable(found) else lambda: found


def make_world(spec: Any, keywords: Options) -> World:
    make = functools.partial(call_factory, environment_factory(spec), keywords, object)
    if registry.is_gymnasium(built := make()):
        return World.of(GymnasiumEnv(make, user_code.recorded(spec, {}), built))
    env, params = built if isinstance(built, tuple) and len(built) == 2 else (built, None)  # As `gymnax.make` gives.
    return World.of(env, params)


def find_optimizer(spec: Any) -> optax.GradientTransformation | None:
    found = user_code.find(spec, "optimizer", {})
    if not isinstance(found, optax.GradientTransformation | None):
        raise UserError(f"--optimizer must be an optax optimizer such as optax.lion(1e-4), not {found!r:.60}")
    return found
