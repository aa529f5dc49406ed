"""Draw a figure's values as means over seeds with 95% intervals, and write the picture in three formats."""

from pathlib import Path
from types import ModuleType
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.harness.record import PICTURES
from experiments.harness.values import average, first
from rlx.plots import style
from rlx.statistics import mean

_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.prop_cycle": f"cycler(color={list(style.COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "figure.constrained_layout.wspace": 0.06,
    "figure.figsize": (9, 3.6),
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.markersize": 4.5,
}


def over_seeds(values: pd.DataFrame, by: str, column: str) -> pd.DataFrame:
    """Return the `value`, `low` and `high` of a column for each value of `by`. They are NaN where a seed lacks it."""
    table = values.groupby(["seed", by])[column].mean().unstack()[values[by].dropna().unique()]
    return pd.DataFrame(mean(table)._asdict(), table.columns)


def with_rates(values: pd.DataFrame) -> pd.DataFrame:
    """Add its learning rate to each arm's name."""
    return values.assign(arm=values["arm"] + values["lr"].map(" (lr {:g})".format))


def draw_lines(axes: Axes, values: pd.DataFrame, x: str, column: str, label: str) -> None:
    """Draw a line in a band for each arm."""
    for place, (arm, rows) in enumerate(values.groupby("arm", sort=False)):
        line, look = over_seeds(rows, x, column), style.look(place)
        axes.plot(line.index, line["value"], label=arm, markevery=max(len(line) // 8, 1), **look)
        axes.fill_between(line.index, line["low"], line["high"], color=look["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel="training step" if x == "step" else style.option_words(x), ylabel=label)


def draw_curves(axes: Axes, values: pd.DataFrame, column: str, label: str) -> None:
    """Draw the learning curves of `Trial.compare`, over the level with no RL."""
    draw_lines(axes, values, "step", column, label)
    style.add_level(axes, average(column, step=first)(values), "no RL")


def draw_pass_at_k(axes: Axes, values: pd.DataFrame) -> None:
    """Draw each arm's `pass@K` columns against K."""
    rows = values.melt(["arm", "seed"], [*values.filter(like="pass@")], "k", "passed")
    draw_lines(axes, rows.assign(k=rows["k"].str.removeprefix("pass@").astype(int)), "k", "passed", "test pass@k")
    axes.set(xlabel="k, the number of tries", xscale="log")


def draw_points(axes: Axes, values: pd.DataFrame, column: str, label: str) -> None:
    """Draw a point with a bar for each arm, one under another."""
    rows = over_seeds(values, "arm", column)
    axes.errorbar(rows["value"], rows.index, xerr=rows["high"] - rows["value"], fmt="o", capsize=3)
    axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))


def write_pictures(figure: ModuleType, values: pd.DataFrame, stem: Path, is_quick: bool) -> None:
    with matplotlib.style.context(["default", _STYLE]):
        canvas = Figure(layout="constrained")
        figure.draw(canvas, values)
        if is_quick:
            canvas.suptitle("--quick: a check of the code, not a result")
        for kind in PICTURES:
            stem.with_suffix(f".{kind}").write_bytes(style.image(canvas, kind, dpi=130))
