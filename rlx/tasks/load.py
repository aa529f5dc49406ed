"""Make a task from a user's files, and complete one that a function returned."""

import dataclasses
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from rlx.data.held_out import MAX_SCORED, Past, hold_out, row_keys, split
from rlx.data.rows import Row, with_messages
from rlx.data.sources import DataOptions, eval_sets, load_rows
from rlx.errors import UserError
from rlx.io.console import Display
from rlx.rewards.built_in import answer_match, numeric_match
from rlx.rewards.extraction import gold_answers
from rlx.tasks.environment import episode_return, success, with_first_prompt
from rlx.tasks.task import Task

_EPISODE_DEFAULTS: dict[str, Any] = {"max_turns": 10, "max_turn_tokens": 32}
_EPISODE_DEFAULTS["hindsight_template"] = "This episode ended with: {outcome}\n\n{prompt}"


def checked_task(task: Task) -> Task:
    """Check a task that a function returned, and complete one that has an environment."""
    if task.environment is not None:
        task = _with_episodes(task)
    for name, rows in (("train", task.train), ("held_out", task.held_out), ("test", task.test)):
        has_enough = isinstance(rows, Sized) and (len(rows) > 0 or name == "test")
        if not (has_enough and all(isinstance(row, Mapping) and "prompt" in row for row in rows)):
            raise UserError(f"a task's {name} must be a list of one or more dicts, each with a 'prompt'")
    if not isinstance(task.rewards, list | tuple):
        raise UserError("a task's rewards must be a list of functions")
    return dataclasses.replace(task, **{x: with_messages(getattr(task, x)) for x in ("train", "held_out", "test")})


def _with_episodes(task: Task) -> Task:
    """Give each row the environment's prompt, and the task the default rewards and options of episodes."""

    def with_prompts(rows: Any) -> Any:
        if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
            raise UserError("a task's rows must be a list of dicts")
        return [with_first_prompt(task.environment, row) for row in rows]

    parts: Any = {name: with_prompts(getattr(task, name)) for name in ("train", "held_out", "test")}
    defaults = _EPISODE_DEFAULTS | ({} if task.rewards else {"reward_weights": [0, 1]}) | dict(task.defaults)
    return dataclasses.replace(task, **parts, rewards=task.rewards or [success, episode_return], defaults=defaults)


def evaluation_rows(task: Task, split: str) -> Sequence[Row]:
    if split == "test" and not len(task.test):
        raise UserError("there are no test prompts: give --test-data with --data, or `test` rows to your Task")
    return task.test if split == "test" else task.held_out


def data_task(options: DataOptions, past: Past, display: Display) -> Task:
    """Make a task of a user's files, whose `answer` column gives the reward and the demonstrations."""
    train = load_rows(str(options.data), options, display)
    if eval_data := next(iter(eval_sets(options.eval_data).values()), None):
        held_out = load_rows(eval_data, options, display)
    elif past.keeps_first_split:
        train, held_out = hold_out(train)
    else:
        train, held_out = split(train, row_keys(train), past, limit=max(MAX_SCORED, options.eval_prompts or 0))
    has_answers = all(gold_answers(row.get("answer")) for row in train)
    test = load_rows(options.test_data, options, display) if options.test_data else ()
    reward = numeric_match if past.keeps_first_split else answer_match  # New runs in an old sweep match its others.
    return Task(train, held_out, [reward], _demonstrate_answer if has_answers else None, test=test)


def _demonstrate_answer(row: Row, _: np.random.Generator) -> str:
    return gold_answers(row["answer"])[0]
