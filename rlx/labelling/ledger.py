"""A JSONL file that grows a row at a time, and can be carried on after any stop.

Items are numbered and come in order. Each row has its number. NAME.progress has the settings that fix the numbering,
and then the numbers of the items that were dealt with and gave no row.
"""

import collections
import contextlib
import dataclasses
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from rlx.errors import Interrupted, RunFailed, UserError
from rlx.runs.folder import as_lines

NUMBER = "rlx_id"

_SECONDS_BETWEEN_SYNCS = 1


@dataclasses.dataclass(frozen=True)
class Written:
    """A file of `rows` rows, which can be given as `data`. `counts` are of this call, and not of those it resumed."""

    path: Path
    rows: int
    counts: Mapping[str, int]

    def __fspath__(self) -> str:
        return str(self.path)


class Ledger:
    def __init__(self, path: Path, file: IO[bytes], progress: IO[bytes], settings: Mapping[str, Any]) -> None:
        self.path, self.counts, self._file, self._progress = path, collections.Counter[str](), file, progress
        self._synced = 0.0
        lines = _read(progress)
        saved, skipped = lines[0] if lines else None, lines[1:]
        if saved is None:
            if os.fstat(file.fileno()).st_size:
                raise UserError(f"{path} cannot be resumed, since {progress.name} is empty")
            self._append(progress, settings)
        elif changed := [name for name, x in json.loads(_line(settings)).items() if saved.get(name) != x]:
            raise UserError(f"{path} was begun with another {changed[0]}: resume it as it was, or give a new --out")
        rows = _read(file)
        self.rows, self.next = len(rows), max((row.get(NUMBER, -1) for row in (*rows, *skipped)), default=-1) + 1

    def add(self, number: int, row: Mapping[str, Any]) -> None:
        self._append(self._file, {**row, NUMBER: number})
        self.rows, self.next = self.rows + 1, number + 1
        self.counts["new rows"] += 1

    def skip(self, number: int, reason: str) -> None:
        self._append(self._progress, {NUMBER: number})
        self.next = number + 1
        self.counts[reason] += 1

    @property
    def written(self) -> Written:
        return Written(self.path, self.rows, dict(+self.counts))

    def finish(self, failure: str) -> Written:
        """Return what was written. If the file has no row, raise `failure` with the counts that say why."""
        if not self.rows:
            raise UserError(f"{failure}: {', '.join(f'{n} {what}' for what, n in self.written.counts.items())}")
        return self.written

    def _append(self, file: IO[bytes], row: Mapping[str, Any]) -> None:
        """Write a row unbuffered, so that a kill loses nothing. A power cut may lose a second's rows."""
        line = _line(row)
        try:
            while line:
                line = line[file.write(line) :]
            if time.monotonic() > self._synced + _SECONDS_BETWEEN_SYNCS:
                os.fsync(file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            raise RunFailed(f"cannot write {file.name}: {error.strerror}. --resume carries on") from error


def check_out(out: str, resume: bool) -> Path:
    """Check that `out` may be written or resumed. Call it before any slow work."""
    path = Path(out).expanduser()
    if "://" in out or path.suffix != ".jsonl":
        raise UserError(f"--out must be a local file whose name ends in .jsonl, not {out}")
    if os.path.lexists(path) and not _progress_path(path).exists():
        raise UserError(f"{out} exists, and has no {_progress_path(path).name} to resume from: give a new --out")
    if os.path.lexists(path) and not resume:
        raise UserError(f"{out} exists: carry it on with --resume, or give a new --out")
    return path


@contextlib.contextmanager
def open_ledger(out: str, resume: bool, settings: Mapping[str, Any]) -> Iterator[Ledger]:
    """Open and lock `out`. `settings` are named as the user knows them. If nothing was dealt with, no file is left."""
    path = check_out(out, resume)
    with contextlib.ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            progress = held.enter_context(_progress_path(path).open("a+b", buffering=0))
            fcntl.flock(progress, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not check_out(out, resume).exists():
                progress.truncate(0)  # It is left from a file that was deleted.
            file = held.enter_context(path.open("a+b", buffering=0))
        except BlockingIOError:
            raise UserError(f"another process is writing {out}") from None
        except OSError as error:
            raise UserError(f"cannot write {out}: {error.strerror}") from error
        ledger = Ledger(path, file, progress, settings)
        try:
            yield ledger
        except (UserError, KeyboardInterrupt) as stop:
            if not ledger.next:
                raise
            kept = f"{out} keeps its {ledger.rows} rows, and --resume carries on"
            if isinstance(stop, UserError):
                raise UserError(f"{stop}\n{kept}") from stop.__cause__
            raise Interrupted(f"{str(stop) or 'interrupted'}: {kept}", getattr(stop, "signal_number", 2)) from None
        finally:
            if not ledger.next and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
                _progress_path(path).unlink(missing_ok=True)


def _progress_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.progress")


def _line(row: Mapping[str, Any]) -> bytes:
    """Encode a row as a line. A column that JSON has no form for, such as a date, becomes text."""
    return as_lines([dict(row)]).encode()


def _read(file: IO[bytes]) -> list[dict[str, Any]]:
    """Read the rows, and take off a last line that a kill cut short."""
    file.seek(0)
    content = file.read()
    rows: list[dict[str, Any]] = []
    lines = content.split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else None
            if row is not None and not (isinstance(row, dict) and isinstance(row.get(NUMBER, 0), int)):
                raise ValueError
        except ValueError:
            if number < len(lines):
                raise UserError(f"{file.name} line {number} is damaged: mend or delete that line") from None
            file.truncate(len(content) - len(line))
            return rows
        rows += [] if row is None else [row]
    if lines[-1]:
        file.write(b"\n")
    return rows
