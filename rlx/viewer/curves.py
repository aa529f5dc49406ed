"""Pack a page's curves. The means and intervals are those that `rlx plot` draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx.plots import style
from rlx.plots.curves import DIAGNOSTICS, WITHOUT_REWARD, Curve, average
from rlx.plots.study import HELD_OUT, Line, read_series
from rlx.runs.sweep_index import Entry
from rlx.viewer.packing import pack

# The points of all runs' curves together, and the least and the most for one curve.
MAX_POINTS = 1_000_000
_CURVE_POINTS = (50, 2000)

_SHOWN_AT_FIRST = 6
_SAMPLER_GAP = "sampling/kl"


def metric_names(runs: Sequence[Entry], score: str) -> tuple[list[str], list[str]]:
    """Return the metrics that have a number somewhere, and the few that a page begins with, which come first."""
    results = [run.summary.get(end) or {} for run in runs for end in ("start", "final")]
    rows = [*(row for run in runs for row in run.rows), *({HELD_OUT + n: x for n, x in r.items()} for r in results)]
    found = {name for row in rows for name, value in row.items() if isinstance(value, int | float)}
    names = {name for name in found - {"step"} if not (name.endswith("_stderr") and name.startswith(HELD_OUT))}
    gap = [_SAMPLER_GAP] if any(run.config.get("staleness") for run in runs) else []
    usual = [score, *(["reward", *gap] if "reward" in names else WITHOUT_REWARD), *DIAGNOSTICS]
    first = [name for name in usual if name in names][:_SHOWN_AT_FIRST] or sorted(names)[:_SHOWN_AT_FIRST]
    return [*first, *sorted(names - set(first))], first


def points_per_curve(curves: int) -> int:
    return int(np.clip(MAX_POINTS // max(curves, 1), *_CURVE_POINTS))


def pack_metric(lines: Sequence[Line], metric: str, points: int) -> dict[str, Any]:
    """Describe one chart. Where every line is one run, a held-out result's band is its standard error."""
    curves, about, notes = average(lines, metric)
    if all(len(line.runs) == 1 for line in lines):
        curves = [_one_run(line.runs[0], curve, metric) for line, curve in zip(lines, curves, strict=True)]
        has_bands = any(np.isfinite(curve.mean[1]).any() for curve in curves)
        about = "Band: one standard error of the evaluation, which says nothing of other seeds." if has_bands else ""
        notes = [note for note in notes if not note.startswith("Thin lines")]
    sizes = [len(x) for curve in curves for x in (curve.x, *(series.x for series in curve.alone.values()))]
    if max(sizes) > points:
        notes.append(f"Only {points} of a curve's {max(sizes):,} points are drawn.")
    drawn = [
        _columns(points, x=curve.x, y=curve.mean[0], low=curve.mean[1], high=curve.mean[2])
        | {"remarks": curve.remarks}
        | {"alone": [_columns(points, x=x, y=y) | {"status": run.status} for run, (x, y) in curve.alone.items()]}
        for curve in curves
    ]
    notes = list(filter(None, [about, *notes]))
    return {"name": metric, "title": style.metric_words(metric), "notes": notes, "packed": pack(drawn)}


def pack_run(run: Entry, metrics: Sequence[str], points: int) -> dict[str, Any]:
    """Pack one run's own values of each metric: those of every step, or the means of `window` steps."""
    window = max(1, math.ceil(len(run.rows) / points))
    series = [read_series(run, metric, window=1 if metric.startswith(HELD_OUT) else window) for metric in metrics]
    return {"window": window, "packed": pack([_columns(points, x=x, y=y) for x, y in series])}


def _one_run(run: Entry, curve: Curve, metric: str) -> Curve:
    """Make a run its own line even if it diverged, with the standard errors that were logged."""
    x, y = curve.alone.get(run, (curve.x, curve.mean[0]))
    logged = dict(zip(*read_series(run, f"{metric}_stderr"), strict=True)) if metric.startswith(HELD_OUT) else {}
    errors = np.array([logged.get(step, np.nan) for step in x])
    return Curve(x, np.array([y, y - errors, y + errors]), curve.remarks, {})


def _columns(points: int, **columns: np.ndarray) -> dict[str, Any]:
    """Return at most `points` evenly spread entries of each column, to seven digits, with None for a gap."""
    size = len(columns["x"])
    kept = np.linspace(0, size - 1, min(size, points)).round().astype(int)
    return {
        name: [float(f"{value:.7g}") if math.isfinite(value) else None for value in values[kept].tolist()]
        for name, values in columns.items()
    }
