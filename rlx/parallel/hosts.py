"""One run in several processes. All run the same steps, and the first alone writes and calls users' rewards."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from rlx.errors import RunFailed, UserError, first_line

Plain = TypeVar("Plain")  # Anything that JSON holds.
Made = TypeVar("Made")

_SHORT_MESSAGE = 64


def connect(coordinator: str | None, process_count: int | None, process_index: int | None) -> None:
    """Joins the other processes. JAX finds what is None from a TPU pod's or Slurm's environment."""
    if process_count is not None and (process_index or 0) >= process_count:
        raise UserError("--process-index counts from 0, and must be below --process-count")
    try:
        jax.distributed.initialize(coordinator, process_count, process_index)
    except ValueError as error:
        raise UserError(
            f"cannot join the other processes: {error} Outside a TPU pod or Slurm, give --coordinator, "
            "--process-count and --process-index"
        ) from error


def is_writer() -> bool:
    return jax.process_index() == 0


def exchange(value: Plain) -> list[Plain]:
    """Every process's `value`, once all of them have come here."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    width = max(_SHORT_MESSAGE, 1 << longest.bit_length())  # Each width is compiled once.
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(width), np.uint8))
    return [json.loads(row.tobytes()) for row in texts]


def on_writer(work: Callable[[], Plain]) -> Plain:
    """Calls `work` in the first process alone. Every process gets its result, or its UserError."""
    if jax.process_count() == 1:
        return work()
    outcome: dict[str, Any] = {}
    try:
        outcome["result"] = work() if is_writer() else None
    except UserError as error:
        outcome["error"] = str(error)
    outcome = exchange(outcome)[0]
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def on_each(work: Callable[[], Made]) -> Made:
    """Calls `work` in every process. A UserError in one, such as a file that it lacks, is raised in all."""
    try:
        result = work()
    except UserError as error:
        exchange(str(error))
        raise
    for index, message in enumerate(exchange("")):
        if message:
            raise UserError(f"process {index}: {message}")
    return result


@contextlib.contextmanager
def watching_for_lost_processes() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # A collective's failure comes as either.
        if jax.process_count() == 1 or isinstance(error, UserError):
            raise
        reason = first_line(error)
        raise RunFailed(f"a step across the processes failed: {reason}\nstart them all again with --resume") from error


def leave(status: int) -> int:
    """After a failure. JAX's own way out waits minutes for processes that may be gone, and then aborts."""
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status
