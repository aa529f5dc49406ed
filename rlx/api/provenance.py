"""Options as config.yaml records them: names in place of objects, and absolute paths."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlx.api import own_models, rewarding, user_code
from rlx.api.catalog import ALGORITHMS, TASKS
from rlx.api.data_tasks import eval_sets
from rlx.api.options import ADAMW_OPTIONS, is_model, path_as_text
from rlx.control.catalog import ENVIRONMENTS
from rlx.models.architecture import SIZES
from rlx.rewards.built_in import REWARDS
from rlx.tasks.task import Task

BUILT_IN: dict[str, Mapping[str, Any]] = {"algorithm": ALGORITHMS, "task": TASKS, "optimizer": {}}
PATH_OPTIONS = ("model", "data", "test_data", "principles")


def as_config(resolved: Mapping[str, Any], task: Task | None) -> dict[str, Any]:
    """Resolved options with names in place of objects, and paths that work from any directory."""
    config = dict(resolved)
    config |= {
        key: user_code.recorded(config[key], known) for key, known in BUILT_IN.items() if config[key] is not None
    }
    config |= {key: absolute(config[key]) for key in PATH_OPTIONS if key in config}
    config["eval_data"] = recorded("eval_data", config["eval_data"])
    if task and "reward" in config:
        config["reward"] = [_recorded_reward(reward, rewarding.reward_names(task)) for reward in config["reward"]]
    config |= {"labeller": recorded("labeller", config["labeller"])} if "labeller" in config else {}
    if task and config.get("step_reward") is not None:
        config["step_reward"] = user_code.recorded(config["step_reward"], rewarding.step_reward_names(task))
    return {key: value for key, value in config.items() if not (config["optimizer"] and key in ADAMW_OPTIONS)}


def recorded(name: str, value: Any) -> Any:
    """An option that a user gave, as YAML can hold it, for any working directory."""
    if value is None:
        return None
    if name == "reward":
        return [_recorded_reward(x, REWARDS) for x in (value if isinstance(value, list | tuple) else [value])]
    if name == "eval_data":
        return [f"{of_set}={absolute(source)}" for of_set, source in eval_sets(value).items()]
    if name == "labeller":
        return absolute(_recorded_reward(value, REWARDS))
    if name == "env":
        return user_code.recorded(value, ENVIRONMENTS)
    if name in (*BUILT_IN, "step_reward") or (name == "model" and (is_model(value) or own_models.is_file(value))):
        return user_code.recorded(value, BUILT_IN.get(name, {}))
    return absolute(os.fspath(value)) if name in PATH_OPTIONS else _shown(value)


def _recorded_reward(spec: Any, known: Mapping[str, Any]) -> str:
    return absolute(spec) if rewarding.is_reward_run(spec, known) else user_code.recorded(spec, known)


def _shown(value: Any) -> Any:
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [_shown(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {name: _shown(item) for name, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else _plain_or_name(value)


def _plain_or_name(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else user_code.recorded(value, {})


def absolute(name: Any) -> Any:
    """Built-in sizes, Hugging Face ids and buckets' addresses stay as they are, as does what is no path at all."""
    name = path_as_text(name)
    is_local = isinstance(name, str) and name and name not in SIZES and pathlib.Path(name).exists()
    return str(pathlib.Path(name).resolve()) if is_local else name
