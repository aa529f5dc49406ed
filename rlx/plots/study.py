"""Prepare the numbers behind a figure: which runs share a line, what it is called, and its mean over seeds."""

import collections
import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from rlx import statistics
from rlx.errors import UserError, suggestion
from rlx.io import storage
from rlx.runs.folder import RunFolder
from rlx.runs.record import LOWER_IS_BETTER
from rlx.runs.results import Folder, find_runs, folder_paths
from rlx.runs.sweep_index import SWEEP, Entry, option_text, read_index

HELD_OUT = "eval/"
X_COLUMNS = {"step": "step", "tokens": "sampled_tokens", "time": "step_time"}

Labels = Sequence[str] | Mapping[str, str]


class Series(NamedTuple):
    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True)
class Line:
    """The runs that share a line. `setting` is the arm and the options that tell it from the other lines."""

    name: str
    runs: list[Entry]
    setting: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Study:
    """The runs in some folders, and the held-out metric that the first sweep among them was judged by."""

    sources: list[str]
    runs: list[Entry]
    metric: str
    minimize: bool

    @classmethod
    def read(cls, folders: Sequence[Folder | Sequence[Folder]]) -> "Study":
        sources = folder_paths(folders)
        runs = find_runs(sources)
        if index := next((read_index(source) for source in sources if RunFolder(source).has(SWEEP)), None):
            return cls(sources, runs, HELD_OUT + index.metric, index.minimize)
        score = next((run.summary for run in runs if run.summary), {}).get("score", "pass@1")
        return cls(sources, runs, HELD_OUT + score, score in LOWER_IS_BETTER)

    def find_metric(self, name: str) -> str:
        """Return the metric's column. A plain name is the training metric if there is one, or else the held-out one."""
        results = (run.summary.get(end) or {} for run in self.runs for end in ("start", "final"))
        known = {HELD_OUT + result for each in results for result in each}
        known |= {column for run in self.runs for row in run.rows for column in row} - {"step"}
        for column in (name, HELD_OUT + name):
            # Runs that diverged before their first evaluation have not even the default.
            if column in known or (column == self.metric and not any(other.startswith(HELD_OUT) for other in known)):
                return column
        hint = suggestion(name, sorted(known | {other.removeprefix(HELD_OUT) for other in known}))
        raise UserError(f"no run has the metric {name}{hint or ': they have ' + (', '.join(sorted(known)) or 'none')}")

    def find_option(self, name: str) -> str:
        swept = sorted({option for run in self.runs for option in run.options})
        varied = [*swept, *(option for option in _differing(self.runs) if option not in swept)]
        option = name.lstrip("-").replace("-", "_")
        if option not in varied:
            hint = suggestion(option, varied) or f": they differ in {', '.join(varied) or 'no option but the seed'}"
            raise UserError(f"the runs do not differ in {name}{hint}")
        return option

    def lines(self, over: Sequence[str] = (), labels: Labels | None = None) -> list[Line]:
        """Return a line for each setting of the options that are not in `over`. Lines with one label are merged."""
        lines = _with_distinct_names(self._grouped(over))
        names = [line.name for line in lines]
        if isinstance(labels, Mapping):
            for name in labels:
                if name not in names:
                    raise UserError(f"no line is called {name}{suggestion(name, names) or ': ' + ', '.join(names)}")
            names = [labels.get(name, name) for name in names]
        elif labels is not None and len(labels) == len(self.sources):
            return self._by_folder(over, dict(zip(self.sources, labels, strict=True)))
        elif labels is not None:
            if len(labels) != len(lines):
                raise UserError(
                    f"got {len(labels)} labels: give one for each folder ({len(self.sources)}) "
                    f"or one for each line ({len(lines)}: {', '.join(names)})"
                )
            names = list(labels)
        return _merged(dataclasses.replace(line, name=name) for line, name in zip(lines, names, strict=True))

    def _by_folder(self, over: Sequence[str], labels: Mapping[str, str]) -> list[Line]:
        lines = []
        for source, runs in _groups(self.runs, lambda run: run.source).items():
            inside = _with_distinct_names(dataclasses.replace(self, runs=runs)._grouped(over))
            for line in inside:
                name = labels[source] if len(inside) == 1 else f"{labels[source]}: {line.name}"
                lines.append(Line(name, line.runs, {"label": labels[source], **line.setting}))
        return _merged(lines)

    def _grouped(self, over: Sequence[str]) -> list[Line]:
        seen: collections.Counter[str] = collections.Counter()

        def key(run: Entry) -> str:
            if run.in_sweep:
                return comparable([run.source, run.arm, _without(run.options, over)])
            shared = _without(run.config, [*over, "seed"]) or str(run.folder.path)
            # A repeat of a seed is no new seed. It is likelier a run from after a change to the code.
            seen[whole := comparable([run.config, run.summary.get("user_code") or {}])] += 1
            return comparable([shared, run.summary.get("user_code") or {}, seen[whole]])

        lone = _groups([run for run in self.runs if not run.in_sweep], lambda run: run.algorithm)
        lines = []
        for runs in _groups(self.runs, key).values():
            first = runs[0]
            if first.in_sweep:
                arm, options, name = first.arm, first.options, None
            else:
                differing = _differing(lone[first.algorithm])
                arm, name = first.algorithm, _folder_name(runs)
                options = {option: value for option, value in first.config.items() if option in differing}
            setting = {option: f"{option}={option_text(value)}" for option, value in _without(options, over).items()}
            lines.append(Line(name or " ".join([arm, *setting.values()]), runs, {"": arm, **setting}))
        return lines


