"""Rank a sweep's points, and report them in results.csv and a ranked table: printed, CSV, Markdown and LaTeX."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath
from rich.console import Console
from rich.table import Column, Table

from rlx import statistics
from rlx.io.console import TRAINED_ON, printable
from rlx.runs.folder import RunFolder
from rlx.runs.sweep_index import RANKING, RESULTS, Entry, Index, option_cells, read_index
from rlx.statistics import FEWEST_SEEDS, Comparison, Interval
from rlx.sweeps import tables

Row = dict[str, Any]

_NO_COMPARISON = Comparison(Interval(math.nan, math.nan, math.nan), math.nan, math.nan, "too few seeds")
_FORMULA_SIGNS = ("=", "+", "-", "@")
_FAILURES_SHOWN = 8
_PAPER_TABLES = {"ranking.md": tables.markdown, "ranking.tex": tables.latex}


class RankedPoint:
    """An arm with its options. Each of its seeds is in one of `scores`, `diverged`, `unscored` and `unfinished`."""

    def __init__(self, entries: list[Entry], metric: str) -> None:
        self.entries = entries
        self.arm, self.options, self.label = entries[0].arm, entries[0].options, entries[0].label
        finals = {run.seed: run.summary["final"].get(metric) for run in entries if run.status == "finished"}
        self.scores = {seed: float(x) for seed, x in finals.items() if isinstance(x, int | float) and math.isfinite(x)}
        self.diverged = {run.seed: str(run.summary["diverged"]) for run in entries if run.status == "diverged"}
        self.unscored = [seed for seed in finals if seed not in self.scores]
        self.unfinished = [run.seed for run in entries if run.status == "unfinished"]
        self.is_complete = len(self.scores) == len(entries)
        values = list(self.scores.values()) or [math.nan]
        self.mean, self.interquartile_mean = statistics.mean(values), statistics.interquartile_mean(values)
        self.versus_best = _NO_COMPARISON  # This point minus the best. `rank` sets it for the other complete points.

    @property
    def shortfalls(self) -> dict[str, int]:
        """How many seeds lack a score, by the reason."""
        return {"diverged": len(self.diverged), "unscored": len(self.unscored), "unfinished": len(self.unfinished)}


def rank(index: Index) -> list[RankedPoint]:
    """Sort the points by their mean over seeds, best first. One that lacks a seed's score follows all complete ones."""

    def place(point: RankedPoint) -> tuple[bool, int, float]:
        cost = point.mean.value * (1 if index.minimize else -1) if point.scores else math.inf
        return not point.is_complete, len(point.diverged) + len(point.unscored), cost

    by_point: dict[tuple[str, str], list[Entry]] = {}
    for entry in index.entries:
        by_point.setdefault((entry.arm, json.dumps(entry.options, sort_keys=True)), []).append(entry)
    points = sorted((RankedPoint(entries, index.metric) for entries in by_point.values()), key=place)
    best, complete = points[0], [point for point in points if point.is_complete]
    # The best is picked after looking, so any pair of points could have been among those compared.
    pairs = math.comb(len(complete), 2)
    for point in complete[1:]:
        if seeds := [seed for seed in best.scores if seed in point.scores]:
            scores, best_scores = ([each.scores[seed] for seed in seeds] for each in (point, best))
            point.versus_best = statistics.compare(scores, best_scores, comparisons=pairs)
    return points


def best_by_arm(points: Sequence[RankedPoint]) -> dict[str, RankedPoint]:
    """Pick each arm's first complete point from `rank`'s list. An arm that has none is left out."""
    return {point.arm: point for point in reversed(points) if point.is_complete}


def write_results(path: epath.PathLike) -> None:
    index, folder = read_index(path), RunFolder(path)
    points = rank(index)
    folder.write(RESULTS, _csv(results_rows(index)))
    folder.write(RANKING, _csv(ranking_rows(points)))
    caption = " ".join([f"{_title(index, '±')}.", *_conclusions(points), *_caveats(points, index.metric)])
    for name, as_table in _PAPER_TABLES.items():
        folder.write(name, as_table(_cells(points, "±"), "rlrrrl", caption))


def results_rows(index: Index) -> list[Row]:
    """Return a row for each run. All have the same keys, with None where a run has no value."""
    finals = _names(entry.summary.get("final") or {} for entry in index.entries)
    starts = _names(entry.summary.get("start") or {} for entry in index.entries)
    swept = _names(entry.options for entry in index.entries)
    rows = []
    for entry in index.entries:
        summary = entry.summary
        final, start = summary.get("final") or {}, summary.get("start") or {}
        identity = {"run": entry.run, "arm": entry.arm, "algorithm": entry.algorithm, "seed": entry.seed}
        outcome = {"status": entry.status, "steps": summary.get("steps", 0)}
        outcome |= {name: final.get(name) for name in finals or [index.metric]}
        outcome |= {f"start/{name}": start.get(name) for name in starts}
        outcome["diverged"] = summary.get("diverged")
        rows.append(identity | option_cells(entry.options, swept, identity | outcome) | outcome)
    return rows


