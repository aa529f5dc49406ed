"""Record what a run has measured so far, in metrics.jsonl, samples.jsonl and summary.json."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlx.runs.folder import METRICS, SAMPLES, RunFolder

LOWER_IS_BETTER = {"loss"}
NOTHING_SCORED = "nothing was scored: every reward returned None or NaN for every completion"
_RECENT_STEPS = 100


class Evaluation(NamedTuple):
    results: dict[str, Any]
    samples: list[dict[str, Any]]


def as_reported(results: Mapping[str, Any]) -> dict[str, Any]:
    """Return results as summary.json has them, with None for what was not measured."""
    return {name: None if math.isnan(x) else x for name, x in results.items()}


def is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


class Record:
    """A run's measurements. The newest row is held back until the next or `flush`, as an evaluation may join it."""

    def __init__(
        self,
        folder: RunFolder,
        facts: dict[str, Any],
        score: str,
        resumed_step: int | None,
        track: Callable[[dict[str, Any]], None],
    ) -> None:
        earlier = {} if resumed_step is None else folder.read_summary()
        if earlier.get("start") and score not in earlier["start"]:  # The first release did not measure every score.
            score = earlier["score"]
        self._folder, self._score, self._track = folder, score, track
        self.rows: list[dict[str, Any]] = []
        self.summary = {**facts, "score": score, "steps": 0, "resumed_from_step": resumed_step}
        self.summary |= {"start": None, "final": None, "best": None, "diverged": None, "stopped": None}
        if not earlier.get("final") and earlier.get("steps") == resumed_step:  # It was killed while it was stopping.
            self.summary["stopped"] = earlier.get("stopped")
        self.summary["advice"] = [each for each in earlier.get("advice", ()) if each["step"] <= resumed_step]
        self.samples: list[dict[str, Any]] = []
        self.final: tuple[int, dict[str, Any]] | None = None  # The last step and its results.
        if resumed_step is not None:
            # Steps after the checkpoint will be taken again, and must be logged once.
            self.rows = [row for row in folder.read_rows(METRICS) if row["step"] <= resumed_step]
            self.samples = [row for row in folder.read_rows(SAMPLES) if row["step"] <= resumed_step]
            self.summary |= {name: earlier[name] for name in ("start", "start_step") if name in earlier}
        folder.write_rows(METRICS, self.rows)
        folder.write_rows(SAMPLES, self.samples)
        self._written = len(self.rows)
        self._resumed_step, self._earlier = resumed_step or 0, earlier
        # The evaluation with which an earlier command ended may be in no row.
        best = dict(earlier.get("best") or {})
        self._earlier_best = {best.pop("step"): best} if best and best["step"] <= self._resumed_step else {}
        self._evaluated = {earlier.get("start_step", 0): self.summary["start"]} if self.summary["start"] else {}
        for row in self.rows:
            if f"eval/{score}" in row:
                results = {k.removeprefix("eval/"): v for k, v in row.items() if k.startswith("eval/")}
                self._evaluated[row["step"]] = results

    @property
    def missing_steps(self) -> str | None:
        """A description of the steps up to the checkpoint that metrics.jsonl has lost, if there are any."""
        missing = sorted(set(range(1, self._resumed_step + 1)) - {row["step"] for row in self.rows})
        return f"{len(missing)} of the steps {missing[0]} to {missing[-1]}" if missing else None

    @property
    def recent_rows(self) -> list[dict[str, Any]]:
        """The latest rows, without those of a fork's parent that measured something else."""
        return [row for row in self.rows[-_RECENT_STEPS:] if row["step"] > self.summary.get("start_step", 0)]

    def keep_final(self) -> bool:
        """Tell whether the run had ended at the resumed step, and if so keep its results, on which others may rest."""
        if has_ended := bool(self._earlier.get("final")) and self._earlier["steps"] == self._resumed_step:
            self.summary |= self._earlier | {"resumed_from_step": self._resumed_step}
            self._folder.write_summary(self.summary)
        return has_ended

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self._track(row)
        self._write_up_to(len(self.rows) - 1)

    def add_advice(self, step: int, text: str) -> bool:
        """Keep a warning, and tell whether it is the first of its kind, whatever its figures."""
        kinds = [re.sub(r"\d", "", each) for each in (text, *(x["text"] for x in self.summary["advice"]))]
        if is_new := kinds[0] not in kinds[1:]:
            self.summary["advice"].append({"step": step, "text": text})
        return is_new

    def is_evaluated(self, step: int) -> bool:
        return step in self._evaluated

    def add_evaluation(self, step: int, evaluation: Evaluation, scheduled: bool, rollouts: Sequence[Any] = ()) -> None:
        """Log an evaluation. An unscheduled one stays out of the metrics, so that pausing a run changes no row."""
        samples = [{"step": step, **sample} for sample in evaluation.samples]
        if not self.samples or self.samples[-1]["step"] != step:
            self.samples += samples
            self._folder.append_rows(SAMPLES, samples)
        named = {f"eval/{name}": value for name, value in evaluation.results.items()}
        self._track({"step": step, **named, "samples": samples, "rollouts": [x for x in rollouts if x["step"] == step]})
        if step == 0 or self.summary["start"] is None:  # A fork may measure other things than its parent did.
            self.summary |= {"start": evaluation.results, **({"start_step": step} if step else {})}
            scheduled = True
        if scheduled:
            self._evaluated[step] = evaluation.results
        if scheduled and step:
            if not self.rows or self.rows[-1]["step"] != step:  # The file was cut short.
                self.rows.append({"step": step})
            self.rows[-1] |= named
            if self._written == len(self.rows):  # A run that was stopped during this evaluation.
                self._folder.write_rows(METRICS, self.rows)

    def evaluations(self) -> dict[int, dict[str, Any]]:
        """Return the held-out results by step."""
        return dict(sorted((self._earlier_best | self._evaluated | dict([self.final] if self.final else [])).items()))

    def best_step(self, among: list[int]) -> int | None:
        """Return the evaluated step with the best score, and the latest of equals."""
        sign = -1 if self._score in LOWER_IS_BETTER else 1
        found = (
            (results.get(self._score, math.nan), step) for step, results in self.evaluations().items() if step in among
        )
        scores = [(sign * score, step) for score, step in found if is_finite(score)]
        return max(scores)[1] if scores else None

    def flush(self, step: int, best_step: int | None) -> None:
        self._write_up_to(len(self.rows))
        self._folder.flush()
        self.summary["steps"] = step
        self.summary["best"] = None if best_step is None else {"step": best_step, **self.evaluations()[best_step]}
        self._folder.write_summary(self.summary)

    def finish(self) -> None:
        """Write the final results. Call it after the last save, so that they always have their checkpoint."""
        assert self.final is not None
        self.summary["final"] = self.final[1]
        self._folder.write_summary(self.summary)

    def _write_up_to(self, count: int) -> None:
        self._folder.append_rows(METRICS, self.rows[self._written : count])
        self._written = max(count, self._written)
