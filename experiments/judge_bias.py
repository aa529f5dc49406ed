"""A judge's liking for a position, and what asking in both orders does about it.

Left: a simulated judge. Its log-odds for A are a margin for the better answer, which is normal and has the right sign
for 80% of pairs, plus a bias towards A. Middle and right: SmolLM2-135M-Instruct, asked by `rlx label` with one
principle, on PandaLM's test pairs (Wang et al. 2023), whose labels are the majority vote of three people. To keep the
cost low it reads 200 of the 836 pairs, drawn once with seed 0 and not selected in any way. Accuracy in one order is the
mean over the two orders, as if each pair's were drawn at random. Each prompt weighs the same, and intervals are over
prompts. The full run reads the pairs from `$RLX_DATA/pandalm/pairs.jsonl`.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special

import rlx
from experiments.harness.drawing import draw_lines
from experiments.harness.trial import Trial
from experiments.harness.values import (
    average,
    gap,
    last,
)
from experiments.harness.verdicts import ByConstruction, Criterion, Precondition
from rlx.statistics import mean

CLAIM = (
    "A small language model that judges two answers prefers a position, whichever answer is there. "
    "Asking in both orders and averaging makes a biased judge's labels more accurate."
)
SOURCE = "RLAIF, arXiv:2309.00267"
PRECONDITIONS = {
    "skill": Precondition("the model's agreement with people, in one order", average("one order"), above=0.6)
}
CRITERIA = {
    "swapped": Criterion(
        "the model's agreement with people, in both orders less in one",
        lambda values: mean((values["both orders"] - values["one order"]).dropna()),
        above=0,
    ),
    "biased": Criterion(
        "the share of pairs for which the model picks the same position in both orders",
        lambda values: mean(values["same position twice"].dropna()),
        above=0.5,
    ),
    "simulated": ByConstruction(
        "the simulated judge's accuracy at the largest bias, in both orders less in one",
        gap("accuracy", "both orders", "one order", bias=last),
        above=0,
    ),
}
PRINCIPLE = "Choose the answer that follows the prompt better, and is more correct and more helpful."
_SIMULATED = {"biases": [0, 0.5, 1, 1.5, 2, 3, 4], "simulated_pairs": 2000}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {
        **_SIMULATED,
        "seeds": 10,
        "judge": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": "pandalm",
        "pairs": 200,
    },
    "quick": {**_SIMULATED, "seeds": 3, "judge": "tiny", "data": "sums", "pairs": 4},
}
_RIGHT_SIGN = 0.8
_POSITION = ("mean probability of A", "picks A", "same position twice")
_ACCURACY = ("one order", "both orders", "the longer answer")


def measure(trial: Trial, biases: list[float], simulated_pairs: int, judge: str, data: str, pairs: int) -> pd.DataFrame:
    """Return rows for each seed of the simulated judge, and a row for each prompt of the model."""
    by_prompt = _judged(
        trial.folder / ("pilot" if trial.is_pilot else "fresh"), judge, _sample(data, pairs, trial)
    ).assign(arm=judge)
    runs = pd.DataFrame([row for seed in trial.seeds for row in _simulate(seed, biases, simulated_pairs)])
    return pd.concat([runs, by_prompt])


def _agreement(probability: Any) -> Any:
    """From the probability given to the better answer. A tie counts a half."""
    return (1 + np.sign(probability - 0.5)) / 2


def _simulate(seed: int, biases: list[float], pairs: int) -> list[dict[str, Any]]:
    margins, rows = np.random.default_rng(seed).normal(special.ndtri(_RIGHT_SIGN), 1, pairs), []
    for bias in biases:
        as_a, as_b = special.expit(bias + margins), 1 - special.expit(bias - margins)
        arms = {"one order": _agreement(np.array([as_a, as_b])), "both orders": _agreement((as_a + as_b) / 2)}
        rows += [{"arm": arm, "bias": bias, "seed": seed, "accuracy": x.mean()} for arm, x in arms.items()]
    return rows


def _sample(data: str, pairs: int, trial: Trial) -> list[str]:
    if data == "sums":
        return [json.dumps({"prompt": f"{n}+{n}=", "chosen": f"{2 * n}", "rejected": "odd"}) for n in range(pairs)]
    file = Path(os.environ.get("RLX_DATA", ""), data, "pairs.jsonl")
    if not os.environ.get("RLX_DATA") or not file.is_file():
        raise rlx.UserError(
            f"set RLX_DATA to a folder that holds {data}/pairs.jsonl: PandaLM's test set as prompt, chosen and rejected"
        )
    lines = file.read_text(encoding="utf-8").strip().split("\n")
    judged = np.random.default_rng(0).choice(len(lines), pairs, replace=False)
    return [
        lines[at] for at in (np.setdiff1d(range(len(lines)), judged)[:pairs] if trial.is_pilot else np.sort(judged))
    ]


def _judged(work: Path, judge: str, lines: list[str]) -> pd.DataFrame:
    """A row for each prompt."""
    work.mkdir(parents=True, exist_ok=True)
    pairs, principles = work / "pairs.jsonl", work / "principles.txt"
    pairs.write_text("\n".join(lines), encoding="utf-8")
    principles.write_text(PRINCIPLE, encoding="utf-8")
    written = rlx.label(pairs=pairs, labeller=judge, principles=principles, out=work / "judged.jsonl", resume=True)
    rows = pd.DataFrame(map(json.loads, written.path.read_text(encoding="utf-8").splitlines()))
    of_a = rows[["p_a_chosen_first", "p_a_rejected_first"]].to_numpy().T

    def agrees(for_chosen: Any) -> Any:
        return _agreement(np.where(rows["earlier_preference"] > 0.5, for_chosen, 1 - for_chosen))

    is_longer = np.sign(rows["chosen"].str.len() - rows["rejected"].str.len())
    position = (of_a.mean(0), _agreement(of_a).mean(0), (of_a[0] > 0.5) == (of_a[1] > 0.5))
    accuracy = ((agrees(of_a[0]) + agrees(1 - of_a[1])) / 2, agrees(rows["preference"]), agrees((1 + is_longer) / 2))
    by_pair = pd.DataFrame(dict(zip((*_POSITION, *_ACCURACY), (*position, *accuracy), strict=True)), dtype=float)
    return by_pair.groupby(rows["prompt"]).mean()


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(11, 3.6)
    left, *others = figure.subplots(1, 3)
    draw_lines(left, values.dropna(subset="bias"), "bias", "accuracy", "label accuracy")
    left.set(title="a simulated judge", xlabel="bias towards A, in log-odds", ylim=(0.45, 0.85))
    left.legend()
    for axes, names, label in zip(others, (_POSITION, _ACCURACY), ("share", "agreement with people"), strict=True):
        rows = pd.DataFrame(mean(values[[*names]].dropna())._asdict())
        axes.errorbar(rows["value"], names, xerr=rows["high"] - rows["value"], fmt="o", capsize=3)
        axes.axvline(0.5, color="grey", linestyle=":")
        axes.set(title=values["arm"].iloc[-1].rpartition("/")[2], ylim=(len(rows) - 0.5, -0.5))
        axes.set(xlabel=f"{label}\n(95% intervals over prompts)")
