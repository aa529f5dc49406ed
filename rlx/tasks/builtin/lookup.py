"""A question that only a tool can answer."""

import itertools
import random
import string
from collections.abc import Generator
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rlx.data.rows import Row
from rlx.tasks.builtin.common import EPISODES, builtin_task
from rlx.tasks.task import Task
from rlx.tasks.tools import Tools


class Table:
    """A table of digits, which is drawn anew for each group of episodes."""

    def reset(self, **_: Any) -> None:
        self._seed = random.getrandbits(64)

    def _digit(self, key: str) -> str:
        return random.Random(f"{self._seed} {key}").choice(string.digits)


class OpenTable(Table):
    def lookup(self, key: str) -> str:
        """read its digit

        Args:
            key: Its key in the table.
        """
        return self._digit(key)


def right_digit(completions: list[Any], environments: list[Table], key: list[str], **_: Any) -> list[float]:
    """Give 1 if the last message is the digit that the episode's table has for the key."""
    episodes = zip(completions, environments, key, strict=True)
    return [float(messages[-1]["content"] == table._digit(asked)) for messages, table, asked in episodes]


right_digit.is_pass_or_fail = True  # type: ignore[attr-defined]


def lookup(
    corruption: Annotated[float, Field(ge=0, le=1, description="The share of demonstrations that guess.")] = 0.6,
    tool: Annotated[bool, "Whether the model has the tool. Without it, it can only guess."] = True,
) -> Task:
    """Say which digit a table has under a key of two letters.

    The table is new each time, so a guess has one chance in ten. To `CX` the call `lookup(key="CX")` brings
    a digit such as `7`, and the answer `7` then ends the episode.
    """
    # Each letter is the only one of its half of the capitals in the prompt, which a tiny model soon learns to copy.
    keys = map("".join, itertools.product(string.ascii_uppercase[:13], string.ascii_uppercase[13:]))

    def demonstrate(row: Row, rng: np.random.Generator) -> Generator[Any, str, None]:
        if not tool or rng.random() < corruption:
            yield "0"  # Always the same, so that a guess is also the greedy answer.
        else:
            yield (yield {"name": "lookup", "arguments": {"key": row["key"]}})

    rows = [{"prompt": key, "key": key} for key in keys]
    defaults = {"max_turns": 3, "max_new_tokens": 104, "warm_start_steps": 600, "steps": 40}
    table = Tools(environment_factory=OpenTable if tool else Table, is_concurrent=False)  # Its calls never wait.
    return builtin_task(rows, defaults | EPISODES, rewards=[right_digit], demonstrate=demonstrate, environment=table)
