"""Find the runs in some folders, and read their metrics or their rollouts as a table."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlx.errors import UserError
from rlx.io import storage
from rlx.runs.folder import METRICS, MODEL, ROLLOUTS, RunFolder
from rlx.runs.sweep_index import SWEEP, Entry, option_cells, read_index

if TYPE_CHECKING:
    import pandas

Folder = str | os.PathLike[str]


def results(folder: Folder | Sequence[Folder], *more: Folder | Sequence[Folder]) -> "pandas.DataFrame":
    """Return the metrics of one or more runs as a table, with a row for each step and a column for each metric.

    Each argument is a run, a sweep, a folder that directly holds runs, or a list of those. The `run` column is the
    name of the run's folder, or its path if two of the folders share a name. A sweep adds `arm`, `seed` and each swept
    option, which is named `option/NAME` where a metric has its name.
    """
    runs = find_runs([folder, *more])
    return _table(runs, [run.rows for run in runs])


def rollouts(folder: Folder | Sequence[Folder], *more: Folder | Sequence[Folder]) -> "pandas.DataFrame":
    """Return the completions that one or more runs logged in training, as a table with a row for each.

    It takes what `results` takes, and names the runs in the same way. The columns are those of rollouts.jsonl, such as
    `step`, `group`, `prompt`, `completion`, `reward`, `advantage` and `rewards/NAME`.
    """
    runs = find_runs([folder, *more])
    if not any(run.folder.has(ROLLOUTS) for run in runs):
        raise UserError(f"{runs[0].source} has no {ROLLOUTS}: online RL writes one, unless --log-rollouts is 0")
    return _table(runs, [run.folder.read_rows(ROLLOUTS) for run in runs])


def _table(runs: Sequence[Entry], rows_by_run: Sequence[list[dict[str, Any]]]) -> "pandas.DataFrame":
    import pandas

    has_sweep, has_namesakes = any(run.in_sweep for run in runs), len({run.run for run in runs}) < len(runs)
    swept = list(dict.fromkeys(name for run in runs for name in run.options))
    taken = {"run", "arm", "seed", *(name for rows in rows_by_run for row in rows for name in row)}
    table: list[dict[str, Any]] = []
    for run, rows in zip(runs, rows_by_run, strict=True):
        identity: dict[str, Any] = {"run": str(run.folder.path) if has_namesakes else run.run}
        if has_sweep:
            identity |= {"arm": run.arm, "seed": run.seed, **option_cells(run.options, swept, taken)}
        table += [identity | row for row in rows]
    return pandas.DataFrame(table, columns=None if table else [*identity, "step"])


def find_runs(folders: Sequence[Folder | Sequence[Folder]]) -> list[Entry]:
    """Return the runs in some runs, sweeps and folders of runs. A run that is named twice comes once."""
    runs: dict[Any, Entry] = {}
    for source in folder_paths(folders):
        for run in _runs_in(source):
            runs.setdefault(storage.absolute(run.folder.path), run)
    return list(runs.values())


def folder_paths(folders: Sequence[Folder | Sequence[Folder]]) -> list[str]:
    """Flatten paths and lists of paths into one list."""
    paths = [path for given in folders for path in one_or_many(given)]
    if not paths:
        raise UserError("name a run, a sweep or a folder of runs")
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"expected the path of a run or a sweep, not {type(path).__name__}")
    return list(map(os.fspath, paths))


def one_or_many(given: Any) -> list[Any]:
    """Return the items of any iterable but a text or a path, or else a list of the value alone."""
    return [given] if isinstance(given, str | os.PathLike) or not hasattr(given, "__iter__") else list(given)


def _runs_in(source: str) -> list[Entry]:
    top = RunFolder(source)
    if top.path.is_dir():
        if top.has(SWEEP):
            return read_index(source).entries
        folders = [top] if top.has(METRICS) else map(RunFolder, sorted(top.path.iterdir()))
        if runs := [_lone_run(folder, source) for folder in folders if folder.path.is_dir() and folder.has(METRICS)]:
            return runs
        if top.has(MODEL):
            raise UserError(f"{top.path} holds a model but has no metrics: `trainer.save`, for one, records none")
    raise UserError(f"{top.path} holds no run")


def _lone_run(folder: RunFolder, source: str) -> Entry:
    """Describe a run outside a sweep, which is an arm of its own."""
    name, config = storage.absolute(folder.path).name, folder.read_options()
    algorithm, seed = config.get("algorithm", ""), config.get("seed", 0)
    return Entry(folder, name, name, algorithm, seed, options={}, source=source, in_sweep=False)
