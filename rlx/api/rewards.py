"""Build the rewards that the options name."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from rlx.api.reward_models import open_reward
from rlx.config import user_code
from rlx.config.schema import flag, function_name
from rlx.errors import UserError, explaining
from rlx.io.console import warn
from rlx.preference.learned_reward import NAME, LearnedReward
from rlx.rewards.built_in import REWARDS, WITH_ARGUMENT, WithArgument, passes_tests, split_argument
from rlx.rewards.calling import Caller
from rlx.rewards.code.graders import NEEDS_FLAG, PassesTests, checked_limits
from rlx.rewards.code.runner import Limits
from rlx.rewards.components import Rewards
from rlx.rewards.options import CodeOptions, RewardOptions
from rlx.runs.saved import find_run, open_run
from rlx.tasks.task import Task
from rlx.tasks.tools import Tools


def build_rewards(options: RewardOptions, task: Task, step_reward: Any = None) -> Rewards:
    """Find each reward of `options`, or else of the task, and check their names and ranges."""
    functions = _with_code_options([_find(spec, task) for spec in options.reward or task.rewards], options)
    learned = [function for function in functions if isinstance(function, LearnedReward)]
    for number, function in enumerate(learned[1:], 2):
        functions[functions.index(function)] = dataclasses.replace(function, name=f"{NAME}_{number}")
    from_environment = [x.reward for x in [task.environment] if isinstance(x, Tools) and x.reward]
    functions += from_environment
    step_function = user_code.find(step_reward, "step reward", step_reward_names(task))
    names = [function_name(function) for function in functions]
    for function in [*functions, *([] if step_function is None else [step_function])]:
        if not callable(function):
            raise UserError(f"a reward must be a function, not {function!r:.60}")
        if names.count(function_name(function)) > 1:
            raise UserError(f"two rewards are called {function_name(function)}, and each needs a name of its own")
    if not names:
        raise UserError("the task has no reward: give one with --reward")
    own = [function_name(function) for function in task.rewards[:1] or from_environment]
    if own == ["answer_match"]:  # The default for data, for which numeric_match may stand in.
        own.append("numeric_match")
    own = [name for name in own if name in names]
    ranges = dict(map(_range, options.reward_range))
    caller = Caller(options.reward_timeout, options.reward_retries)
    rewards = Rewards(functions, options.correct_reward or (own or names)[0], ranges, step_function, caller)
    rewards.index(rewards.correct_name, "--correct-reward")
    for name in ranges:
        rewards.index(name, "--reward-range")
    return rewards


def is_reward_run(spec: Any, known: Mapping[str, Any]) -> bool:
    """Tell whether `spec` is a run folder. A reward's name comes before a folder that is called the same."""
    is_named = isinstance(spec, str) and (spec in known or bool(split_argument(spec)) or ".py:" in spec)
    return not is_named and bool(find_run(spec))


def _find(spec: Any, task: Task) -> Any:
    if is_reward_run(spec, reward_names(task)):
        return open_reward(open_run(spec))
    if isinstance(spec, str) and "/" in spec and ":" not in spec and not spec.endswith(".py"):
        raise UserError(f"--reward {spec} is not the run folder of a reward model")
    if parts := split_argument(spec):
        with explaining(f"--reward {spec}", UserError):
            return WITH_ARGUMENT[parts[0]].make(parts[1])
    name, _, argument = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    if argument and name in REWARDS:
        raise UserError(f"the reward {name} takes no argument")
    found = user_code.find(name if name in WITH_ARGUMENT else spec, "reward", reward_names(task))
    if isinstance(found, WithArgument):
        raise UserError(f"the reward {name} needs an argument, as in {name}:{found.example}")
    return found


def _with_code_options(functions: list[Any], options: CodeOptions) -> list[Any]:
    if not any(function is passes_tests for function in functions):
        # Only a warning, since another arm of a sweep may use them.
        for name, field in CodeOptions.model_fields.items():
            if getattr(options, name) != field.default and "python" not in (getattr(options, "tools", None) or ()):
                warn(f"{flag(name)} does nothing without --reward passes_tests or --tools python")
        return functions
    if not (options.run_code or options.run_code_unconfined):
        raise UserError(NEEDS_FLAG)
    return [PassesTests(code_limits(options)) if function is passes_tests else function for function in functions]


def code_limits(options: CodeOptions) -> Limits:
    confined = not options.run_code_unconfined
    return checked_limits(options.code_seconds, options.code_megabytes, options.code_prefix, confined)


def _range(text: str) -> tuple[str, tuple[float, float]]:
    with contextlib.suppress(ValueError):
        name, low, high = text.split(":")
        if -math.inf < float(low) < float(high) < math.inf:
            return name, (float(low), float(high))
    raise UserError(f"--reward-range takes NAME:LOW:HIGH with LOW below HIGH, not {text!r}")


def step_reward_names(task: Task) -> dict[str, Any]:
    return {function_name(task.step_reward): task.step_reward} if task.step_reward else {}


def reward_names(task: Task) -> dict[str, Any]:
    return REWARDS | {function_name(function): function for function in task.rewards}
