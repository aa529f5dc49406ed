"""Call a user's function, plain or async, with a time limit and retries."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import inspect
import math
import reprlib
import time
import traceback
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from rlx.config.schema import function_name
from rlx.io.console import warn
from rlx.parallel.signals import wait_for
from rlx.parallel.threads import do_not_wait_at_exit, event_loop, in_thread
from rlx.rewards.keywords import RewardFunction

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # Seconds before a retry.
_LONGEST_WAIT = 0.25
_LONGEST_REASON = 300
_PLACES_SHOWN = 8


class Fault(Exception):
    """A call went wrong. The text follows the function's name, and faults of one `kind` are the same fault."""

    def __init__(self, text: str, kind: Hashable = None, detail: str = "") -> None:
        super().__init__(text)
        self.kind = kind  # None where calling again on fewer rows would tell nothing.
        self.detail = f": {detail}" if detail else ""


def bad_return(value: Any, expected: str) -> Fault:
    return Fault(f"returned {reprlib.repr(value)}", detail=f"it must return {expected}")


@dataclasses.dataclass(frozen=True)
class Caller:
    timeout: float | None = None
    retries: int = 0
    given_up: concurrent.futures.Future[None] | None = None  # Done once nobody waits for this thread's call.

    def all_at_once(self, calls: Mapping[int, Callable[["Caller"], Any]]) -> dict[int, concurrent.futures.Future[Any]]:
        """Make each call in a thread, and wait for all. An interruption cancels them, and their retries."""
        given_up: concurrent.futures.Future[None] = concurrent.futures.Future()
        caller, running = dataclasses.replace(self, given_up=given_up), {}

        def run() -> None:
            running.update({key: in_thread(functools.partial(call, caller)) for key, call in calls.items()})
            concurrent.futures.wait(running.values())

        try:
            if calls:
                wait_for(None, run)
        except KeyboardInterrupt:
            given_up.set_result(None)
            do_not_wait_at_exit()
            raise
        return running

    def with_retries(self, function: RewardFunction, keywords: Callable[[], dict[str, Any]]) -> Any:
        pause = _FIRST_PAUSE
        for retry in range(1, self.retries + 1):
            try:
                return self.once(function, keywords())
            except Fault as fault:
                self._end_if_given_up()
                next_try = f"Retry {retry} of {self.retries} in {pause:g} s"
                warn(f"the reward {function_name(function)} {fault}{fault.detail}. {next_try}")
            wait_for(None, functools.partial(time.sleep, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
        return self.once(function, keywords())

    def once(self, function: RewardFunction, keywords: dict[str, Any]) -> Any:
        """Call the function once. With no time limit a plain one runs in this thread, where it may use signals."""
        self._end_if_given_up()
        return wait_for(function_name(function), functools.partial(self._call, function, keywords))

    def _end_if_given_up(self) -> None:
        if self.given_up and self.given_up.done():
            raise KeyboardInterrupt

    def _call(self, function: RewardFunction, keywords: dict[str, Any]) -> Any:
        start = time.monotonic()
        call = functools.partial(_invoke, function, keywords)
        result = call() if self.timeout is None else self._wait(in_thread(call), start)
        if inspect.isawaitable(result):
            return self._wait(asyncio.run_coroutine_threadsafe(_awaited(result), event_loop()), start)
        return result

    def _wait(self, call: concurrent.futures.Future[Any], start: float) -> Any:
        deadline = start + (self.timeout or math.inf)
        if self.given_up:
            self.given_up.add_done_callback(lambda _: call.cancel())
        try:
            # In short waits, because Python does not handle a signal that came just before a wait until that ends.
            while not call.done() and (left := deadline - time.monotonic()) > 0:
                concurrent.futures.wait([call], min(left, _LONGEST_WAIT))
            return call.result(0)
        except concurrent.futures.CancelledError:
            raise Fault("was cancelled") from None
        except (TimeoutError, KeyboardInterrupt) as error:
            call.cancel()  # This ends a coroutine. A thread cannot be ended, and is left behind.
            do_not_wait_at_exit()
            if isinstance(error, KeyboardInterrupt):
                raise
            raise Fault(f"took longer than --reward-timeout {self.timeout:g}") from None


def is_async(function: Any) -> bool:
    if isinstance(function, functools.partial):
        return is_async(function.func)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _invoke(function: RewardFunction, keywords: dict[str, Any]) -> Any:
    try:
        return _run_out(function(**keywords))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit() too.
        raise _raised(error) from error


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return _run_out(await result)
    except (asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as error:
        raise _raised(error) from error


def _run_out(result: Any) -> Any:
    """Read a generator to its end, since only then does it do its work, or raise."""
    return list(result) if isinstance(result, Iterator) else result


def _raised(error: BaseException) -> Fault:
    """Describe an exception by the last line in the function's own file, and not in a library that it called."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    lines = [f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.filename == frames[0].filename]
    text, reason = f"raised {type(error).__name__}{lines[-1] if lines else ''}", str(error)[:_LONGEST_REASON]
    if "main thread" in reason:
        reason += " (async functions, and all under --reward-timeout, run in another)"
    elif "same thread" in reason:
        reason += " (an environment is made in a thread of its own, unless you give --no-concurrent-tools)"
    return Fault(text, None if "Timeout" in type(error).__name__ else text, reason)


def blame_row(fault: Fault, places: Sequence[str], call: Callable[[range], object]) -> str:
    """Describe `fault`, and find its row by bisection. `call` takes a part of the batch, and raises if that fails.

    A call may cost money. For N completions there are at most 2 ceil(log2 N) + 1, on about 2 N completions in all.
    """
    if len(set(places)) == 1:
        return f"{fault}, on {places[0]}, the batch's only row{fault.detail}"
    batch = f"The batch held {_listed(places)}"
    if fault.kind is None:
        return f"{fault}{fault.detail}\n{batch}"
    sound = len(places) - 1  # A completion that is not known to fail.
    suspects, narrowed = range(len(places)), fault
    while len(suspects) > 1:
        middle = len(suspects) // 2
        for half in (suspects[:middle], suspects[middle:]):
            found = _try_part(call, half)
            if found is None:
                sound = half[0]
            elif found.kind is None:
                return f"{fault}{fault.detail}\n{batch}"
            elif found.kind == fault.kind:
                suspects, narrowed = half, found
                break
        else:
            return f"{fault}{fault.detail}\nNo single row is to blame. {batch}"
    culprit = places[suspects[0]]
    # A service that is down fails on whichever row is tried.
    if sound == suspects[0] or _try_part(call, range(sound, sound + 1)):
        return (
            f"{fault}{narrowed.detail}\nIt fails for {culprit} alone, but also for another completion, "
            f"so the row may not be to blame. {batch}"
        )
    return f"{fault}, on {culprit}{narrowed.detail}"


def _try_part(call: Callable[[range], object], part: range) -> Fault | None:
    try:
        call(part)
    except Fault as fault:
        return fault
    return None


def _listed(places: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(places))
    more = len(distinct) - _PLACES_SHOWN
    return ", ".join(distinct[:_PLACES_SHOWN]) + (f" and {more} more rows" if more > 0 else "")
