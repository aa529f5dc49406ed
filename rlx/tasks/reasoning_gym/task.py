"""Make a task of one of reasoning-gym's generators, with its settings as keywords."""

import collections.abc
import dataclasses
import functools
import inspect
import os
import pickle
import subprocess
import sys
import threading
import typing
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import Field

from rlx.config.schema import Count, OneOrMore, Size
from rlx.data.held_out import MAX_SCORED, row_keys
from rlx.data.rows import Row
from rlx.errors import UserError, explaining, require_extra, suggestion
from rlx.io.console import warn
from rlx.tasks.reasoning_gym import worker
from rlx.tasks.reasoning_gym.reward import Entry, build_reward
from rlx.tasks.task import Task

PREFIX = "reasoning-gym:"

REFUSED = {
    "codeio": "it makes its problems by running programs that a model wrote, with no sandbox",
    "composite": "it only mixes other tasks",
}
_RENAMED = {"seed": "task_seed", "width": "task_width"}  # rlx has options of these names.
_SHARED = {
    "seed": (Annotated[Count, "Which --size problems to draw. --seed changes only their order."], 0),
    "size": (Annotated[Size, "The problems to draw. A tenth is for validation, a tenth for tests."], 2000),
}
# Some of these reach SymPy's eval, and a stored run may come from anyone.
_Word = Annotated[str, Field(pattern=r"^[\w +*/-]+$")]
_TOKENS_TO_THINK, _MAX_NEW_TOKENS = 128, 1024
_PATIENCE_SECONDS = 15


@functools.cache
def task_factory(name: str) -> Callable[..., Task]:
    """Return the function that makes the task. Its keywords are the fields of the library's config."""
    fields = dataclasses.fields(config := _config_class(name))
    hints, parameters = typing.get_type_hints(config), []
    for field in fields:
        hint, default = _SHARED.get(field.name) or _setting(field, hints[field.name])
        keyword = _RENAMED.get(field.name, field.name)
        parameters.append(inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))

    def factory(**given: Any) -> Task:
        return _task(name, {f.name: given.get(p.name, p.default) for f, p in zip(fields, parameters, strict=True)})

    factory.__name__, factory.__annotations__ = PREFIX + name, {each.name: each.annotation for each in parameters}
    factory.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return factory


def _config_class(name: str) -> Any:
    require_extra("reasoning-gym", "reasoning_gym", f"--task {PREFIX}{name}")
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # From one of its own dependencies.
        from reasoning_gym.factory import DATASETS

    names = sorted(DATASETS.keys() - REFUSED.keys())
    if name in REFUSED:
        raise UserError(f"rlx does not take {PREFIX}{name}: {REFUSED[name]}")
    if not name:
        raise UserError(f"give --task {PREFIX}NAME with one of: {', '.join(names)}")
    if name not in names:
        raise UserError(f"reasoning-gym has no task {name!r}{suggestion(name, names)}: --task {PREFIX} lists them")
    return DATASETS[name][1]


def _setting(field: Any, hint: Any) -> tuple[Any, Any]:
    """Return a setting's type and default. The library checks neither, and some of its types do not fit."""
    default = field.default_factory() if field.default is dataclasses.MISSING else field.default
    if hint in (tuple, list[str]) or typing.get_origin(hint) in (tuple, collections.abc.Sequence):
        hint = Annotated[list[_Word], OneOrMore]
    elif isinstance(default, float):
        hint = float
    # As it comes back from config.yaml, so that a resumed run draws the same problems.
    return hint, pydantic.TypeAdapter(hint).validate_python(default)


def _task(name: str, settings: dict[str, Any]) -> Task:
    import reasoning_gym

    # Problem i comes from the seed plus i, so the library's next seed would repeat all the problems but one.
    settings["seed"] *= settings["size"]
    with explaining(f"{PREFIX}{name} refuses its settings", AssertionError, ValueError):
        dataset = reasoning_gym.create_dataset(name, **settings)
    # An empty answer could be earned by writing nothing.
    entries = {entry["question"]: entry for entry in _draw(name, settings) if entry["answer"] != ""}
    rows = [{"prompt": prompt, "answer": entry["answer"]} for prompt, entry in entries.items()]
    # By the prompt's hash, as for a file, so no setting or seed trains on a prompt that another holds out.
    tenths = [key * 10 >> 64 for key in row_keys(rows)]
    held_out, test, train = ([row for row, n in zip(rows, tenths, strict=True) if min(n, 2) == x] for x in range(3))
    if not (train and held_out):
        raise UserError(f"{PREFIX}{name} gave only {len(rows)} distinct prompts: raise --size, or widen its settings")
    longest = max(len(str(row["answer"] or "").encode()) for row in rows)
    # No token is shorter than a byte. The rounding keeps the limit the same where the problems differ a little.
    defaults = {"max_new_tokens": min(_TOKENS_TO_THINK + longest // 64 * 64, _MAX_NEW_TOKENS)}
    demonstrate = _demonstrate if all(row["answer"] for row in rows) else None
    rewards = [build_reward(name, dataset, entries)]
    return Task(train, held_out[:MAX_SCORED], rewards, demonstrate, defaults, test[:MAX_SCORED])


def _draw(name: str, settings: dict[str, Any]) -> list[Entry]:
    """Draw the problems in a new process, so that they are the same when a run is resumed or has several machines.

    Some generators depend on Python's global random state, or on the order of a set, which PYTHONHASHSEED fixes.
    """
    command, request = [sys.executable, "-P", worker.__file__], pickle.dumps((name, settings))
    notice = threading.Timer(_PATIENCE_SECONDS, warn, [f"{PREFIX}{name} is slow to draw its problems: see --size"])
    notice.start()
    try:
        done = subprocess.run(command, input=request, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "0"})
    finally:
        notice.cancel()
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"{PREFIX}{name} cannot draw problems with these settings: {reason:.200}")
    return pickle.loads(done.stdout)


def _demonstrate(row: Row, _: np.random.Generator) -> str:
    return row["answer"]
