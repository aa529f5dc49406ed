"""Gather a sweep's options from keywords, a YAML file and its own folder, and write the sweep.yaml that repeats it."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from rlx.api import layers, model_choice, provenance
from rlx.api.catalog import ALGORITHMS, DEFAULT_TASK, OWN_TASKS, own_task
from rlx.api.setup import find_method, takes_rows
from rlx.config import user_code
from rlx.config.schema import flag, merged, parse
from rlx.data.formats.memory import keep_rows
from rlx.data.sources import option_as_source, with_sources
from rlx.errors import UserError, suggestion
from rlx.runs.folder import RunFolder
from rlx.runs.forks import is_same_fork, open_origin
from rlx.runs.saved import run_options
from rlx.runs.stored import WITHHELD_COMMAND, copy_code, is_resolved, read_given, read_stored, write_config
from rlx.runs.sweep_index import RESULTS, SWEEP, SWEEP_CONFIG
from rlx.sweeps.points import TABLES, SweepOptions, merge_tables, parse_arms, swept_options

_ALWAYS_SAVED = {"arms", "seeds", "retest_seeds", "submit", "resources"}

Arms = dict[str, dict[str, Any]]


def gather_sweep(
    algorithms: Any, options: Mapping[str, Any], config: epath.PathLike | None, folder: RunFolder, resume: bool
) -> tuple[Arms, SweepOptions, dict[str, Any]]:
    """Return the arms, the sweep's own options, and the training options that the arms share."""
    given = merged({**options, "arms": algorithms})
    if both := given.keys() & swept_options(given).keys():
        raise UserError(f"{flag(min(both))} is both set and swept")
    from_file = _read(config) if config is not None else {}
    if "algorithm" in from_file:
        from_file = _layer_from_run(from_file, given)
    saved = _add_layer({}, _saved(folder, resume))
    values = _add_layer(_add_layer(saved, from_file), given)
    if not values.get("arms"):
        missing = f"{folder.path} holds no sweep to resume: " if resume else ""
        raise UserError(f"{missing}name one or more algorithms to sweep")
    arms = values.pop("arms")
    if "fork" in values and "seed" not in values and not saved["arms"]:
        values["seed"] = open_origin(values["fork"]).run.options["seed"]
    _pin_forks(values, saved)
    for name, arm in arms.items():
        _pin_forks(arm, saved["arms"].get(name, {}))
    if all(takes_rows(arm["algorithm"]) for arm in arms.values()):
        for layer in (values, *arms.values()):
            layer |= with_sources(layer, folder.path)
            for name, swept in layer.get("grid", {}).items():
                layer["grid"][name] = [option_as_source(name, x, folder.path) for x in swept]
    how = parse(SweepOptions, values)
    if "resources" in given and how.submit == "none":
        raise UserError("--resources is for the jobs of --submit")
    for name in (name for name, x in how.resources.items() if x == WITHHELD_COMMAND and how.submit != "none"):
        raise UserError(
            f"the resource {name} could start a command, so a stored sweep cannot give it: give --resources"
        )
    if "trials" in given and not any("random" in layer for layer in (values, *arms.values())):
        raise UserError("--trials counts the draws from --random, and there are no ranges")
    has_env = any({"env", "fork"} & {*layer, *swept_options(layer)} for layer in (values, *arms.values()))
    if len({_own_environment(arm) for arm in arms.values()} - {None}) > 1 and not has_env:
        raise UserError("these algorithms have different default environments: give --env")
    _name_tasks(values, arms, DEFAULT_TASK)
    return arms, how, {name: value for name, value in values.items() if name not in SweepOptions.model_fields}


