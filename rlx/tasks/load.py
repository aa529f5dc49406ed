"""Make a task from a user's files, and complete one that a function returned."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from rlx.data.columns import find_chats, find_column
from rlx.data.formats import read_source
from rlx.data.formats.cells import as_prompt
from rlx.data.held_out import MAX_SCORED, Past, hold_out, row_keys, split, text_key
from rlx.data.rows import PROBLEM, Row, prompt_key, row_json, with_messages, with_values
from rlx.data.sources import eval_sets, load_rows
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
_PARTS = ("train", "held_out", "test")
_FEW_ROWS, _EPISODE_ROWS = 10, 1024


def checked_task(task: Task) -> Task:
    """Check a task that a function returned, and complete one that has an environment."""
    if task.environment is not None:
        for rows in (getattr(task, name) for name in _PARTS):
            if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
                raise UserError("a task's rows must be a list of dicts")
        task = with_tool_rows(task) if isinstance(task.environment, Tools) else _with_episodes(task)
    for name, rows in (("train", task.train), ("held_out", task.held_out), ("test", task.test)):
        has_enough = isinstance(rows, Sized) and (len(rows) > 0 or name == "test")
        if not (has_enough and all(isinstance(row, Mapping) and "prompt" in row for row in rows)):
            raise UserError(f"a task's {name} must be a list of one or more dicts, each with a 'prompt'")
    if not isinstance(task.rewards, list | tuple):
        raise UserError("a task's rewards must be a list of functions")
    return dataclasses.replace(task, **{x: with_messages(getattr(task, x)) for x in ("train", "held_out", "test")})


def _with_episodes(task: Task) -> Task:
    """Give each row the environment's prompt, and the task the default rewards and options of episodes."""
    parts: Any = {name: [with_first_prompt(task.environment, row) for row in getattr(task, name)] for name in _PARTS}
    defaults = _EPISODE_DEFAULTS | ({} if task.rewards else {"reward_weights": [0, 1]}) | dict(task.defaults)
    return dataclasses.replace(task, **parts, rewards=task.rewards or [success, episode_return], defaults=defaults)


def with_tool_rows(task: Task) -> Task:
    """Complete the rows and the defaults of a task whose environment is `Tools`."""
    parts: Any = {name: getattr(task, name) for name in _PARTS}
    if task.environment.environment_factory is not None:
        joined = [row if "prompt" in row else {**row, "prompt": ""} for each in parts.values() for row in each]
        rows = iter(_as_problems(joined, joined))
        parts = {name: [next(rows) for _ in each] for name, each in parts.items()}
    return dataclasses.replace(task, **parts, defaults={**_HINDSIGHT, **task.defaults})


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


def load_task_rows(source: str, options: Any, display: Display) -> Sequence[Row]:
    """Read a file's rows for a run that may have tools. `options` are those of data and of tools."""
    if options.environment_factory is None:
        return load_rows(source, options, display, has_tools=options.tools is not None)

    def read(source: str, display: Display) -> Sequence[Row]:
        rows = read_source(source, ["prompt"])
        if options.prompt_column or options.answer_column or (find_chats(rows) and not find_column(rows, "prompt")):
            return load_rows(source, options, display, has_tools=True)
        # As in TRL, no other column is taken for the prompt, since it may be meant for `reset` alone.
        return [row.with_value("prompt", as_prompt(row.get("prompt"), row.place) or "") for row in rows]

    rows = read(source, display)
    if source != options.data:
        return _as_problems(rows, read(options.data, Display(silent=True)))
    return _as_problems(rows, rows, copies=-(-_EPISODE_ROWS // len(rows)))


def evaluation_rows(task: Task, split: str) -> Sequence[Row]:
    if split == "test" and not len(task.test):
        raise UserError("there are no test prompts: give --test-data with --data, or `test` rows to your Task")
    return task.test if split == "test" else task.held_out


def data_task(options: TaskOptions, past: Past, display: Display) -> Task:
    """Make a task of a user's files, whose `answer` column gives the reward and the demonstrations."""
    load = functools.partial(load_task_rows, options=options, display=display)
    train = load(str(options.data))
    if eval_data := next(iter(eval_sets(options.eval_data).values()), None):
        held_out = load(eval_data)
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
