"""Read and write a sweep's index, sweep.json, which says what each of its run folders stands for."""

import dataclasses
import functools
import json
import os
from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

import pydantic
from etils import epath

from rlx.errors import UserError
from rlx.runs.folder import METRICS, RunFolder

FORMAT_VERSION = 1

SWEEP_CONFIG, SWEEP, RESULTS, RANKING = "sweep.yaml", "sweep.json", "results.csv", "ranking.csv"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One run, whose files are read once. Runs with the same arm and options make a point, and differ in seed."""

    folder: RunFolder
    run: str
    arm: str
    algorithm: str
    seed: int
    options: dict[str, Any]
    steps: int | None = None  # How many the sweep asks of it.
    source: str = ""  # The folder that the user named.
    in_sweep: bool = True

    @property
    def label(self) -> str:
        return " ".join([self.arm, *(f"{name}={option_text(value)}" for name, value in self.options.items())])

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.folder.read_options() | self.options

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        return self.folder.read_rows(METRICS)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        summary = self.folder.read_summary(missing_ok=True)
        # A run that ended before the sweep was given more steps is not to be ranked beside those that took them.
        if summary and self.steps is not None and self.steps != summary["steps"] and not summary.get("stopped"):
            summary["final"] = None
        return summary

    @property
    def status(self) -> Literal["finished", "diverged", "unfinished"]:
        if self.summary.get("diverged"):
            return "diverged"
        return "unfinished" if self.summary.get("final") is None else "finished"


class Index(NamedTuple):
    entries: list[Entry]
    metric: str
    minimize: bool


class _StoredRun(pydantic.BaseModel, strict=True):
    run: str
    arm: str
    algorithm: str
    seed: int
    options: dict[str, Any]
    steps: int | None = None


class _StoredIndex(pydantic.BaseModel, strict=True):
    metric: str
    minimize: bool
    runs: list[_StoredRun] = pydantic.Field(min_length=1)


def option_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(option_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def option_cells(options: dict[str, Any], names: Sequence[str], taken: Container[str]) -> dict[str, Any]:
    """Return the options `names` as a table's cells. One named like a `taken` column becomes `option/NAME`."""
    cells = {f"option/{name}" if name in taken else name: options.get(name) for name in names}
    return {name: option_text(value) if isinstance(value, list | tuple) else value for name, value in cells.items()}


def write_index(path: epath.PathLike, entries: Sequence[Entry], metric: str, minimize: bool) -> None:
    runs = [{name: getattr(entry, name) for name in _StoredRun.model_fields} for entry in entries]
    RunFolder(path).write_json(SWEEP, {"metric": metric, "minimize": minimize, "runs": runs}, FORMAT_VERSION)


def read_index(path: epath.PathLike) -> Index:
    top = RunFolder(path)
    if not top.has(SWEEP):
        raise UserError(f"{top.path} holds no sweep: it has no {SWEEP}")
    try:
        stored = _StoredIndex.model_validate(top.read_json(SWEEP, FORMAT_VERSION))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{top.path / SWEEP} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    entries = [Entry(RunFolder(top.path / run.run), **run.model_dump(), source=os.fspath(path)) for run in stored.runs]
    return Index(entries, stored.metric, stored.minimize)
