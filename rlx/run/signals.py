"""Turning SIGTERM and Ctrl-C into a request, which a run honours where it can save."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from rlx.errors import Interrupted
from rlx.parallel import hosts


class StopRequest:
    """While it is entered, a first signal is only noted. A second Ctrl-C stops the run at once."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            self._previous = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def honour(self) -> None:
        """Raises in every process at once, if any of them has had a signal."""
        if number := max(hosts.exchange(self._signal or 0)):
            raise Interrupted(f"stopped by {signal.Signals(number).name}", number)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self._signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
