"""Make a task from a user's files, and complete one that a function returned."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from rlx.data.columns import find_chats, find_column
from rlx.data.formats import read_source
from rlx.data.formats.cells import as_prompt
from rlx.data.held_out import MAX_SCORED, Past, hold_out, row_keys, split, text_key
from rlx.data.rows import PROBLEM, Row, prompt_key, row_json, with_messages, with_values
from rlx.data.sources import RESULT_PREFIXES, SET_NAME, eval_sets, load_rows
from rlx.errors import UserError
from rlx.io.console import Display, warn
from rlx.rewards.built_in import answer_match, numeric_match
from rlx.rewards.extraction import gold_answers
from rlx.tasks.environment import episode_return, success, with_first_prompt
from rlx.tasks.options import TaskOptions
from rlx.tasks.task import Task
from rlx.tasks.tools import Tools

_HINDSIGHT = {"hindsight_template": "This episode ended with: {outcome}\n\n{prompt}"}
_EPISODE_DEFAULTS: dict[str, Any] = {"max_turns": 10, "max_turn_tokens": 32, **_HINDSIGHT}
_FEW_ROWS, _EPISODE_ROWS = 10, 1024


def held_out_sets(task: Task) -> dict[str, Sequence[Row]]:
    """Return the task's validation sets by name. A lone list of rows has the name ""."""
    return dict(task.held_out) if isinstance(task.held_out, Mapping) else {"": task.held_out}


def evaluation_sets(task: Task, split: str) -> dict[str, Sequence[Row]]:
    if split == "test" and not len(task.test):
        raise UserError("there are no test prompts: give --test-data with --data, or `test` rows to your Task")
    return {"": task.test} if split == "test" else held_out_sets(task)


def _parts(task: Task) -> dict[str, Sequence[Row]]:
    """Return each of the task's lists of rows, under its name in messages."""
    held_out = {f"held_out[{name!r}]" if name else "held_out": rows for name, rows in held_out_sets(task).items()}
    return {"train": task.train, **held_out, "test": task.test}


def _map_parts(task: Task, change: Callable[[Sequence[Row]], Sequence[Row]]) -> Task:
    train, *sets, test = map(change, _parts(task).values())
    held_out = dict(zip(task.held_out, sets, strict=True)) if isinstance(task.held_out, Mapping) else sets[0]
    return dataclasses.replace(task, train=train, held_out=held_out, test=test)


def checked_task(task: Task) -> Task:
    """Check a task that a function returned, and complete one that has an environment."""
    if isinstance(task.held_out, Mapping):
        _check_set_names(task.held_out)
    if task.environment is not None:
        for rows in _parts(task).values():
            if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
                raise UserError("a task's rows must be a list of dicts")
        task = with_tool_rows(task) if isinstance(task.environment, Tools) else _with_episodes(task)
    for name, rows in _parts(task).items():
        has_enough = isinstance(rows, Sized) and (len(rows) > 0 or name == "test")
        if not (has_enough and all(isinstance(row, Mapping) and "prompt" in row for row in rows)):
            raise UserError(f"a task's {name} must be a list of one or more dicts, each with a 'prompt'")
    if not isinstance(task.rewards, list | tuple):
        raise UserError("a task's rewards must be a list of functions")
    return _map_parts(task, with_messages)


def _check_set_names(sets: Mapping[Any, Any]) -> None:
    if not sets:
        raise UserError("a task's held_out must have one or more sets")
    for name in sets:
        if not (isinstance(name, str) and re.fullmatch(SET_NAME, name)) or name in RESULT_PREFIXES:
            rule = f"text of letters, digits and _ + -, other than {' and '.join(RESULT_PREFIXES)}"
            raise UserError(f"a task's held-out set cannot be called {name!r:.60}: its name is {rule}")


def _with_episodes(task: Task) -> Task:
    """Give each row the environment's prompt, and the task the default rewards and options of episodes."""
    task = _map_parts(task, lambda rows: [with_first_prompt(task.environment, row) for row in rows])
    defaults = _EPISODE_DEFAULTS | ({} if task.rewards else {"reward_weights": [0, 1]}) | dict(task.defaults)
    return dataclasses.replace(task, rewards=task.rewards or [success, episode_return], defaults=defaults)


