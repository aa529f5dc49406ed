"""Threads for a user's code, which may never return, and the one event loop for its coroutines."""

import asyncio
import concurrent.futures
import concurrent.futures.thread
import contextlib
import ctypes
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

Future = concurrent.futures.Future[Any]
_Job = tuple[Future, Callable[[], Any]]

_SECONDS_TO_ANSWER = 2
_starting_loop = threading.Lock()


class Worker:
    """A thread that does its jobs in order and that, unlike an executor's, does not keep the process from exiting."""

    def __init__(self) -> None:
        self.was_interrupted = False
        self._start_thread()

    def submit(self, work: Callable[[], Any]) -> Future:
        self._jobs.put((future := Future(), work))
        return future

    def interrupt(self) -> None:
        """Leave the job behind, and end it at its next line of Python, so that an endless loop slows nothing."""
        thread = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        do_not_wait_at_exit()
        self.was_interrupted = True
        self._end_thread()
        self._start_thread()

    def _start_thread(self) -> None:
        self._jobs = queue.SimpleQueue[_Job | None]()
        self._thread = threading.Thread(target=_serve, args=[self._jobs], name="rlx-user-code", daemon=True)
        self._thread.start()
        self._end_thread = weakref.finalize(self, self._jobs.put, None)


def _serve(jobs: queue.SimpleQueue[_Job | None]) -> None:
    with contextlib.suppress(SystemExit):  # An interruption may come just after its job has ended.
        for future, work in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            del future, work  # They may refer to the Worker, whose end is this thread's.


def in_thread(work: Callable[[], Any]) -> Future:
    return Worker().submit(work)


def event_loop() -> asyncio.AbstractEventLoop:
    """Return the process's one event loop. A client that a function keeps is bound to the first that it meets."""
    with _starting_loop:
        return _start_loop()[0]


def replace_blocked_loop() -> None:
    """Leave the event loop behind if a coroutine blocks it, since nothing else could ever run there."""
    with _starting_loop:
        loop, worker = _start_loop()
        loop.call_soon_threadsafe((has_answered := threading.Event()).set)
        if not has_answered.wait(_SECONDS_TO_ANSWER):
            worker.interrupt()
            _start_loop.cache_clear()


@functools.cache
def _start_loop() -> tuple[asyncio.AbstractEventLoop, Worker]:
    loop, worker = asyncio.new_event_loop(), Worker()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From a task, whose awaiter gets it too.
                loop.run_forever()

    worker.submit(run)
    return loop, worker


def do_not_wait_at_exit() -> None:
    """Keep Python from joining an abandoned call's thread pools at exit. It has no public way to do so."""
    joined: Any = concurrent.futures.thread._threads_queues
    for reference in joined.keyrefs():
        if (thread := reference()) and thread.daemon:  # As are all that a daemon thread starts.
            joined.pop(thread, None)