def _pin_forks(layer: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Name each fork's step by its number, which stays the same while the parent trains on or once it is gone."""

    def pinned(spec: Any, before: Any) -> str:
        return before if is_same_fork(spec, before) else str(open_origin(spec))

    if "fork" in layer:
        layer["fork"] = pinned(layer["fork"], saved.get("fork"))
    if specs := layer.get("grid", {}).get("fork"):
        layer["grid"]["fork"] = list(map(pinned, specs, [*saved.get("grid", {}).get("fork", ()), *[None] * len(specs)]))


def save_sweep(folder: RunFolder, arms: Arms, how: SweepOptions, common: Mapping[str, Any]) -> None:
    values = {name: value for name, value in how if value is not None}
    content = {"arms": {name: _recorded(arm) for name, arm in arms.items()}, **_recorded(values | dict(common))}
    keep_rows(folder.path, folder.write)
    write_config(folder, SWEEP_CONFIG, content)
    copy_code(folder, content)


def _recorded(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {key: [provenance.recorded(key, x) for x in values] for key, values in value.items()}
        if name in TABLES
        else provenance.recorded(name, value)
        for name, value in options.items()
    }


def _algorithm(arm: Mapping[str, Any]) -> str:
    return provenance.recorded("algorithm", arm["algorithm"])


def _own_environment(arm: Mapping[str, Any]) -> str | None:
    return getattr(user_code.find(arm["algorithm"], "algorithm", ALGORITHMS), "default_env", None)


def _name_tasks(values: dict[str, Any], arms: Arms, default: str) -> None:
    """Write in the task of arms that name none, so that sweep.yaml repeats the sweep whatever the default becomes."""
    unnamed = [
        arm
        for arm in arms.values()
        if not (_has_problem(values) or _has_problem(arm))
        and "task" in find_method(arm["algorithm"]).options.model_fields
    ]
    own = [own_task(arm["algorithm"]) for arm in unnamed]
    if unnamed and len(unnamed) == len(arms):  # Arms are compared on one task.
        values["task"] = next((task for task in OWN_TASKS.values() if task in own), default)
        return
    for arm, task in zip(unnamed, own, strict=True):
        arm["task"] = task or default


def _read(path: Any, is_stored: bool = False) -> dict[str, Any]:
    """Read a file of options. A sweep.yaml that rlx wrote without a task is from when the default was grid."""
    values = read_stored(path) if is_stored else read_given(path)
    if values.keys() >= _ALWAYS_SAVED:
        values["arms"] = parse_arms(values["arms"])
        _name_tasks(values, values["arms"], "grid")
    return values


def _has_problem(layer: Mapping[str, Any]) -> bool:
    layers = [layer, *({"model": model} for model in swept_options(layer).get("model", ()))]
    return bool({"task", "data", "environment_factory", "fork"} & {*layer, *swept_options(layer)}) or any(
        run_options(model_choice.model_in(merged(each))) for each in layers
    )


def _add_layer(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Put a layer over the earlier ones. It may name the arms anew, and one that is unchanged keeps its options."""
    values, before = _override(lower, upper), lower.get("arms", {})
    arms = parse_arms(upper["arms"]) if upper.get("arms") else dict(before)
    for name, arm in arms.items():
        is_same = name in before and _algorithm(before[name]) == _algorithm(arm)
        arms[name] = _override(before[name] if is_same else {}, arm)
    for kind in TABLES:
        for key in [key for key in values.get(kind, {}) if ":" in key]:
            arm_name, _, option = key.rpartition(":")
            if arm_name not in arms:
                hint = suggestion(arm_name, arms)
                raise UserError(
                    f"--{kind} names the arm {arm_name}{hint}, and the arms are: {', '.join(arms) or 'none'}"
                )
            arms[arm_name] = _override(arms[arm_name], {kind: {option: values[kind].pop(key)}})
    return {name: value for name, value in values.items() if name not in TABLES or value} | {"arms": arms}


def _override(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Put `upper` over `lower` option by option, whether a layer fixes the option or gives it a grid or a range."""
    swept = swept_options(upper)
    values = layers.override({name: x for name, x in lower.items() if name not in swept}, upper)
    values |= merge_tables(lower, upper)
    return {name: value for name, value in values.items() if name not in TABLES or value}


def _saved(folder: RunFolder, resume: bool) -> dict[str, Any]:
    if not folder.has(SWEEP_CONFIG):
        if folder.is_taken() or folder.has(SWEEP) or folder.has(RESULTS):
            raise UserError(
                f"{folder.path} is not a sweep, and holds files that one would overwrite: choose another --out"
            )
        return {}
    if not resume:
        raise UserError(f"{folder.path} already holds a sweep: carry it on with --resume, or choose another --out")
    return _read(folder.path / SWEEP_CONFIG, is_stored=True)


def _layer_from_run(run: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a file for `rlx train` into a layer. Its recipe's options go only to the arms with its algorithm."""
    run, algorithm = dict(run), _algorithm(run)
    arms = parse_arms(given.get("arms") or run.pop("arms", None) or algorithm)
    keywords, changed = layers.own_options(run.pop("algorithm")), {*given, *swept_options(given), *swept_options(run)}
    if is_resolved(run):  # It holds defaults that followed from its task, rewards and model.
        changes = [given, *arms.values()]
        for layer in (given, run, *arms.values()):
            changes += [{name.rpartition(":")[2]: x} for name, values in swept_options(layer).items() for x in values]
        training = {name: value for name, value in run.items() if name not in SweepOptions.model_fields}
        fresh = set(training).intersection(*(layers.repeat(training, change, keywords) for change in changes))
        run = {name: value for name, value in run.items() if name in fresh or name not in training}
    own = {name: value for name, value in run.items() if name in keywords and name not in changed}
    for name, arm in arms.items():
        if _algorithm(arm) == algorithm:
            arms[name] = _override(own, arm)
    return {name: value for name, value in run.items() if name not in keywords} | {"arms": arms}
