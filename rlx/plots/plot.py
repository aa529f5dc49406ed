"""Plot runs and sweeps: `rlx.plot`."""

from collections.abc import Mapping, Sequence

from etils import epath
from matplotlib.axes import Axes

from rlx.errors import UserError, explaining, suggestion
from rlx.io import storage
from rlx.plots import legends, sensitivity, style
from rlx.plots.curves import PANEL_INCHES, draw_lines
from rlx.plots.study import HELD_OUT, X_COLUMNS, Study
from rlx.runs.results import Folder, one_or_many

_KINDS = ("png", "pdf", "svg")
_HEAT_MAPS_PER_ROW = 3


def plot(
    *folders: Folder | Sequence[Folder],
    metric: str | None = None,
    x: str = "step",
    over: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | Mapping[str, str] | None = None,
    smooth: int | None = None,
    out: Folder | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw learning curves, or final results against swept options, with 95% intervals over seeds.

    Args:
        folders: runs, sweeps and folders of runs, or lists of those.
        metric: a training metric such as `reward`, or a held-out one such as `eval/pass@1`, whose `eval/` may be
            left out unless a training metric has that name. Default: the sweep's metric, else the runs' score.
        x: the x axis of curves: `step`, `tokens` (sampled so far) or `time` (training seconds).
        over: one option for a sensitivity plot, or two for a heat map.
        labels: a name for each folder or for each line, or a dict from old names to new. Lines with one name merge.
        smooth: how many steps of a training curve are averaged into a point. Default: enough to be legible.
        out: a file name, under which a PNG, a PDF and an SVG are written. Default: nothing is written.
        ax: matplotlib axes to draw in. Default: those of a new figure, which pyplot does not manage.

    Returns:
        The matplotlib axes. Where there are several heat maps, these are the axes of the first.
    """
    options = [] if over is None else one_or_many(over)
    _check(x, options, smooth)
    study = Study.read(folders)
    column = study.find_metric(study.metric if metric is None else metric)
    if smooth is not None and column.startswith(HELD_OUT):
        raise UserError(f"smooth is for training metrics, and {column} is held out")
    options = [study.find_option(option) for option in options]
    if len(set(options)) < len(options):
        raise UserError(f"a heat map needs two different options, not {options[0]} twice")
    if labels is not None and not isinstance(labels, Mapping):
        labels = [str(label) for label in one_or_many(labels)]
    lines = study.lines(options, labels)

    if len(options) == 2:
        if ax is not None and len(lines) > 1:
            names = ", ".join(line.name for line in lines)
            raise UserError(f"these runs need {len(lines)} heat maps ({names}), so leave out ax")
        inches = sensitivity.heat_map_inches(lines, options)
        columns = 2 if len(lines) == 4 else _HEAT_MAPS_PER_ROW
        panels = style.panels(len(lines), columns, *inches) if ax is None else [ax]
        sensitivity.draw_heat_maps(panels, lines, column, options)
        axes = panels[0]
    else:
        axes = style.panels(1, 1, *PANEL_INCHES)[0] if ax is None else ax
        key = legends.Key(study, lines, axes)
        if options:
            drawn = sensitivity.draw_sensitivity(axes, lines, key, column, options[0])
        else:
            drawn = draw_lines(axes, lines, key, column, x, smooth)
        key.add_legend(axes, drawn, grow=ax is None)
    if out is not None:
        save_figure(axes, out)
    return axes


def save_figure(axes: Axes, out: Folder) -> list[epath.Path]:
    """Write the figure as a PNG, a PDF and an SVG, and return their paths."""
    path = storage.locate(out)
    ending = path.suffix[1:].lower()
    if ending not in _KINDS and ending in axes.figure.canvas.get_supported_filetypes():
        raise UserError(f"rlx writes PNG, PDF and SVG, not {path.suffix}: in Python, ax.figure.savefig writes others")
    stem = path.stem if ending in _KINDS else path.name
    files = {kind: path if kind == ending else path.parent / f"{stem}.{kind}" for kind in _KINDS}
    for kind, file in files.items():
        content = style.image(axes.figure, kind, dpi=200)
        with explaining(f"cannot write {file}", OSError):
            storage.write(file, content)
    return list(files.values())


def _check(x: str, options: Sequence[str], smooth: int | None) -> None:
    if x not in X_COLUMNS:
        raise UserError(f"x must be step, tokens or time, not {x}{suggestion(str(x), X_COLUMNS)}")
    if len(options) > 2:
        raise UserError(f"over takes one option, or two for a heat map, not {len(options)}")
    if options and (x != "step" or smooth is not None):
        raise UserError("x and smooth are for curves, and over plots final results")
    if smooth is not None and (not isinstance(smooth, int) or smooth < 1):
        raise UserError(f"smooth must be a number of steps, 1 or more, not {smooth}")