def read_series(run: Entry, metric: str, x: str = "step", window: int = 1) -> Series:
    """Return a run's finite values of a metric, each the mean of `window` steps."""
    found = {row["step"]: row.get(metric) for row in run.rows}
    if metric.startswith(HELD_OUT):
        for end, step in (("start", run.summary.get("start_step", 0)), ("final", run.summary.get("steps"))):
            if run.summary.get(end):
                found[step] = run.summary[end].get(metric.removeprefix(HELD_OUT))
    return smoothed(found, window, lambda steps: steps if x == "step" else _spent(run, x, steps))


def smoothed(by_step: Mapping[int, Any], window: int, to_x: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Series:
    """Average the finite values over spans of `window` steps. `to_x` turns steps into places on the x axis."""
    steps = np.array(sorted(by_step), int)
    values = np.array([by_step[step] for step in steps], float)
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    _, span, sizes = np.unique((steps - 1) // window, return_inverse=True, return_counts=True)
    return Series(*(np.bincount(span, column) / sizes for column in (to_x(steps), values)))


def mean_curve(seeds: Sequence[Series]) -> tuple[np.ndarray, statistics.Interval]:
    """Average over the range that every seed covers. Each is interpolated linearly between its own measurements."""
    first, last = max(seed.x[0] for seed in seeds), min(seed.x[-1] for seed in seeds)
    x = np.unique(np.concatenate([seed.x for seed in seeds]))
    x = x[(first <= x) & (x <= last)]
    return x, statistics.mean([np.interp(x, *seed) for seed in seeds])


def final_mean(runs: Sequence[Entry], metric: str) -> tuple[int, statistics.Interval]:
    """Count the runs that finished with a value of the metric, and average those values."""
    values = [value for run in runs if run.status == "finished" and np.isfinite(value := _final_value(run, metric))]
    return len(values), statistics.mean(values or [np.nan])


def start_mean(runs: Sequence[Entry], metric: str) -> float:
    """Average a held-out metric before any RL. A fork that was first evaluated later has no such value."""
    starts = [run.summary.get("start") or {} for run in runs if not run.summary.get("start_step")]
    values = np.array([start.get(metric.removeprefix(HELD_OUT)) for start in starts], float)
    return float(values[np.isfinite(values)].mean()) if np.isfinite(values).any() else np.nan


def _final_value(run: Entry, metric: str) -> float:
    """Return a finished run's last value. A training metric is noisy, so it is averaged over the last tenth."""
    if metric.startswith(HELD_OUT):
        return float(np.array(run.summary["final"].get(metric.removeprefix(HELD_OUT)), float))
    steps, values = read_series(run, metric)
    last = values[steps > 0.9 * run.summary["steps"]]
    return float(last.mean()) if last.size else np.nan


def _spent(run: Entry, x: str, steps: np.ndarray) -> np.ndarray:
    """Return the tokens or seconds used by the end of each of `steps`."""
    costs = {0: 0} | {row["step"]: row.get(X_COLUMNS[x]) for row in run.rows}
    if None in costs.values() or not set(steps) <= set(costs):
        raise UserError(f"cannot plot against {x}: {run.folder.path} lacks {X_COLUMNS[x]} for some steps")
    totals = dict(zip(costs, np.cumsum(list(costs.values())), strict=True))
    return np.array([totals[step] for step in steps], float)


def _folder_name(runs: Sequence[Entry]) -> str | None:
    """Name the folders without their seeds: `a` for `a-seed0` and `a-seed1`, or for `a/0` and `a/1`."""
    if len(runs) == 1:
        return runs[0].run
    stems = {re.sub(rf"[-_ /]*(seed|(?<![a-z])s)?[-_= ]*{run.seed}$", "", _place(run)) for run in runs}
    return epath.Path(stems.pop()).name if len(stems) == 1 else None


def _with_distinct_names(lines: list[Line]) -> list[Line]:
    """Add the folder's name to each line that shares its name with another."""
    namesakes = _groups(lines, lambda line: line.name)
    distinct = []
    for line in lines:
        places = [_place(other.runs[0]).split("/") for other in namesakes[line.name]]
        shared = next((depth for depth, parts in enumerate(zip(*places, strict=False)) if len(set(parts)) > 1), -1)
        place = "/".join(_place(line.runs[0]).split("/")[shared:])
        name = place if place.endswith(f"/{line.name}") else f"{place}: {line.name}"
        distinct.append(Line(name, line.runs, {"folder": place, **line.setting}) if len(places) > 1 else line)
    return distinct


def _merged(lines: Iterable[Line]) -> list[Line]:
    return [
        Line(name, [run for line in same for run in line.runs], same[0].setting)
        for name, same in _groups(lines, lambda line: line.name).items()
    ]


def _differing(runs: Sequence[Entry]) -> list[str]:
    options = dict.fromkeys(option for run in runs for option in run.config if option != "seed")
    return [o for o in options if len({comparable(run.config[o]) for run in runs if o in run.config}) > 1]


def _groups(items: Iterable[Any], key: Callable[[Any], str]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _place(run: Entry) -> str:
    return str(storage.absolute(run.source if run.in_sweep else run.folder.path))


def _without(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def comparable(value: Any) -> str:
    """Return a text that is the same for equal options. A default of 5 comes back from a config as 5.0."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_int=float), sort_keys=True)
