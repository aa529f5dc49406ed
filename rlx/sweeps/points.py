"""Check what a sweep asks for, and expand it into the points to train."""

import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rlx.api import layers, provenance
from rlx.api.catalog import ALGORITHMS
from rlx.api.setup import Schemas, TrainOptions, find_schemas
from rlx.config import user_code
from rlx.config.schema import Count, Options, Size, Text, flag, merged, parse_one
from rlx.errors import UserError, suggestion
from rlx.io.credentials import holds_credential
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import CONFIG, RunFolder
from rlx.runs.forks import has_origin
from rlx.runs.stored import read_stored
from rlx.runs.sweep_index import SWEEP, option_text, read_index

MAX_RUNS = 10_000
TABLES = ("grid", "random")

_ARM_NAME = re.compile(r"\w[\w.+-]{0,39}")
_MAX_FOLDER_NAME_LENGTH = 120


class SweepOptions(Options):
    seeds: Size = 3
    """The number of runs of each point. Their seeds count up from --seed."""
    grid: Any = None
    random: Any = None
    trials: Size | None = None
    """The number of draws from the --random ranges. Each is tried with every combination of --grid."""
    metric: Text | None = None
    """The final held-out result by which points are ranked. Default: the one that chooses a run's best step."""
    minimize: bool | None = None
    """Whether lower values of --metric are better. Default: true for loss, and false for any other metric."""
    retest_seeds: Count = 0
    """Rerun each arm's best point on the test prompts, with this many fresh seeds."""
    runs_per_batch: Size | None = None
    """The most runs that train side by side. It changes only memory and speed. Default: as many as fit."""
    submit: Literal["none", "slurm", "local"] = "none"
    """Hand each batch to submitit as a job. `local` starts them all at once on this machine."""
    resources: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Point:
    arm: str
    algorithm: Any
    fixed: dict[str, Any]
    swept: dict[str, Any]
    shown: dict[str, Any] = dataclasses.field(default_factory=dict)  # `swept`, as tables and legends give it.

    @property
    def options(self) -> dict[str, Any]:
        return self.fixed | self.swept

    @property
    def recorded(self) -> dict[str, Any]:
        return {name: provenance.recorded(name, value) for name, value in self.swept.items()}

    def folder_name(self, seed: int) -> str:
        """Name a run's folder from the point alone, so that a sweep resumed with more points finds its old runs."""
        wanted = "-".join([self.arm, *(f"{name}={option_text(x)}" for name, x in sorted(self.recorded.items()))])
        without_folders = re.sub(r"(?<=[=\[,])/[^=,]*/", "", wanted)
        name = re.sub(r"[^\w.+=-]+", "_", without_folders, flags=re.ASCII)[:_MAX_FOLDER_NAME_LENGTH]
        # Some file systems ignore case.
        tag = "" if name.lower() == wanted else f"-{hashlib.sha256(wanted.encode()).hexdigest()[:6]}"
        return f"{name}{tag}-seed={seed}"


def parse_arms(algorithms: Any) -> dict[str, dict[str, Any]]:
    """Return each arm's `algorithm` and its own options, by name. An arm with no name takes its algorithm's."""
    if isinstance(algorithms, Mapping):
        pairs = list(algorithms.items())
    else:
        listed = algorithms if isinstance(algorithms, list | tuple) else [algorithms]
        pairs = [(default_name(x.get("algorithm", "") if isinstance(x, Mapping) else x), x) for x in listed]
    arms: dict[str, dict[str, Any]] = {}
    for name, arm in pairs:
        if not isinstance(name, str) or not _ARM_NAME.fullmatch(name):
            raise UserError(f"{name!r} cannot name an arm: use up to 40 letters, digits and the signs _ . + -")
        if name in arms:
            raise UserError(f"two arms are called {name}: give each a name of its own")
        arms[name] = {"algorithm": name} | (underscored(arm) if isinstance(arm, Mapping) else {"algorithm": arm})
        if "seed" in arms[name]:
            raise UserError(f"the arm {name} has a seed, and arms are compared on the same seeds: give --seed to all")
    return arms


def default_name(algorithm: Any) -> str:
    return user_code.recorded(algorithm, ALGORITHMS).rpartition(":")[2].strip("<>")


