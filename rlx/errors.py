"""The ways a command ends early. The command line prints each as one message, with no traceback."""

import contextlib
import difflib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Iterator

_SECONDS_TO_EXIT = 5


class UserError(ValueError):
    """A mistake in the options, data, model or reward that the user can put right."""


class RunFailed(RuntimeError):
    """Training cannot go on: it diverged, or a checkpoint could not be written."""


class Diverged(RunFailed):
    """A loss or a weight is not finite. In a sweep, that ends only the runs that it concerns."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after whatever could be saved was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def explaining(problem: str, *kinds: type[Exception], failure: type[Exception] = UserError) -> Iterator[None]:
    """Turn an error of one of `kinds` into a `failure` that says `problem`, and then the error's own reason."""
    try:
        yield
    except kinds as error:
        reason = error if isinstance(error, UserError) else getattr(error, "strerror", None) or first_line(error)
        raise failure(f"{problem}: {reason}") from error


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn any exception in a user's own code into a UserError that begins with `culprit`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = first_line(error) if type(error).__module__.startswith("jax") else error  # JAX's run to a page.
        raise UserError(f"{culprit} raised {type(error).__name__}: {reason}") from error


def require_extra(extra: str, module: str, feature: str) -> None:
    """Say how to install one of rlx's extras, if the `module` that `feature` needs from it is missing."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{feature} needs {module}: in rlx's clone, run pip install '.[{extra}]'")


def exit_soon(status: int) -> None:
    """End the process after a few seconds, if it has not ended by then.

    At exit Python waits for every thread, even a reward's that hangs, and JAX waits for every other process.
    """
    sys.stdout.flush()
    timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
    timer.daemon = True
    timer.start()


def first_line(error: BaseException) -> str:
    """Cut a library's message down to what fits in one of rlx's."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a hint to append to the message about a misspelt name, or nothing if no name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""
