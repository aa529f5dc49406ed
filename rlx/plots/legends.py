"""Describe a figure's lines: which is which, how many seeds each stands for, and what became of the rest."""

import math
from collections.abc import Sequence
from typing import Any

from rlx import statistics
from rlx.plots import style
from rlx.plots.study import Line, Study, final_mean
from rlx.runs.sweep_index import Entry

_MAX_NAMED = 24
_MAX_INSIDE = 3
_FAINT = {"color": style.GREY, "linewidth": 0.7, "marker": ".", "markersize": 2, "zorder": 1.5}


class Key:
    """The style of each line. Of more lines than anyone can tell apart, all but the best are grey."""

    def __init__(self, study: Study, lines: Sequence[Line], axes: Any) -> None:
        self._earlier = [line for line in axes.lines if line.get_gid() == "named" or line.get_label()[:1] != "_"]
        self._named, self.notes = in_colour(study, lines)
        looks = style.looks([line.setting for line in self._named], first=len(self._earlier))
        self._looks = {line.name: look | {"gid": "named"} for line, look in zip(self._named, looks, strict=True)}
        self._grey = [line for line in lines if line.name not in self._looks]

    def is_named(self, line: Line) -> bool:
        return line.name in self._looks

    def look(self, line: Line) -> dict[str, Any]:
        return self._looks.get(line.name, _FAINT)

    def add_legend(self, axes: Any, drawn: dict[str, Any], grow: bool) -> None:
        """Add the legend for the artists in `drawn`. With `grow`, the figure makes room for one beside the axes."""
        handles = [*self._earlier, *(drawn[line.name] for line in self._named)]
        names = [handle.get_label() for handle in handles]
        if self._grey:
            handles.append(drawn[self._grey[0].name])
            runs = [run for line in self._grey for run in line.runs]
            names.append(with_remarks(f"{len(self._grey)} others", failures(runs)))
        beside = len(names) > _MAX_INSIDE or max(map(len, names)) > 48
        legend = style.add_legend(axes, handles, names, beside)
        if beside and grow:
            box = legend.get_window_extent().transformed(axes.figure.dpi_scale_trans.inverted())
            width, height = axes.figure.get_size_inches()
            axes.figure.set_size_inches(width + box.width, max(height, box.height + 1))


def in_colour(study: Study, lines: Sequence[Line]) -> tuple[list[Line], list[str]]:
    """Choose the lines that are not grey, and return them with any small print that says so."""
    if len(lines) <= _MAX_NAMED:
        return list(lines), []
    best = sorted(lines, key=lambda line: rank(study, line))[: len(style.COLOURS)]
    return best, [f"In colour: the best {len(best)} by final {style.metric_words(study.metric)}."]


def failures(runs: Sequence[Entry]) -> list[str]:
    statuses = [run.status for run in runs]
    return [f"{statuses.count(status)} {status}" for status in ("diverged", "unfinished") if status in statuses]


def with_remarks(name: str, remarks: Sequence[str]) -> str:
    return style.as_text(f"{name} ({', '.join(remarks)})" if remarks else name)


def unit(groups: Sequence[Sequence[Entry]]) -> str:
    """Return "seed", or "run" if a label pools runs that share a seed."""
    return "seed" if all(len({run.seed for run in runs}) == len(runs) for runs in groups) else "run"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def describe_means(counts: Sequence[int], noun: str, mark: str) -> str:
    """Say what was averaged. `counts` are the seeds in each mean, and `mark` is how an interval is drawn."""
    if not any(counts):
        return ""
    fewest, most = min(filter(None, counts)), max(counts)
    if most == 1:
        return f"One {noun} each: too few for an interval."
    mean = f"Mean of {most if fewest == most else f'{fewest} to {most}'} {noun}s"
    if most < statistics.FEWEST_SEEDS:
        return f"{mean}: too few for an interval."
    limit = f", where there are {statistics.FEWEST_SEEDS} or more" if fewest < statistics.FEWEST_SEEDS else ""
    return f"{mean}. {mark}: 95% confidence interval of the mean{limit}."


def rank(study: Study, line: Line) -> tuple[float, float]:
    """Return a line's sort key, by which a mean of the seeds that survived never outranks a setting that is safe."""
    count, score = final_mean(line.runs, study.metric)
    return -count / len(line.runs), (score.value if study.minimize else -score.value) if count else math.inf
