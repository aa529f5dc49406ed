"""Overlap the host's work with the device's, in one thread and in a fixed order.

JAX returns from a compiled call before the device has finished it. Work that is written as a generator, and that
yields after each such call, can therefore take turns with other work. A user's code stays in the main thread, and
every process of a run makes the same calls in the same order.
"""

from collections.abc import Generator
from typing import Generic, TypeVar

from rlx.errors import Interrupted, UserError

Result = TypeVar("Result")
Pausing = Generator[None, None, Result]


class Underway(Generic[Result]):
    """Work that has begun. An error in a user's code, or a signal, is kept until the result is asked for."""

    def __init__(self, work: Pausing[Result]) -> None:
        self._work = work
        self._outcome: StopIteration | UserError | Interrupted | None = None
        self._proceed()

    def finish(self, other: "Underway[Result] | None" = None) -> None:
        """Do the rest, and let `other` take a turn whenever this has paused."""
        while self._proceed():
            if other is not None:
                other._proceed()

    def result(self, other: "Underway[Result] | None" = None) -> Result:
        self.finish(other)
        if isinstance(self._outcome, UserError | Interrupted):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome.value

    def _proceed(self) -> bool:
        """Go on to the next pause, and tell whether there is more to do."""
        if self._outcome is None:
            try:
                next(self._work)
            except (StopIteration, UserError, Interrupted) as outcome:
                self._outcome = outcome
        return self._outcome is None
