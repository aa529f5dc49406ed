"""The file of `rlx eval --out`, which has a line for each completion, comparison or episode."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from rlx.data.rows import PROBLEM
from rlx.errors import UserError, explaining
from rlx.io import storage
from rlx.parallel import hosts
from rlx.runs.folder import strict_json


def check_table(out: epath.PathLike | None) -> None:
    """Try writing `out`, so that a bad path is known before the slow work."""
    if out is not None:
        write_table(out, [])
        hosts.on_writer(lambda: storage.remove(storage.locate(out)))


def write_table(out: epath.PathLike | None, lines: Sequence[Mapping[str, Any]]) -> None:
    """Write a new JSONL file. The columns of a line's `row` follow its own, unless it has their names."""

    def write(path: epath.Path) -> None:
        if path.suffix != ".jsonl":
            raise UserError(f"--out must be a file whose name ends in .jsonl, not {out}")
        with explaining(f"cannot write {out}", OSError):
            if storage.exists(path):
                raise UserError(f"{out} already exists: give a new --out")
            storage.write(path, "".join(strict_json(_flat(line)) + "\n" for line in lines).encode())

    if out is not None:
        hosts.on_writer(lambda: write(storage.locate(out)))


def _flat(line: Mapping[str, Any]) -> Any:
    own = {name: x for name, x in line.items() if name != "row"}
    return own | {name: x for name, x in line.get("row", {}).items() if name not in (*own, PROBLEM)}
