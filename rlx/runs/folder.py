"""Read and write a run's files. Each is replaced whole or appended to, so a kill leaves it readable."""

import contextlib
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from etils import epath

from rlx.config.files import read_config
from rlx.errors import UserError, explaining
from rlx.io import storage

FORMAT_VERSION = 1

CONFIG, SUMMARY, METRICS, SAMPLES = "config.yaml", "summary.json", "metrics.jsonl", "samples.jsonl"
CURVES, MODEL, CHECKPOINTS = "curves.png", "model.json", "checkpoints"
TENSORBOARD, WANDB, PROFILE, REFIT_LABELS = "tensorboard", "wandb", "profile", "refit-labels.jsonl"
PROMPTS, CODE, ROLLOUTS = "prompts.npz", "user-code", "rollouts.jsonl"
_RESULTS = (SUMMARY, METRICS, SAMPLES, ROLLOUTS, CURVES, MODEL, TENSORBOARD, WANDB, PROFILE, REFIT_LABELS)
# In the order of removal: while anything is left, the config shows that the folder is a run.
_CONTENTS = (CHECKPOINTS, *_RESULTS, PROMPTS, CODE, CONFIG)


class RunFolder:
    """A run's folder. In a bucket, what is appended waits here until `flush`, or until another file is written."""

    def __init__(self, path: epath.PathLike) -> None:
        self.path = storage.locate(path)
        self._unsent: dict[str, bytearray] = {}  # Whole files, so that sending one again cannot double a row.

    def has(self, name: str) -> bool:
        return name in self._unsent or storage.exists(self.path / name)

    def is_taken(self) -> bool:
        """Tell whether starting a run here would overwrite anything."""
        return any(self.has(name) for name in _CONTENTS)

    def claim(self) -> Any:
        """Create the folder, and keep other processes out of it until the returned context exits."""
        with explaining(f"cannot make the run folder {self.path}", OSError):
            return storage.lock(self.path / ".lock", busy=f"another process is training in {self.path}")

    def clear(self) -> None:
        """Remove what a run that has no checkpoint wrote, and nothing else."""
        self._unsent.clear()
        for name in filter(self.has, _CONTENTS):
            storage.remove(self.path / name)

    def set_aside(self) -> epath.Path:
        """Move a run's files into a new folder inside its own, and return that folder."""
        self.flush()
        aside = self.path / next(name for n in itertools.count(1) if not self.has(name := f"earlier-{n}"))
        if storage.in_bucket(self.path):
            for name in storage.files_under(self.path):
                if name.partition("/")[0] in _CONTENTS:
                    storage.write(aside / name, storage.read(self.path / name))
            self.clear()
        else:
            aside.mkdir()
            for name in filter(self.has, _CONTENTS):
                (self.path / name).rename(aside / name)
        return aside

    def write(self, name: str, content: str | bytes) -> None:
        self._unsent.pop(name, None)
        self.flush()  # No file is ever ahead of what was appended before it.
        storage.write(self.path / name, content.encode() if isinstance(content, str) else content)

    def append(self, name: str, content: bytes) -> None:
        path = self.path / name
        if not storage.in_bucket(path):
            with path.open("ab") as file:
                file.write(content)
        elif content:
            if name not in self._unsent:
                self._unsent[name] = bytearray(storage.read(path) if storage.exists(path) else b"")
            self._unsent[name] += content

    def flush(self) -> None:
        """Send what was appended, so that a kill no longer loses it."""
        for name in list(self._unsent):
            storage.write(self.path / name, bytes(self._unsent[name]))
            del self._unsent[name]

    def read(self, name: str) -> str:
        with explaining(f"cannot read {self.path / name}", OSError, UnicodeDecodeError):
            return (self._unsent.get(name) or storage.read(self.path / name)).decode("utf-8-sig")

    def read_options(self) -> dict[str, Any]:
        """Read the options that label a run in a table or a plot. Metrics are often copied without them."""
        return read_config(self.path / CONFIG, is_stored=True) if self.has(CONFIG) else {}

    def read_model(self) -> dict[str, Any]:
        """Read the architecture in model.json. It is empty for a run that has none."""
        architecture = self._parse(self.read(MODEL), MODEL).get("architecture") if self.has(MODEL) else {}
        if not isinstance(architecture, dict):
            raise UserError(f"{self.path / MODEL} is damaged: it has no architecture")
        return architecture

    def write_json(self, name: str, content: dict[str, Any], version: int) -> None:
        self.write(name, strict_json({"format_version": version, **content}, indent=2) + "\n")

    def read_json(self, name: str, version: int) -> dict[str, Any]:
        content = self._parse(self.read(name), name)
        if (found := content.get("format_version")) != version:
            raise UserError(f"{self.path / name} has format version {found}, and this rlx reads version {version}")
        return content

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write_json(SUMMARY, summary, FORMAT_VERSION)

    def read_summary(self, missing_ok: bool = False) -> dict[str, Any]:
        return {} if missing_ok and not self.has(SUMMARY) else self.read_json(SUMMARY, FORMAT_VERSION)

    def append_rows(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        self.append(name, as_lines(rows).encode())

    def write_rows(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        self.write(name, as_lines(rows))

    def read_rows(self, name: str) -> list[dict[str, Any]]:
        """Read a JSONL file, without a last line that a kill cut short."""
        *lines, last = self.read(name).split("\n") if self.has(name) else [""]
        rows = [self._parse(line, f"{name} line {number}") for number, line in enumerate(lines, 1) if line.strip()]
        with contextlib.suppress(UserError):
            rows.append(self._parse(last, name))
        return rows

    def _parse(self, text: str, place: str) -> dict[str, Any]:
        with explaining(f"{self.path / place} is damaged", ValueError, TypeError):
            return dict(json.loads(text))


class WatchedFolder(RunFolder):
    """The run folder of every process but the writer: they read it, and their writes go nowhere."""

    def _ignore(self, *_: Any, **__: Any) -> Any:
        return None

    clear = write = append = _ignore


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return valid JSON, in which NaN and infinity are written as null, and other objects as text."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: finite(entry) for name, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    def plain(item: Any) -> Any:  # A task's rows may hold any object.
        return finite(item.tolist()) if hasattr(item, "tolist") else str(item)

    return json.dumps(finite(value), indent=indent, allow_nan=False, skipkeys=True, default=plain)


def as_lines(rows: Sequence[dict[str, Any]]) -> str:
    return "".join(strict_json(row) + "\n" for row in rows)
