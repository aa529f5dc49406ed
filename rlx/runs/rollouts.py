"""Write rollouts.jsonl, which has some whole groups of a run's steps, within a limit on its size."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PositiveFloat

from rlx.config.schema import MAY_CHANGE, Count, Idle, Options
from rlx.io.console import warn
from rlx.runs.folder import ROLLOUTS, RunFolder, as_lines

Rows = list[dict[str, Any]]


class RolloutLogOptions(Options):
    log_rollouts: Annotated[Count, MAY_CHANGE] = 2
    """How many whole groups of each step go to rollouts.jsonl. 0 turns the file off."""
    log_rollouts_mb: Annotated[
        PositiveFloat, MAY_CHANGE, Idle(lambda run: not run["log_rollouts"], "with --log-rollouts 0")
    ] = 32
    """The megabytes that rollouts.jsonl may take. Each time it reaches them, it keeps only every second step."""


class RolloutLog:
    """A run's rollouts.jsonl, which has the steps that are multiples of `every`. That doubles when the file is full."""

    def __init__(self, folder: RunFolder, options: RolloutLogOptions, resumed_step: int) -> None:
        self._folder, self._groups, self._limit = folder, options.log_rollouts, options.log_rollouts_mb * 1e6
        self.every, self._size = 1, 0
        self.latest: Rows = []
        if folder.has(ROLLOUTS):
            rows = folder.read_rows(ROLLOUTS)
            # The steps that are left show how far the file has been thinned, so no other file can disagree with it.
            if len(steps := {row["step"] for row in rows}) > 1:
                self.every = math.gcd(*steps, 2**31)
            self._rewrite([row for row in rows if row["step"] <= resumed_step])

    def add(self, step: int, describe: Callable[[int], Rows]) -> None:
        """Log a step, if it is due. `describe` gives the rows of that many groups."""
        if not self._groups or step % self.every:
            return
        self.latest = describe(self._groups)
        self._folder.append(ROLLOUTS, content := as_lines(self.latest).encode())
        self._size += len(content)
        if len(content) > self._limit and self.every == 1:
            warn(f"one step is larger than --log-rollouts-mb, so {ROLLOUTS} will be empty or nearly so")
        while self._size > self._limit:
            self.every *= 2
            self._rewrite([row for row in self._folder.read_rows(ROLLOUTS) if row["step"] % self.every == 0])

    def _rewrite(self, rows: Rows) -> None:
        self._folder.write(ROLLOUTS, content := as_lines(rows).encode())
        self._size = len(content)
