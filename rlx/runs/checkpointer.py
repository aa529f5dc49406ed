"""Set Orbax up for rlx: one process works alone, on a few arrays at a time, and a failure is reported once."""

import functools
import itertools
import logging
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

_BYTES_AT_ONCE = 2**27


class _FewAtATime(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler holds a second copy of every array, and its compressed form, until all are done."""

    async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> list[Any]:
        batch_of = np.cumsum([x.nbytes for x in values]) // _BYTES_AT_ONCE
        for _, batch in itertools.groupby(range(len(values)), lambda index: batch_of[index]):
            indices = list(batch)
            for written in await super().serialize(*(x and [x[i] for i in indices] for x in (values, infos, args))):
                written.result()
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
        arrays = list[np.ndarray]()
        for index, info in enumerate(infos):
            arrays += await super().deserialize([info], args and [args[index]])
        return arrays


def make_checkpointer() -> ocp.Checkpointer:
    _hide_repeated_errors()
    handlers = {kind: ocp.type_handlers.get_type_handler(kind) for kind in ocp.type_handlers.supported_types()}
    registry = ocp.type_handlers.create_type_handler_registry(*(handlers | {np.ndarray: _FewAtATime()}).items())
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=registry)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@functools.cache
def _hide_repeated_errors() -> None:
    """Stop Orbax's other threads from each printing a failure that the caller already gets as an error."""
    report = sys.unraisablehook

    def unless_abandoned(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    def is_not_from_orbax(record: logging.LogRecord) -> bool:
        frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else ()
        return not any("orbax" in frame.filename for frame in frames)

    sys.unraisablehook = unless_abandoned
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_not_from_orbax)
