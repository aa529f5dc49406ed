"""Gather what a page shows: its lines, their runs, their options and advice, and what had to be left out."""

import dataclasses
import datetime
import itertools
import re
from collections.abc import Sequence
from typing import Any

from rlx.io import storage
from rlx.io.credentials import scrubbed
from rlx.plots import legends, style
from rlx.plots.curves import is_crowded
from rlx.plots.study import HELD_OUT, Line, Study, comparable, final_mean
from rlx.runs.folder import CONFIG, METRICS, ROLLOUTS, SAMPLES
from rlx.runs.sweep_index import Entry, option_text
from rlx.viewer import curves
from rlx.viewer.completions import pack_logs

MAX_RUNS, MAX_METRICS = 256, 160
_MAX_CHARACTERS = 2000  # Of an option's value.


def contents(study: Study) -> dict[str, Any]:
    """Return the page's data, which base.js calls `DATA`."""
    lines, best_first = _choose_lines(study)
    runs = [run for line in lines for run in line.runs]
    names, shown = curves.metric_names(runs, study.metric)
    metrics = names[:MAX_METRICS]
    points = curves.points_per_curve(len(runs) * len(metrics))
    # Every line's first seed comes before any line's second, in case not all runs' completions fit.
    by_seed = [run for seeds in itertools.zip_longest(*(line.runs for line in best_first)) for run in seeds if run]
    rollouts, samples = pack_logs(by_seed, ROLLOUTS), pack_logs(by_seed, SAMPLES)

    coloured, limits = legends.in_colour(study, lines)
    looks = dict(zip((line.name for line in coloured), style.looks([line.setting for line in coloured]), strict=True))
    if len(runs) < len(study.runs):
        limits.append(f"This page holds {len(runs)} of {len(study.runs):,} runs: those of the best settings.")
    if len(metrics) < len(names):
        limits.append(f"This page holds {len(metrics)} of {len(names):,} metrics.")
    has_namesakes = len({run.run for run in runs}) < len(runs)
    return {
        "title": ", ".join(storage.absolute(source).name for source in study.sources),
        "written": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "score": style.metric_words(study.metric),
        "limits": limits,
        "shown": shown,
        "metrics": [curves.pack_metric(lines, metric, points) for metric in metrics],
        "differing": _differing(runs),
        "lines": [
            {"name": line.name, "final": _final(line, study.metric), **_look(looks.get(line.name), coloured)}
            for line in lines
        ],
        "runs": [
            _describe(run)
            | {"id": str(run.folder.path) if has_namesakes else run.run, "line": place}
            | {"options": [(name, _text(value)) for name, value in scrubbed(run.config).items()]}
            | {"curves": curves.pack_run(run, metrics, points), "rollouts": rollouts[run], "samples": samples[run]}
            for place, line in enumerate(lines)
            for run in line.runs
        ],
    }


def _choose_lines(study: Study) -> tuple[list[Line], list[Line]]:
    """Return the lines that fit on a page, in the legend's order and with the best first. Seeds stay together."""
    lines = [dataclasses.replace(line, runs=line.runs[:MAX_RUNS]) for line in study.lines()]
    ranked = sorted(lines, key=lambda line: legends.rank(study, line))
    best = ranked[: sum(total <= MAX_RUNS for total in itertools.accumulate(len(line.runs) for line in ranked))]
    return best if is_crowded(lines) or len(best) < len(lines) else lines, best


def _look(look: dict[str, Any] | None, coloured: Sequence[Line]) -> dict[str, Any]:
    """Return a line's colour, or None for grey. On a screen it needs dashes only where the colours run out."""
    is_dashed = look is not None and is_crowded(coloured) and look["linestyle"] != "-"
    return {
        "colour": look and style.COLOURS.index(look["color"]),
        "dashes": [round(2 * length) for length in look["linestyle"][1]] if look and is_dashed else [],
    }


def _final(line: Line, metric: str) -> dict[str, Any]:
    count, interval = final_mean(line.runs, metric)
    results = line.runs[0].summary["final"] if count == len(line.runs) == 1 else {}
    return {"count": count, **interval._asdict(), "stderr": results.get(f"{metric.removeprefix(HELD_OUT)}_stderr")}


def _describe(run: Entry) -> dict[str, Any]:
    """Say how far a run has come, and list its events: a fork, advice, and an early end."""
    summary = run.summary
    last = max(run.rows[-1]["step"] if run.rows else 0, summary.get("steps") or 0)
    events = [{"kind": "advice", "step": each["step"], "text": each["text"]} for each in summary.get("advice") or []]
    if fork := re.fullmatch(r"(?:.*/)?(.*)@(\d+)", str(run.config.get("fork")), re.DOTALL):
        events.insert(0, {"kind": "fork", "step": int(fork[2]), "text": f"Forked from {fork[1]}."})
    events += [{"kind": end, "step": last, "text": summary[end]} for end in ("stopped", "diverged") if summary.get(end)]
    status = "stopped" if summary.get("stopped") else run.status if run.folder.has(METRICS) else "not started"
    return {"seed": run.seed, "status": status, "last": last, "events": events}


def _differing(runs: Sequence[Entry]) -> list[str]:
    """Name the options that differ, with the swept ones first. A run that has not started has only those."""
    started = {run for run in runs if run.folder.has(CONFIG)}

    def values(name: str) -> set[str]:
        return {comparable(run.config.get(name)) for run in runs if name in run.config or run in started}

    swept = [name for run in runs for name in run.options]
    names = dict.fromkeys([*swept, *(name for run in runs for name in run.config if name != "seed")])
    return [name for name in names if len(values(name)) > 1]


def _text(value: Any) -> str:
    try:
        text = option_text(value)
    except TypeError:  # YAML has dates, and JSON has none.
        text = str(value)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}… ({len(text):,} characters in all)"