def underscored(options: Mapping[Any, Any]) -> dict[str, Any]:
    """Spell option names with underscores. In a key of the form ARM:OPTION, the arm's name stays as it is."""
    parts = (str(key).lstrip("-").rpartition(":") for key in options)
    return {
        arm + colon + name.replace("-", "_"): x for (arm, colon, name), x in zip(parts, options.values(), strict=True)
    }


def first_seed(options: Mapping[str, Any]) -> int:
    return parse_one(TrainOptions, "seed", options.get("seed", 0))


def expand_points(
    arms: Mapping[str, Mapping[str, Any]],
    sweep: SweepOptions,
    options: Mapping[str, Any],
    folder: RunFolder,
) -> list[Point]:
    """List every arm's points. An arm's own grid and ranges add to the sweep's, and replace them option by option."""
    points = []
    for name, arm in arms.items():
        try:
            points += _points_of_arm(name, arm, sweep, options, folder)
        except UserError as error:
            raise UserError(f"in the arm {name}: {error}" if len(arms) > 1 else str(error)) from error
    return points


def with_earlier_defaults(points: Sequence[Point], sweep: RunFolder, seed: int) -> list[Point]:
    """Give runs that join a sweep the defaults that its earlier runs had, whichever release made those."""
    training_options = TrainOptions.model_fields.keys() - {"task", "data", "model", "checkpoint", "fork"}
    keys = [
        str([x.arm, {name: value for name, value in x.recorded.items() if name not in training_options}])
        for x in points
    ]
    earlier: dict[str, dict[str, Any]] = {}
    for point, key in zip(points, keys, strict=True):
        run = RunFolder(sweep.path / point.folder_name(seed))
        if key not in earlier and run.has(CONFIG) and Checkpoints(run).steps():
            config = read_stored(run.path / CONFIG)
            names = ("steps",) if "env" in config else ("max_new_tokens", "checkpoint")
            earlier[key] = merged({name: config.get(name) for name in (*names, *layers.own_options(point.algorithm))})

    def pinned(point: Point, defaults: dict[str, Any]) -> Point:
        is_moving = "checkpoint" in defaults and point.fixed.get("checkpoint") in ("last", "best")
        fixed = {name: x for name, x in point.fixed.items() if not (is_moving and name == "checkpoint")}
        return dataclasses.replace(point, fixed=defaults | fixed)

    return [pinned(point, earlier.get(key, {})) for point, key in zip(points, keys, strict=True)]


def _schemas(arm: str, algorithm: Any, options: Mapping[str, Any], sweep: RunFolder) -> Schemas:
    """Find which options a point has. Where a fork's parent is gone, a run that the arm has begun stands for it."""
    names = ("task", "data", "model", "env")
    problem = {name: options[name] for name in (*names, "fork") if name in options}
    if "fork" in problem and sweep.has(SWEEP) and not has_origin(problem["fork"]):
        for run in (x.folder for x in read_index(sweep.path).entries if x.arm == arm and x.folder.has(CONFIG)):
            stored = read_stored(run.path / CONFIG)
            return find_schemas(algorithm, layers.override({name: stored.get(name) for name in names}, problem))
    return find_schemas(algorithm, layers.gather_options(algorithm, problem))


