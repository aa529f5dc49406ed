"""Run one figure, and write its files."""

import json
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.harness import catalog, drawing, record
from experiments.harness.trial import Trial
from rlx import UserError

_PILOT_SEEDS = 2
_SEEDS_IN_A_BLOCK, _BLOCKS = 1000, 100_000


def run(name: str, size: str, out: Path) -> record.Record:
    """Measure on fresh seeds, and judge."""
    values, sittings = _measure(name, size, out, is_pilot=False)
    for ending in ("json", *record.PICTURES):  # So that new values never lie beside an older run's verdict.
        (out / f"{name}.{ending}").unlink(missing_ok=True)
    if "seed" in values:  # Beside rows that have none, seeds are floats, which would be rounded like the rest.
        values = values.astype({"seed": "Int64"})
    values.to_csv(out / f"{name}.csv", index=False, float_format="%.7g")
    result = record.derived(name, size, record.read_values(out / f"{name}.csv"))
    result |= {"commits": list(dict.fromkeys(sitting["commit"] for sitting in sittings)), **record.environment()}
    result |= {"seconds": round(sum(sitting["seconds"] for sitting in sittings), 1), "sittings": len(sittings)}
    (out / f"{name}.json").write_text(json.dumps(result, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    redraw(name, out)
    return result


def pilot(name: str, size: str, out: Path) -> record.Record:
    """Measure the preconditions on the pilot seeds. No effect is computed, so none can guide the choice of setting."""
    values, _ = _measure(name, size, out, is_pilot=True)
    return record.measured_preconditions(catalog.load(name).PRECONDITIONS, values.reset_index(drop=True))


def redraw(name: str, out: Path) -> None:
    if not (stored := out / f"{name}.json").is_file():
        raise UserError(f"{out} holds no result of this figure to draw")
    result = json.loads(stored.read_bytes())
    values = record.read_values(out / f"{name}.csv")
    drawing.write_pictures(catalog.load(name), values, out / name, result["size"] == "quick")


def _measure(name: str, size: str, out: Path, is_pilot: bool) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Return the values, and the commit and the time of each sitting that went into them."""
    figure = catalog.load(name)
    if size not in figure.SETTINGS:
        raise UserError(f"this figure has no --{size} size")
    setting = dict(figure.SETTINGS[size])
    # Each setting has a folder and a block of seeds of its own, so seeds that have judged one never judge another.
    block = 1 + zlib.crc32(json.dumps([name, setting], sort_keys=True).encode()) % _BLOCKS
    commit, is_gallery = record.commit(), out.resolve() == catalog.COMMITTED
    if is_gallery and commit == record.UNCOMMITTED:
        raise UserError("the gallery records the commit of each result, so commit the code first")
    runs = catalog.ROOT / "runs" / "figures" if is_gallery else out / "runs"
    folder, start = runs / f"{name}-{size}-{block}", block * _SEEDS_IN_A_BLOCK
    _prepare(out)
    folder.mkdir(parents=True, exist_ok=True)
    pilots, fresh = range(setting.pop("pilot_seeds", _PILOT_SEEDS)), range(start, start + setting.pop("seeds", 0))
    trial = Trial(folder, pilots if is_pilot else fresh, pilots, getattr(figure, "UNEQUAL", {}))

    log, started = folder / "sittings.json", time.perf_counter()
    sittings = [*(json.loads(log.read_bytes()) if log.exists() else []), {"commit": commit, "seconds": 0}]
    log.write_text(json.dumps(sittings))
    try:
        return figure.measure(trial, **setting), sittings
    finally:
        sittings[-1]["seconds"] = time.perf_counter() - started
        log.write_text(json.dumps(sittings))


def _prepare(out: Path) -> None:
    """Find out before the run, and not after it, that its results have nowhere to go."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UserError(f"cannot write in --out {out}: {error.strerror}") from error
