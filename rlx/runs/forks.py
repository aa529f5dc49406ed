"""Find the checkpoint that `--fork RUN[@STEP]` names, and copy that run's history into the fork's folder."""

import contextlib
import dataclasses
import os
import pathlib
import re
from typing import Any

from rlx.config.schema import Values
from rlx.errors import UserError, explaining
from rlx.io import storage
from rlx.runs.folder import METRICS, REFIT_LABELS, ROLLOUTS, SAMPLES, RunFolder
from rlx.runs.saved import OWN_LOOP, SavedRun, find_run, open_run


@dataclasses.dataclass(frozen=True)
class Origin:
    """The run and the step from which a fork goes on."""

    run: SavedRun
    step: int

    def __str__(self) -> str:
        return f"{storage.absolute(self.run.folder.path)}@{self.step}"


def _readings(spec: Any) -> list[tuple[str, str]]:
    """List the ways to read `spec` as a folder and a step, since a folder's name may hold an @ too."""
    if not isinstance(spec, str | os.PathLike) or not os.fspath(spec):
        raise UserError(f"--fork takes RUN or RUN@STEP, not {spec!r:.60}")
    whole, (path, _, step) = os.fspath(spec), os.fspath(spec).rpartition("@")
    is_split = path and "/" not in step and isinstance(spec, str | pathlib.PurePath)  # A Run is only a folder.
    readings = [(whole, "last"), *([(path, step)] if is_split else [])]
    return readings[::-1] if re.fullmatch(r"\d+|last|best", step) else readings


def _is_run(path: str) -> bool:
    return find_run(storage.locate(path)) is not None


def open_origin(spec: Any) -> Origin:
    readings = _readings(spec)
    path, chosen = next((each for each in readings if _is_run(each[0])), readings[0])
    with explaining("--fork", UserError):
        run = open_run(storage.locate(path))
        if run.options.get("algorithm") == OWN_LOOP:
            raise UserError(f"{run} was saved by a loop of your own, so give it as --model")
        last = run.step("last")
    steps, best = run.checkpoints.steps(), (run.summary.get("best") or {}).get("step")
    if (step := int(chosen) if chosen.isdecimal() else {"last": last, "best": best}.get(chosen)) not in steps:
        raise UserError(
            f"--fork: {run} has no checkpoint {chosen}, only those of the steps {', '.join(map(str, steps))}. "
            "Its --checkpoint-every and --keep-checkpoints decide which are kept"
        )
    return Origin(run, step)


def has_origin(spec: Any) -> bool:
    with contextlib.suppress(UserError):
        return bool(open_origin(spec))
    return False


def is_same_fork(spec: Any, stored: Any) -> bool:
    """Tell whether `spec` could have made the fork that `stored` it. Its parent may have gone on, moved or gone."""
    if not isinstance(stored, str):
        return False
    parent, _, step = stored.rpartition("@")

    def is_parent(path: str) -> bool:
        now, then = storage.absolute(path), storage.absolute(parent)
        return now == then or (now.name == then.name and not (_is_run(path) and _is_run(parent)))

    return any(chosen in (step, "last", "best") and is_parent(path) for path, chosen in _readings(spec))


def refuse_own_folder(spec: Any, folder: RunFolder) -> None:
    is_own = spec is not None and storage.absolute(folder.path) in (storage.absolute(x) for x, _ in _readings(spec))
    if is_own and folder.is_taken() and not is_same_fork(spec, folder.read_options().get("fork")):
        raise UserError(f"a fork is a new run, and --out {folder.path} is its parent: choose another --out")


def copy_history(origin: Origin, folder: RunFolder, facts: Values, keeps_results: bool, keeps_rollouts: bool) -> None:
    """Write the parent's logs up to the step, as if the fork had paused there. Its best step is not among them."""
    parent, step, summary = origin.run.folder, origin.step, origin.run.summary
    names = [METRICS, SAMPLES, *([ROLLOUTS] if keeps_rollouts else [])]
    logs = {name: [x for x in parent.read_rows(name) if x["step"] <= step] for name in names}
    logs[REFIT_LABELS] = [row for row in parent.read_rows(REFIT_LABELS) if row["refit_step"] < step]
    history: dict[str, Any] = {name: summary[name] for name in ("score", "start", "start_step") if name in summary}
    if not keeps_results:
        rows = [{name: x for name, x in row.items() if not name.startswith("eval/")} for row in logs[METRICS]]
        logs, history = logs | {METRICS: rows, SAMPLES: []}, {"start": None}
    for name in filter(logs.get, logs):
        folder.write_rows(name, logs[name])
    advice = [each for each in summary.get("advice", ()) if keeps_results and each["step"] <= step]
    unknown = dict.fromkeys(("start", "final", "best", "diverged", "stopped"))
    folder.write_summary({**facts, "steps": step, **unknown, **history, "advice": advice})