def _points_of_arm(
    name: str, arm: Mapping[str, Any], sweep: SweepOptions, options: Mapping[str, Any], folder: RunFolder
) -> list[Point]:
    own = {key: value for key, value in arm.items() if key not in ("algorithm", *TABLES)}
    grid, ranges = merge_tables(dict(sweep), arm).values()
    if twice := (grid.keys() & ranges.keys()) | (own.keys() & {*grid, *ranges}):
        raise UserError(f"{flag(min(twice))} is given in two ways: fix it, or give it a grid, or a range")
    if ranges and not sweep.trials:
        raise UserError("--random needs --trials, the number of points to draw")
    count = math.prod(map(len, grid.values())) * (sweep.trials or 1 if ranges else 1)
    if count * sweep.seeds > MAX_RUNS:
        raise UserError(f"that is {count * sweep.seeds:,} runs, and an arm may have {MAX_RUNS:,}")

    fixed = {key: value for key, value in {**options, **own}.items() if key not in {*grid, *ranges}}
    points = []
    for values in itertools.product(*grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        known = _schemas(name, arm["algorithm"], fixed | chosen, folder)
        chosen = {key: _checked(key, value, known) for key, value in chosen.items()}
        draws = {key: _draws(key, bounds, known, sweep.trials or 0, options) for key, bounds in ranges.items()}
        trials = dict.fromkeys(zip(*draws.values(), strict=True)) or [()]  # Whole numbers may come up twice.
        points += [Point(name, arm["algorithm"], fixed, chosen | dict(zip(draws, t, strict=True))) for t in trials]
    names = [point.folder_name(0) for point in points]
    if len(set(names)) < len(names):
        twin = next(point for point, each in zip(points, names, strict=True) if names.count(each) > 1)
        raise UserError(f"the grid holds {twin.recorded} twice. Objects with one name need an arm each")
    return _with_short_paths(points)


def _with_short_paths(points: Sequence[Point]) -> list[Point]:
    """Fill in `shown`, without the folders that all the swept paths share."""
    values = [value for point in points for value in point.recorded.values()]
    paths = [x for value in values for x in (value if isinstance(value, list) else [value]) if _is_path(x)]
    prefix = os.path.commonpath([path.rpartition("/")[0] for path in paths] or ["/"]) + "/"

    def short(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(short, value))
        return value.removeprefix(prefix) if _is_path(value) else value

    return [dataclasses.replace(point, shown={k: short(x) for k, x in point.recorded.items()}) for point in points]


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("/") and "/" in value[1:]


def swept_options(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options to which a layer gives a grid or a range, with those values."""
    return {name: values for kind in TABLES for name, values in _parse_table(kind, layer.get(kind)).items()}


def merge_tables(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the `grid` and `random` of two layers. An option that `upper` fixes or sweeps leaves `lower`'s tables."""
    replaced = {*merged(upper), *swept_options(upper)} - {"algorithm", *TABLES}
    tables = {}
    for kind in TABLES:
        kept = {name: x for name, x in _parse_table(kind, lower.get(kind)).items() if name not in replaced}
        tables[kind] = kept | _parse_table(kind, upper.get(kind))
    return tables


def _parse_table(kind: str, given: Any) -> dict[str, Sequence[Any]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not given:
        raise UserError(f"--{kind} is empty, or is not a table of options and their values")
    table = {k: x.tolist() if isinstance(x, np.ndarray) else x for k, x in underscored(given).items()}
    for key, values in table.items():
        if key == "seed":
            raise UserError("seeds are not swept as options are: give --seeds N, and --seed for the first")
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise UserError(f"--{kind} {key} needs a list of one or more values, not {values!r:.60}")
        if holds_credential(key.rpartition(":")[2], values):
            raise UserError(f"--{kind} {key} holds a credential, and swept values name the runs' folders")
    return table


def _checked(name: str, value: Any, known: Sequence[type[Options]]) -> Any:
    """Convert `value` to its option's type, so that `1e-4` and `0.0001` are one point."""
    schema = next((schema for schema in known if name in schema.model_fields), None)
    if schema is None:
        names = [field for each in known for field in each.model_fields]
        raise UserError(f"cannot sweep the unknown option {name}{suggestion(name, names)}")
    return parse_one(schema, name, value)


def _draws(
    name: str, bounds: Sequence[Any], known: Sequence[type[Options]], trials: int, options: Mapping[str, Any]
) -> list[Any]:
    """Draw an option's values from its range. Every arm gets the same, and more trials begin with the same draws."""
    low, high = (_checked(name, bound, known) for bound in (bounds[0], bounds[min(1, len(bounds) - 1)]))
    is_log = list(bounds[2:]) == ["log"]
    if not all(type(x) in (int, float) for x in (low, high)) or not low < high or (len(bounds) > 2 and not is_log):
        raise UserError(f"--random {name} needs a low number, a higher one and perhaps `log`, not {list(bounds)}")
    if is_log and low <= 0:
        raise UserError(f"--random {name}: a log range must begin above 0")
    shares = np.random.default_rng([first_seed(options), *name.encode()]).random(trials)
    top = high + 1 if isinstance(low, int) else high
    drawn = low * (top / low) ** shares if is_log else low + (top - low) * shares
    digits = 3 if is_log else 3 + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return [int(x // 1) if isinstance(low, int) else min(max(float(f"{x:.{digits}g}"), low), high) for x in drawn]
