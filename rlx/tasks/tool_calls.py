"""Make a model's calls, so that whatever goes wrong in one becomes its result."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlx.parallel.signals import wait_for
from rlx.parallel.threads import Future, Worker, event_loop, replace_blocked_loop

FAULTS = ("exception", "unknown", "malformed", "timeout", "too_long")


class Result(NamedTuple):
    text: str
    fault: str = ""  # One of FAULTS.
    error: BaseException | None = None


class Call(NamedTuple):
    """A call that is under way."""

    name: str
    future: Future
    worker: Worker | None = None
    has_own_time_limit: bool = False


def refused_call(name: str, fault: str, reason: str) -> Call:
    return Call(name, start(None, lambda: _failure(fault, reason)))


def start_call(
    name: str, function: Any, arguments: Mapping[str, Any], validator: Any, worker: Worker | None, seconds: float
) -> Call:
    """Start a call whose arguments fit the function's signature and its schema's `validator`."""
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        return refused_call(name, "malformed", f"Wrong arguments: {error}")
    for misfit in validator.iter_errors(arguments):
        # transformers' schemas say that a value may be null in a way that JSON Schema does not know.
        if not (misfit.instance is None and misfit.schema.get("nullable")):
            return refused_call(
                name, "malformed", f"Wrong argument {'.'.join(map(str, misfit.path))}: {misfit.message}"
            )
    future = start(worker, functools.partial(function, **arguments), seconds, lambda x: Result(as_text(x)))
    return Call(name, future, worker, getattr(function, "has_own_time_limit", False))


def start(
    worker: Worker | None,
    work: Callable[[], Any],
    seconds: float | None = None,
    then: Callable[[Any], Any] = lambda x: x,
) -> Future:
    """Start a plain or async function, in `worker`'s thread or else in this one. `seconds` limits an async one."""

    async def limited(result: Awaitable[Any]) -> Any:
        async with asyncio.timeout(seconds):
            return await result

    def run() -> Any:
        if inspect.isawaitable(result := work()):
            result = asyncio.run_coroutine_threadsafe(limited(result), event_loop()).result()
        return then(result)

    if worker is not None:
        return worker.submit(run)
    future = Future()
    try:
        future.set_result(run())
    except (Exception, SystemExit) as error:
        future.set_exception(error)
    return future


def finish(calls: Sequence[Call], seconds: float) -> list[Result]:
    """Wait for calls that run side by side, and give up those that are not done in `seconds`."""
    for is_limited in (True, False):
        futures = [call.future for call in calls if call.has_own_time_limit != is_limited]
        wait_for("the tools", functools.partial(concurrent.futures.wait, futures, seconds if is_limited else None))
    errors = [call.future.exception() if call.future.done() else TimeoutError() for call in calls]
    # Every call that waits for its thread is cancelled before any thread is freed.
    for call in [call for call in calls if not (call.future.cancel() or call.future.done())]:
        assert call.worker is not None
        call.worker.interrupt()
    if any(isinstance(error, TimeoutError) for error in errors):
        replace_blocked_loop()
    return [c.future.result() if e is None else _raised(e, seconds) for c, e in zip(calls, errors, strict=True)]


def as_text(value: Any) -> str:
    """Write a result as TRL does, with `str`. Of a list of content parts, the text is joined."""
    are_parts = isinstance(value, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in value)
    text = "".join(part["text"] for part in value) if are_parts and value else str(value)
    return text.encode(errors="replace").decode()  # A lone surrogate cannot be tokenised.


def _raised(error: BaseException, seconds: float) -> Result:
    reason = ""
    with contextlib.suppress(Exception):  # An exception's `__str__` is the user's code too.
        reason = str(error)
    if isinstance(error, TimeoutError):
        return _failure("timeout", reason or f"There was no result in {seconds:g} s.", error)
    return _failure("exception", reason or type(error).__name__, error)


def _failure(fault: str, reason: str, error: BaseException | None = None) -> Result:
    return Result(as_text({"error": reason}), fault, error)
