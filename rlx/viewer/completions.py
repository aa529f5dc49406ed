"""Choose and pack the completions that a page holds: the logged rollouts, and the held-out samples."""

import collections
import json
import re
from collections.abc import Sequence
from typing import Any

from rlx.errors import explaining
from rlx.io import storage
from rlx.runs.folder import ROLLOUTS, SAMPLES, RunFolder
from rlx.runs.sweep_index import Entry
from rlx.viewer.packing import coarse_to_fine, pack

# The room on a page for each file's rows, compressed, over all runs.
MAX_BYTES = {ROLLOUTS: 24_000_000, SAMPLES: 4_000_000}
# Each run's log may be 50 MB, and a share of the room must still hold several steps.
MAX_RUNS = 48

_STEP = re.compile(rb'\{"step": (\d+),')


def pack_logs(runs: Sequence[Entry], name: str) -> dict[Entry, dict[str, Any]]:
    """Pack the file `name` of the first runs that have it, step by step. Room that one leaves goes to the next.

    Each run gets the `steps` that fit, their `packed` rows, and the number of steps `logged`, which is None if the
    file was not read.
    """
    having = [run for run in runs if run.folder.has(name)]
    empty: dict[str, Any] = {"steps": [], "packed": []}
    logs = {run: empty | {"logged": None if run in having else 0} for run in runs}
    room, chosen = MAX_BYTES[name], having[:MAX_RUNS]
    for done, run in enumerate(chosen):
        logged, packed = _pack_steps(run.folder, name, room // (len(chosen) - done))
        room -= sum(map(len, packed.values()))
        logs[run] = {"steps": list(packed), "packed": list(packed.values()), "logged": logged}
    return logs


def _pack_steps(folder: RunFolder, name: str, room: int) -> tuple[int, dict[int, str]]:
    """Count the steps in a file, and pack those that fit. Only their lines are parsed."""
    path, packed = folder.path / name, {}
    with explaining(f"cannot read {path}", OSError):
        *lines, _ = storage.read(path).split(b"\n")  # What follows the last line break is still being written.
    with explaining(f"{path} is damaged", ValueError, TypeError, KeyError, OverflowError):
        by_step = collections.defaultdict(list)
        for line in filter(bytes.strip, lines):
            by_step[int(found[1] if (found := _STEP.match(line)) else json.loads(line)["step"])].append(line)
        for step in coarse_to_fine(sorted(by_step)):
            piece = pack([_compact(line) for line in by_step[step]])
            if (room := room - len(piece)) < 0:
                break
            packed[step] = piece
    return len(by_step), dict(sorted(packed.items()))


def _compact(line: bytes) -> dict[str, Any]:
    """Parse a row, with its log-probabilities in thousandths of a nat, and without text that its tokens repeat."""
    row = json.loads(line, parse_constant=lambda _: None)
    if row.get("tokens"):
        row["logprobs"] = [None if value is None else round(1000 * value) for value in row["logprobs"]]
        if isinstance(row.get("completion"), str) and row["completion"] in "".join(row["tokens"]):
            del row["completion"]
    return row
