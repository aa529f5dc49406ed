"""A run folder's files. Each is replaced whole or appended to, so a kill at any moment leaves it readable."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import filelock
from etils import epath

from rlx.errors import UserError

FORMAT_VERSION = 1

CONFIG, SUMMARY, METRICS, SAMPLES = "config.yaml", "summary.json", "metrics.jsonl", "samples.jsonl"
CURVES, MODEL, CHECKPOINTS = "curves.png", "model.json", "checkpoints"
_CONTENTS = (CHECKPOINTS, SUMMARY, METRICS, SAMPLES, CURVES, MODEL, CONFIG)


class RunFolder:
    def __init__(self, path: epath.PathLike) -> None:
        self.path = epath.Path(path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_taken(self) -> bool:
        """Whether starting a run here would overwrite anything."""
        return any(self.has(name) for name in _CONTENTS)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder, and keeps other processes out of it. The system frees a dead one's claim."""
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if "://" not in str(self.path):  # Object stores have no locks.
                    held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise UserError(f"another process is training in {self.path}") from None
            except OSError as error:
                raise UserError(f"cannot make the run folder {self.path}: {error.strerror}") from error
            yield

    def clear(self) -> None:
        """Removes what a run that has no checkpoint wrote, and nothing else."""
        for name in filter(self.has, _CONTENTS):
            (self.path / name).rmtree() if name == CHECKPOINTS else (self.path / name).unlink()

    def set_aside(self) -> epath.Path:
        """Moves a run's files into a new folder inside its own."""
        aside = next(path for n in itertools.count(1) if not (path := self.path / f"earlier-{n}").exists())
        aside.mkdir()
        for name in filter(self.has, _CONTENTS):
            (self.path / name).rename(aside / name)
        return aside

    def write(self, name: str, content: str | bytes) -> None:
        draft = self.path / f".{name}.draft"
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(self.path / name)

    def read(self, name: str) -> str:
        try:
            return (self.path / name).read_bytes().decode("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"cannot read {self.path / name}: {error}") from error

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write(SUMMARY, strict_json({"format_version": FORMAT_VERSION, **summary}, indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        summary = self._parse(self.read(SUMMARY), SUMMARY)
        if summary.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {summary.get('format_version')}, "
                f"and this rlx reads version {FORMAT_VERSION}"
            )
        return summary

    def append_rows(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        with (self.path / name).open("ab") as file:
            file.write(_lines(rows).encode())

    def write_rows(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        self.write(name, _lines(rows))

    def read_rows(self, name: str) -> list[dict[str, Any]]:
        """Leaves out a last line that a kill cut short."""
        *lines, last = self.read(name).split("\n") if self.has(name) else [""]
        rows = [self._parse(line, f"{name} line {number}") for number, line in enumerate(lines, 1) if line.strip()]
        with contextlib.suppress(UserError):
            rows.append(self._parse(last, name))
        return rows

    def _parse(self, text: str, place: str) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise UserError(f"{self.path / place} is damaged: {error}") from error


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they are written as null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: finite(entry) for name, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)


def _lines(rows: Sequence[dict[str, Any]]) -> str:
    return "".join(strict_json(row) + "\n" for row in rows)
