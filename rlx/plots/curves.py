"""Draw learning curves: one run's metrics, or a line for each setting with a band for the noise between its seeds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from rlx.io.console import main_pass_rates
from rlx.plots import legends, style
from rlx.plots.study import HELD_OUT, Line, Series, Study, mean_curve, read_series, smoothed, start_mean
from rlx.runs.sweep_index import Entry

PANEL_INCHES = (5.5, 3.9)

_X_WORDS = {"step": "training step", "tokens": "sampled tokens", "time": "training time (seconds)"}
_POINTS_PER_CURVE, _POINTS_IN_A_CROWD = 50, 20
_MARKERS_PER_CURVE = 6
DIAGNOSTICS = ("entropy", "kl", "frac_reward_zero_std", "completions/mean_length", "grad_norm")
# Where nothing is sampled and scored, these take the place of the reward.
WITHOUT_REWARD = (
    "return",
    "loss",
    "accuracy",
    "mean_token_accuracy",
    "rewards/margins",
    "logps/chosen",
    "logps/rejected",
)


class Curve(NamedTuple):
    """The numbers of one line."""

    x: np.ndarray
    mean: np.ndarray  # [3, points]: the mean, and the two ends of its interval.
    remarks: list[str]  # What became of the seeds that are not in it.
    alone: dict[Entry, Series]  # The runs that are in no mean.


def draw_run(rows: list[dict[str, Any]], evaluations: Mapping[int, Mapping[str, Any]], score: str) -> bytes:
    """Draw a run's held-out results and up to five training metrics, and return the PNG."""
    logged = max(rows[:2], key=len, default={})
    rewards = {name: name.split("/")[1] for name in logged if name.startswith("rewards/") and name.endswith("/mean")}
    names = [name for name in (DIAGNOSTICS if rewards else (*WITHOUT_REWARD, *DIAGNOSTICS)) if name in logged]
    panels = [*([("reward", rewards)] if rewards else []), *((name, {name: name}) for name in names)][:5]
    held_out, *others = style.panels(len(panels) + 1, 3, 4, 3.25)
    _draw_held_out(held_out, evaluations, score, rewards if len(rewards) > 1 else {})
    for axes, (metric, shown) in zip(others, panels, strict=True):
        lines = [_draw_smoothed(axes, rows, name, style.look(place)) for place, name in enumerate(shown)]
        _label_axes(axes, "step", style.metric_words(metric))
        if shown is rewards:
            style.add_legend(axes, lines, list(shown.values()))
    return style.image(held_out.figure)


def _draw_held_out(
    axes: Any, evaluations: Mapping[int, Mapping[str, Any]], score: str, rewards: Mapping[str, str]
) -> None:
    steps, results = list(evaluations), list(evaluations.values())
    labels = {n: n.replace("_", " ") for n in (*main_pass_rates(results[0]), "greedy_accuracy") if n in results[0]}
    is_sampled = score == "reward" or score in labels
    labels = {score: score, **labels, **rewards} if is_sampled else {score: score.replace("_", " ")}
    lines = []
    for place, name in enumerate(labels):
        values, errors = (np.array([r.get(key) for r in results], float) for key in (name, f"{name}_stderr"))
        lines += axes.plot(steps, values, **style.look(place))
        axes.fill_between(steps, values - errors, values + errors, color=lines[-1].get_color(), alpha=0.2, lw=0)
    _label_axes(axes, "step", "held out (band: one standard error)")
    style.add_legend(axes, lines, list(labels.values()))


def _draw_smoothed(axes: Any, rows: list[dict[str, Any]], name: str, look: dict[str, Any]) -> Any:
    """Draw every step faintly, under the mean of each fiftieth of the run."""
    by_step = {row["step"]: row.get(name) for row in rows}
    means = smoothed(by_step, math.ceil(len(rows) / _POINTS_PER_CURVE))
    (line,) = axes.plot(*means, **look | ({} if len(rows) == 1 else {"marker": ""}))
    axes.plot(*smoothed(by_step, 1), color=line.get_color(), alpha=0.25, lw=0.7)
    return line