def ranking_rows(points: Sequence[RankedPoint]) -> list[Row]:
    """Return a row for each of `rank`'s points. All have the same keys, with NaN where there is no figure."""
    swept = _names(point.options for point in points)
    rows = []
    for place, point in enumerate(points, 1):
        versus = point.versus_best
        identity = {"rank": place, "label": point.label, "arm": point.arm}
        figures: Row = {"finished": len(point.scores), **point.shortfalls}
        intervals = {"mean": point.mean, "iqm": point.interquartile_mean, "difference": versus.difference}
        for name, (value, low, high) in intervals.items():
            figures |= {name: value, f"{name}_low": low, f"{name}_high": high}
        figures |= {"probability": versus.probability, "p_value": versus.p_value, "verdict": _verdict(point, place)}
        rows.append(identity | option_cells(point.options, swept, identity | figures) | figures)
    return rows


def print_ranking(path: epath.PathLike, console: Console) -> None:
    """Print the ranked table. `console` comes from `plain_console`, so that users' text is not taken for markup."""
    index = read_index(path)
    points = rank(index)
    (place, setting, *figures, verdict), *rows = _cells(points, "+-")
    numbers = [Column(name, justify="right", no_wrap=True) for name in (place, *figures)]
    columns = numbers[0], Column(setting, overflow="fold"), *numbers[1:], Column(verdict, no_wrap=True)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(printable(_title(index, "+-")))
    console.print(table, "")
    for sentence in (*_conclusions(points), *_caveats(points, index.metric)):
        console.print(printable(sentence))


def _title(index: Index, plus_minus: str) -> str:
    direction = "lowest" if index.minimize else "highest"
    return f"Final {index.metric}, {direction} first ({plus_minus} is a 95% interval over seeds)"


def _cells(points: Sequence[RankedPoint], plus_minus: str) -> list[list[str]]:
    """Return the ranked table as people read it, with its header first."""
    decimals, rows = _decimals(points), [["#", "setting", "mean", "IQM", "seeds", "against #1"]]
    for place, point in enumerate(points, 1):
        verdict = _verdict(point, place)
        figures = (
            _with_margin(point.mean, decimals, plus_minus),
            f"{point.interquartile_mean.value:.{decimals}f}" if point.scores else "-",
            f"{len(point.scores)}/{len(point.entries)}",
        )
        rows.append([str(place), point.label, *figures, "worse" if verdict in ("higher", "lower") else verdict])
    return rows


def _verdict(point: RankedPoint, place: int) -> str:
    for reason, count in point.shortfalls.items():
        if count:
            return reason
    return "best" if place == 1 else point.versus_best.verdict


def _conclusions(points: Sequence[RankedPoint]) -> Iterator[str]:
    best = points[0]
    verdicts = [_verdict(point, place) for place, point in enumerate(points, 1) if point.is_complete][1:]
    tied = [f"#{place}" for place, verdict in enumerate(verdicts, 2) if verdict == "within noise"]
    if not best.is_complete:
        yield "No setting has a result for every seed, so none is the best."
    elif len(best.scores) < FEWEST_SEEDS or "too few seeds" in verdicts:
        yield f"Too few seeds to tell a difference from noise: that takes {FEWEST_SEEDS} or more."
    elif tied:
        yield (
            f"{', '.join(tied)} {'is' if len(tied) == 1 else 'are'} within noise of #1: {len(best.scores)} seeds "
            f"cannot show which is better. More seeds{', or fewer settings,' * (len(verdicts) > 1)} show smaller gaps."
        )
    elif verdicts:
        yield "#1 beats every other complete setting by more than the noise between seeds."


def _caveats(points: Sequence[RankedPoint], metric: str) -> Iterator[str]:
    failed = [(place, point) for place, point in enumerate(points, 1) if point.diverged]
    for place, point in failed[:_FAILURES_SHOWN]:
        seed, reason = next(iter(point.diverged.items()))
        yield f"#{place} diverged on {len(point.diverged)} of {len(point.entries)} seeds (seed {seed}: {reason})."
    if len(failed) > _FAILURES_SHOWN:
        yield f"{RESULTS} has the reason for each run that diverged."
    runs = sum(len(point.entries) for point in points)
    if unscored := sum(len(point.unscored) for point in points):
        yield f"{unscored} of {runs} runs ended with no value for {metric}."
    if leaky := sum(bool((x.summary.get("final") or {}).get(TRAINED_ON)) for point in points for x in point.entries):
        yield f"NOT HELD OUT: {leaky} of {runs} runs were scored on prompts that they trained on."
    if unfinished := sum(len(point.unfinished) for point in points):
        yield f"{unfinished} of {runs} runs did not finish."
    if any(point.scores and not point.is_complete for point in points):
        yield "A setting that lacks a seed ranks below all complete ones, and its figures leave that seed out."


def _decimals(points: Sequence[RankedPoint]) -> int:
    """Choose how many decimals to show: three, or more for a metric as small as a KL divergence."""
    largest = max((abs(point.mean.value) for point in points if point.scores), default=0)
    return min(8, max(3, 2 - math.floor(math.log10(largest)))) if largest else 3


def _with_margin(interval: Interval, decimals: int, plus_minus: str) -> str:
    value, margin = interval.value, interval.high - interval.value
    return f" {plus_minus} ".join(f"{x:.{decimals}f}" for x in (value, margin) if not math.isnan(x)) or "-"


def _names(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in (rows[0], *(row.values() for row in rows)))
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> Any:
    """Prepare a value for a CSV file. A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_SIGNS):
        return f"'{value}"
    return None if isinstance(value, float) and math.isnan(value) else value
