"""Record what a run was made of: its options with names in place of objects, and hashes of the user's code."""

import functools
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlx.api.catalog import ALGORITHMS, RECIPES, TASKS
from rlx.api.reward_models import reward_model_hash
from rlx.api.rewards import is_reward_run, reward_names, step_reward_names
from rlx.api.tools import TOOLS
from rlx.config import user_code
from rlx.config.code_hash import code_hash, file_hash
from rlx.config.schema import Options, Values, as_list, path_as_text, plain_values
from rlx.control.catalog import ENVIRONMENTS
from rlx.data.rows import hash_rows
from rlx.data.sources import eval_sets
from rlx.generation.options import FormatOptions
from rlx.io.credentials import scrubbed
from rlx.models.architecture import SIZES
from rlx.models.lora import LoraOptions
from rlx.models.own import is_model_file
from rlx.online.curriculum import CURRICULA
from rlx.rewards.built_in import REWARDS, WITH_ARGUMENT, split_argument
from rlx.rollout.problem import EpisodeOptions
from rlx.runs.saved import open_run
from rlx.tasks.task import Task
from rlx.tasks.tools import Tools
from rlx.training.options import ADAMW_OPTIONS, is_model

_BUILT_IN: dict[str, Mapping[str, Any]] = {"algorithm": ALGORITHMS, "task": TASKS, "env": ENVIRONMENTS, "optimizer": {}}
_BUILT_IN |= {"curriculum": CURRICULA}
_PATHS = ("model", "teacher", "data", "test_data", "principles")
_WARM_START_INPUTS = ["model", "task", "seed", "warm_start_steps", "warm_start_lr", "gradient_checkpointing"]
_WARM_START_INPUTS += ["max_new_tokens", "max_prompt_tokens", *LoraOptions.model_fields, *FormatOptions.model_fields]
_WARM_START_INPUTS += [*EpisodeOptions.model_fields]
# Hashed only where they are set, so that the first release's warm starts keep their names.
_WARM_START_EXTRAS = ("chat_template_kwargs", "tools", "environment_factory", "max_tool_calling_iterations")


def as_config(options: Values, task: Task | None) -> dict[str, Any]:
    """Record a run's options, less those of AdamW where the user's optimizer replaces it."""
    unused = ADAMW_OPTIONS if options.get("optimizer") else ()
    return {name: recorded(name, value, task) for name, value in options.items() if name not in unused}


def recorded(name: str, value: Any, task: Task | None = None) -> Any:
    """Record an option as YAML can hold it, for any working directory. A `task` gives its rewards their names."""
    if value is None:
        return None
    if name == "reward":
        return [_recorded_reward(each, reward_names(task) if task else REWARDS) for each in as_list(value)]
    if name == "step_reward":
        return user_code.recorded(value, step_reward_names(task) if task else {})
    if name == "tools":
        return [user_code.recorded(each, TOOLS) for each in as_list(value)]
    if name == "environment_factory":
        return (
            {k: recorded(name, x) for k, x in value.items()}
            if isinstance(value, dict)
            else user_code.recorded(value, {})
        )
    if name == "eval_data":
        return [f"{set_name}={absolute(source)}" for set_name, source in eval_sets(value).items()]
    if name == "labeller":
        return absolute(_recorded_reward(value, REWARDS))
    if name in _BUILT_IN or (name == "model" and (is_model(value) or is_model_file(value))):
        return user_code.recorded(value, _BUILT_IN.get(name, {}))
    return absolute(os.fspath(value)) if name in _PATHS else _plain(value)


def _recorded_reward(spec: Any, known: Mapping[str, Any]) -> str:
    if parts := split_argument(spec):
        name, argument = parts
        return f"{name}:{pathlib.Path(argument).expanduser().resolve() if WITH_ARGUMENT[name].reads_file else argument}"
    return absolute(spec) if is_reward_run(spec, known) else user_code.recorded(spec, known)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    value = path_as_text(value)
    return value if isinstance(value, str | int | float | None) else user_code.recorded(value, {})