def with_tool_rows(task: Task) -> Task:
    """Complete the rows and the defaults of a task whose environment is `Tools`."""
    if task.environment.environment_factory is not None:
        joined = [row if "prompt" in row else {**row, "prompt": ""} for each in _parts(task).values() for row in each]
        rows = iter(_as_problems(joined, joined))
        task = _map_parts(task, lambda part: [next(rows) for _ in part])
    return dataclasses.replace(task, defaults={**_HINDSIGHT, **task.defaults})


def _as_problems(rows: Sequence[Row], train: Sequence[Row], copies: int = 1) -> Sequence[Row]:
    """Mark what tells apart the rows of an environment factory, where the training rows share a few prompts.

    Their other columns then hold the problem. If those are few too, `reset` draws it, and a row only asks for episodes.
    """
    if not _are_few(list(map(prompt_key, train))) or PROBLEM in rows[0]:
        return rows
    texts = list(map(row_json, rows))
    if len(set(map(row_json, train))) < _FEW_ROWS:
        rows, texts = [*rows] * copies, [f"{number} {text}" for number, text in enumerate(texts * copies)]
        warn(
            "evaluation plays new episodes of the rows that are trained on, which differ only in what the "
            "environment's reset draws. If it has few problems, those are not held out"
        )
    return [with_values(row, **{PROBLEM: f"{text_key(text):x}"}) for row, text in zip(rows, texts, strict=True)]


def _are_few(keys: Sequence[str]) -> bool:
    return len(set(keys)) < _FEW_ROWS and len(set(keys)) <= max(len(keys) // 2, 1)


def task_without_data() -> Task:
    """Make the task of an environment factory that draws its own problems."""
    return Task([{"prompt": ""}] * _EPISODE_ROWS, [{"prompt": ""}] * 128, test=[{"prompt": ""}] * 128)


def problem_keys(environment: Any, rows: Sequence[Row]) -> list[int]:
    """Give each row of a task with this environment the key by which it is held out."""
    return row_keys(rows, has_environment=environment is not None and not isinstance(environment, Tools))


def row_loader(options: Any, display: Display) -> Callable[[str], Sequence[Row]]:
    """Make the function that reads a file for a run that may have tools. `options` are those of data and of tools."""
    if options.environment_factory is None:
        return functools.partial(load_rows, options=options, display=display, has_tools=options.tools is not None)

    @functools.cache  # Every file is compared with the training file.
    def read(source: str) -> Sequence[Row]:
        rows = read_source(source, ["prompt"])
        if options.prompt_column or options.answer_column or (find_chats(rows) and not find_column(rows, "prompt")):
            return load_rows(source, options, display, has_tools=True)
        # As in TRL, no other column is taken for the prompt, since it may be meant for `reset` alone.
        return [row.with_value("prompt", as_prompt(row.get("prompt"), row.place) or "") for row in rows]

    def load(source: str) -> Sequence[Row]:
        copies = -(-_EPISODE_ROWS // len(read(source))) if source == options.data else 1
        return _as_problems(read(source), read(options.data), copies)

    return load


def data_task(options: TaskOptions, past: Past, display: Display) -> Task:
    """Make a task of a user's files, whose `answer` column gives the reward and the demonstrations."""
    load = row_loader(options, display)
    train = load(str(options.data))
    held_out: Sequence[Row] | dict[str, Sequence[Row]]
    if sources := eval_sets(options.eval_data):
        held_out = {name: load(source) for name, source in sources.items()}
    elif past.keeps_first_split:
        train, held_out = hold_out(train)
    else:
        train, held_out = split(train, row_keys(train), past, limit=max(MAX_SCORED, options.eval_prompts or 0))
    has_answers = all(gold_answers(row.get("answer")) for row in train)
    test = load(options.test_data) if options.test_data else ()
    reward = numeric_match if past.keeps_first_split else answer_match  # New runs in an old sweep match its others.
    return Task(train, held_out, [reward], _demonstrate_answer if has_answers else None, test=test)


def _demonstrate_answer(row: Row, _: np.random.Generator) -> str:
    return gold_answers(row["answer"])[0]
