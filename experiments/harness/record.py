"""What NAME.json holds, how it follows from NAME.csv, and its wording for the console and the gallery."""

import importlib.metadata
import math
import os
import platform
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

from experiments.harness import catalog
from experiments.harness.verdicts import NOT_TESTED, Criterion, Precondition, overall

Record = dict[str, Any]

PICTURES = ("png", "pdf", "svg")
UNCOMMITTED = "uncommitted code"


def read_values(path: Path) -> Any:
    import pandas

    return pandas.read_csv(path)


def derived(name: str, size: str, values: Any) -> Record:
    """Return all that follows from a figure's file and its values."""
    figure = catalog.load(name)
    declared = {"name": name, "size": size, "claim": figure.CLAIM, "source": figure.SOURCE}
    declared |= {"setting": figure.SETTINGS[size], "unequal": getattr(figure, "UNEQUAL", {})}
    result = declared | judged(figure.PRECONDITIONS, figure.CRITERIA, values)
    if size == "quick":  # It is too small to judge.
        for judgement in (result, *result["checks"].values()):
            judgement["verdict"] = None
    return result


def judged(preconditions: Mapping[str, Precondition], criteria: Mapping[str, Criterion], values: Any) -> Record:
    conditions, checks = measured_preconditions(preconditions, values), {}
    is_tested = all(condition["met"] for condition in conditions.values())
    for name, rule in criteria.items():
        value, *interval = map(_number, effect := rule.measure(values))
        verdict = rule.judge(effect) if is_tested else NOT_TESTED
        checks[name] = {**_bounds(rule), "kind": rule.kind, "value": value, "interval": interval, "verdict": verdict}
        checks[name] |= {"matters": rule.matters} if rule.matters else {}
    return {"preconditions": conditions, "checks": checks, "verdict": overall(x["verdict"] for x in checks.values())}


def measured_preconditions(preconditions: Mapping[str, Precondition], values: Any) -> Record:
    found = {name: float(rule.measure(values)) for name, rule in preconditions.items()}
    return {
        name: {**_bounds(rule), "value": _number(found[name]), "met": rule.is_met(found[name])}
        for name, rule in preconditions.items()
    }


def commit() -> str:
    """Return the commit whose code is running. Results that are being written beside the code do not count."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=catalog.ROOT, capture_output=True, text=True).stdout.strip()

    is_changed = git("status", "--porcelain", "rlx", "experiments", "examples")
    return ("" if is_changed else git("rev-parse", "HEAD")) or UNCOMMITTED


def environment() -> Record:
    import jax

    versions = {name: importlib.metadata.version(name) for name in ("rlx", "jax", "flax", "optax", "numpy", "scipy")}
    return {
        "versions": {**versions, "python": platform.python_version()},
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "device_count": jax.device_count(),
            "cpu": platform.machine(),
            "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        },
    }


def preconditions_in_words(preconditions: Record) -> list[tuple[str, str, str, str]]:
    """For each precondition: its quantity, what it needs, what was measured, and whether it is met."""
    return [
        (x["quantity"], _needs(x), value_in_words(x), "met" if x["met"] else "not met") for x in preconditions.values()
    ]


def checks_in_words(checks: Record) -> list[tuple[str, str, str, str]]:
    """For each check: its quantity, what the claim needs, what was measured, and the verdict."""
    return [
        (x["quantity"], _needs(x), f"{value_in_words(x)} ({interval_in_words(x)})", x["verdict"])
        for x in checks.values()
    ]


def value_in_words(measured: Record) -> str:
    return "no value" if measured["value"] is None else f"{measured['value']:.3g}"


def interval_in_words(check: Record) -> str:
    low, high = check["interval"]
    return "no interval" if None in (low, high) else "no spread" if low == high else f"{low:.3g} to {high:.3g}"


def _needs(rule: Record) -> str:
    bounds = " and ".join(f"{side} {rule[side]:g}" for side in ("above", "below") if rule[side] is not None)
    return bounds + (f" (an effect of {rule['matters']:g} matters)" if "matters" in rule else "")


def _bounds(rule: Precondition | Criterion) -> Record:
    return {"quantity": rule.quantity, "above": _number(rule.above), "below": _number(rule.below)}


def _number(value: SupportsFloat) -> float | None:
    """Strict JSON has neither NaN nor infinity."""
    return float(value) if math.isfinite(value) else None