def absolute(name: Any) -> Any:
    """Make a local path absolute. Built-in sizes, Hugging Face ids, buckets and other values stay as they are."""
    name = path_as_text(name)
    if not isinstance(name, str) or name in SIZES:
        return name
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on text that can be no path)
    return os.path.realpath(path) if os.path.exists(path) else name  # noqa: PTH110


def code_hashes(options: Values, task: Task | None, names: Sequence[str]) -> dict[str, str]:
    """Hash each piece of the user's own code that the options name. `names` are those of their rewards."""
    hashes = {key: code_hash(options[key], known) for key, known in _BUILT_IN.items() if options.get(key) is not None}
    recipe = options.get("algorithm")
    if isinstance(recipe, functools.partial) and recipe.func in RECIPES.values() and not recipe.args:
        del hashes["algorithm"]  # It only changes defaults, and config.yaml has every option's value.
    is_own_task = bool(hashes.get("task"))
    environment = task and task.environment
    if isinstance(environment, Tools):
        factories = options.get("environment_factory")
        named = [*(options.get("tools") or ()), *(factories.values() if isinstance(factories, dict) else [factories])]
        files = (code_hash(spec, TOOLS) for spec in named if isinstance(spec, str))
        own = (code for code in environment.code if not getattr(code, "__module__", "").startswith("rlx."))
        parts = (*filter(None, files), *own)
        hashes["tools"] = code_hash(parts, {}) if parts else None
    elif is_own_task and environment is not None:
        settings = () if callable(environment) else tuple(getattr(environment, "__dict__", {}).items())
        methods = [getattr(environment, name, None) for name in ("reset", "step")]
        hashes["environment"] = code_hash((environment, *methods, *settings), {})
    known = reward_names(task) if task else REWARDS
    for name, reward in zip(names, options.get("reward") or (), strict=False):  # Any more is an environment's.
        hashes[f"reward {name}"] = _reward_hash(reward, known, REWARDS if is_own_task else known)
    if task and (step_reward := options.get("step_reward")):
        known = step_reward_names(task)
        hashes["step reward"] = _reward_hash(step_reward, known, {} if is_own_task else known)
    return {name: digest for name, digest in hashes.items() if digest}


def _reward_hash(spec: Any, known: Mapping[str, Any], built_in: Mapping[str, Any]) -> str | None:
    if parts := split_argument(spec):
        return file_hash(parts[1]) if WITH_ARGUMENT[parts[0]].reads_file else None
    if is_reward_run(spec, known):
        return reward_model_hash(open_run(spec))
    return code_hash(known.get(spec, spec) if isinstance(spec, str) else spec, built_in)


def warm_start_name(config: Mapping[str, Any], facts: Mapping[str, Any], task: Task | None, keywords: Options) -> str:
    """Hash all that the weights after the warm start depend on."""
    options = {name: config.get(name) for name in (*_WARM_START_INPUTS, *_WARM_START_EXTRAS)} | plain_values(keywords)
    options = {name: x for name, x in options.items() if x is not None or name not in _WARM_START_EXTRAS}
    code = {"task": facts["user_code"].get("task"), "rows": facts["data"]["train"]["hash"]}
    if task and code["task"]:  # Its keywords may be objects, which `plain_values` leaves out.
        code["demonstrations"] = code_hash(task.demonstrate, {})
        code["environment"] = facts["user_code"].get("environment")
    code |= {name: digest for name, digest in facts["user_code"].items() if name == "tools"}
    return hash_rows([scrubbed(options), code])[:16]


def data_hashes(data: Mapping[str, Any]) -> tuple[str | None, list[tuple[str, str | None]]]:
    """Return the hash of a run's training data, and the name and hash of each held-out set, from its summary's."""
    sets = data.get("held_out_sets", {"": data.get("held_out", {})})
    return data.get("train", {}).get("hash"), [(name, each.get("hash")) for name, each in sets.items()]