def _label_axes(axes: Any, x: str, y_label: str) -> None:
    style.label_axes(axes, _X_WORDS[x], y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=x != "time", steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    if x == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_sweep(path: epath.PathLike) -> bytes:
    """Draw a sweep's training reward, return or loss beside its held-out metric, and return the PNG."""
    study = Study.read([path])
    lines = study.lines()
    training, held_out = style.panels(2, 2, *PANEL_INCHES)
    key = legends.Key(study, lines, held_out)
    logged = {name for run in study.runs for row in run.rows[:1] for name in row}
    draw_lines(training, lines, key, next((name for name in ("reward", "return", "loss") if name in logged), "reward"))
    key.add_legend(held_out, draw_lines(held_out, lines, key, study.metric), grow=True)
    return style.image(held_out.figure)


def draw_lines(
    axes: Any, lines: Sequence[Line], key: legends.Key, metric: str, x: str = "step", smooth: int | None = None
) -> dict[str, Any]:
    """Draw each line's mean and band, and return the artists by name."""
    curves, means_note, notes = average(lines, metric, x, smooth)
    opacity = 0.08 if is_crowded(lines) else 0.2
    drawn, alone = {}, []
    for place, (line, curve) in enumerate(zip(lines, curves, strict=True)):
        look, label = key.look(line), legends.with_remarks(line.name, curve.remarks)
        (drawn[line.name],) = axes.plot(curve.x, curve.mean[0], label=label, markevery=_marked(curve.x, place), **look)
        if key.is_named(line) and np.isfinite(curve.mean[1]).any():
            axes.fill_between(curve.x, *curve.mean[1:], color=look["color"], alpha=opacity, linewidth=0)
        alone += [(run, series, look["color"]) for run, series in curve.alone.items()]
    _draw_alone(axes, alone)
    if metric.startswith(HELD_OUT):
        _draw_start(axes, lines, key, metric)

    if not alone and not any(curve.x.size for curve in curves):
        axes.text(0.5, 0.5, "nothing was measured", ha="center", transform=axes.transAxes)
    _label_axes(axes, x, style.metric_words(metric))
    style.add_note(axes, list(filter(None, [means_note, *key.notes, *notes])))
    return drawn


def average(
    lines: Sequence[Line], metric: str, x: str = "step", smooth: int | None = None
) -> tuple[list[Curve], str, list[str]]:
    """Return each line's curve, a sentence on what its mean and band are, and any further small print."""
    window = 1 if metric.startswith(HELD_OUT) else smooth or _window(lines)
    series = {run: read_series(run, metric, x, window) for line in lines for run in line.runs}
    pools = [_pool(line.runs, series) for line in lines]
    noun, counts = legends.unit(pools), [len(pool) for pool in pools]
    curves = []
    for line, pool in zip(lines, pools, strict=True):
        remarks = legends.failures(line.runs)
        if 0 < len(pool) < max(*counts, len(line.runs)):
            remarks.insert(0, legends.counted(len(pool), noun))
        if absent := sum(run.status == "finished" and not series[run].x.size for run in line.runs):
            remarks.append("not logged" if absent == len(line.runs) else f"{absent} without it")
        at, mean = mean_curve([series[run] for run in pool]) if pool else (np.empty(0), np.empty((3, 0)))
        alone = {run: series[run] for run in line.runs if run not in pool and series[run].x.size}
        curves.append(Curve(at, np.array(mean), remarks, alone))

    notes = [f"Averaged over spans of {window} steps."] if window > 1 else []
    if any(len({series[run].x[-1] for run in pool}) > 1 for pool in pools):
        notes.append(f"A mean ends where its shortest {noun} does.")
    if any(curve.alone for curve in curves):
        notes.append("Thin lines: runs that are in no mean, with a cross if they diverged.")
    return curves, legends.describe_means(counts, noun, "Band"), notes


def is_crowded(lines: Sequence[Line]) -> bool:
    return len(lines) > len(style.COLOURS)


def _window(lines: Sequence[Line]) -> int:
    longest = max(len(run.rows) for line in lines for run in line.runs)
    return max(1, math.ceil(longest / (_POINTS_IN_A_CROWD if is_crowded(lines) else _POINTS_PER_CURVE)))


def _pool(runs: Sequence[Entry], series: dict[Entry, Series]) -> list[Entry]:
    """Choose the runs in a line's mean. They are the same all along it, or it would jump where one dropped out."""
    for status in ("finished", "unfinished"):
        if pool := [run for run in runs if run.status == status and series[run].x.size]:
            overlap = max(series[run].x[0] for run in pool) <= min(series[run].x[-1] for run in pool)
            return pool if overlap else []
    return []


def _draw_start(axes: Any, lines: Sequence[Line], key: legends.Key, metric: str) -> None:
    """Draw the level that runs had before they trained: once if the lines agree on it, and else for each line."""
    levels = [(level, key.look(line)["color"]) for line in lines if np.isfinite(level := start_mean(line.runs, metric))]
    if not levels:
        return
    is_rl = any({"reward", "return"} & set(row) for line in lines for run in line.runs for row in run.rows[:1])
    name, values = "no RL" if is_rl else "before training", [level for level, _ in levels]
    if np.ptp(values) <= 0.02 * np.ptp(axes.get_ylim()):  # Closer than this, they would be drawn over each other.
        style.add_level(axes, float(np.mean(values)), name)
    elif not is_crowded(lines):
        for level, colour in levels:
            style.add_level(axes, level, name, colour)


def _marked(x: np.ndarray, place: int) -> slice:
    """Choose a few of a line's points for markers, and not the same ones as its neighbour's."""
    stride = max(1, len(x) // _MARKERS_PER_CURVE)
    return slice(place % stride, None, stride)


def _draw_alone(axes: Any, runs: Sequence[tuple[Entry, Series, str]]) -> None:
    """Draw runs that are in no mean. One that blew up leaves the axes, and so flattens no other line."""
    reach = 3 * np.abs(axes.dataLim.intervaly).max() or np.inf
    for run, (x, y), colour in runs:
        end = "x" if run.status == "diverged" else "."
        axes.add_artist(Line2D(x, y, color=colour, linewidth=0.6, marker=end, markevery=[-1], markeredgewidth=1.3))
        axes.update_datalim(np.column_stack([x, y])[np.abs(y) <= reach])
    axes.autoscale_view()
