"""A judge's liking for a position, and what asking in both orders does about it.

Each seed teaches a tiny model by SFT to say which of two tunes is better. Three quarters of the better tunes in its
lessons are shown as A, and it is not taught for long, so it leans on the position. `rlx label` then asks
it about new pairs, in both orders. Accuracy in one order is the mean over the two orders, as if each pair's were drawn
at random. Averaging two passes may also help a judge that has no bias, which this figure does not separate. Bars are
95% intervals over seeds.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_points
from experiments.harness.trial import Trial
from experiments.harness.tunes import as_judge, comparisons, judges_lessons, write_rows
from experiments.harness.values import average, gap
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "Where a judge prefers a position, asking in both orders and averaging makes its labels more accurate."
SOURCE = "RLAIF, arXiv:2309.00267"
PRECONDITIONS = {
    "skill": Precondition(
        "the judge's accuracy in one order", average("accuracy", arm="one order"), above=0.6, below=0.95
    ),
    "bias": Precondition("share of the questions that it answers with A", average("picks_a"), above=0.55),
}
CRITERIA = {
    "swapped": Criterion(
        "the judge's accuracy, in both orders less in one",
        gap("accuracy", "both orders", "one order"),
        above=0,
        matters=0.01,
    )
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"steps": 600, "pairs": 1000, "seeds": 6},
    "quick": {"steps": 2, "pairs": 4, "seeds": 1},
}
_NOTES = 3


def _question(pair: dict[str, str]) -> tuple[str, ...]:
    """Leave out the title, which has no bearing on the answer."""
    return pair["prompt"][-1], pair["chosen"], pair["rejected"]


def measure(trial: Trial, steps: int, pairs: int) -> pd.DataFrame:
    taught = comparisons(32 * steps, _NOTES, seed=0)
    seen = set(map(_question, taught))
    new = [x for x in comparisons(pairs, _NOTES, seed=1 if trial.is_pilot else 2) if _question(x) not in seen]
    lessons = judges_lessons(trial.folder, taught, share_in_a=0.75)
    judges = trial.sweep("judges", {"judge": {"algorithm": "sft"}}, **lessons, steps=steps, runs_per_batch=1)
    asked, found = write_rows(judges.path.parent / "pairs.jsonl", new), []
    for run, seed in judges.results[["run", "seed"]].itertuples(index=False):
        out = asked.with_name(f"labels-{seed}.jsonl")
        rlx.label(pairs=asked, out=out, resume=True, **as_judge(judges.path / run, trial.folder))
        found += [{"seed": seed, **row} for row in accuracies(pd.read_json(out, lines=True))]
    return pd.DataFrame(found)


def accuracies(labels: pd.DataFrame) -> list[dict[str, Any]]:
    """Score the labels, whose `chosen` is now the judge's choice, and whose `earlier_preference` is the truth."""
    of_a = labels[["p_a_chosen_first", "p_a_rejected_first"]].to_numpy().T
    is_chosen_better = labels["earlier_preference"].to_numpy() > 0.5

    def accuracy(for_chosen: Any) -> float:
        return float(((for_chosen > 0.5) == is_chosen_better).mean())

    return [
        {"arm": "one order", "accuracy": accuracy(np.array([of_a[0], 1 - of_a[1]])), "picks_a": (of_a > 0.5).mean()},
        {"arm": "both orders", "accuracy": accuracy(labels["preference"].to_numpy())},
    ]


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(9, 2.4)
    position, accuracy = figure.subplots(1, 2)
    draw_points(position, values.dropna(subset="picks_a"), "picks_a", "share of the questions answered with A")
    draw_points(accuracy, values, "accuracy", "share of the labels that are right")
    for axes in (position, accuracy):
        axes.axvline(0.5, color="grey", linestyle=":")
