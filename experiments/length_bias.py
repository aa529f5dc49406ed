"""The length of wrong answers, under GRPO and Dr. GRPO.

An answer is the largest of four digits, followed by any number of dots. The reward reads the digit alone, so nothing in
the task favours a length. Half of the demonstrations have a wrong digit, and each dot is followed by another with
chance 0.85. Neither method has a KL term, and each gets its own learning rate. Lengths are means over the training
samples of each eighth of the run. The bias acts only on wrong answers, so it needs a policy that goes on failing.
"""

from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_lines, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import after, average, by_seed, first
from experiments.harness.verdicts import Criterion, Precondition
from rlx.statistics import mean

CLAIM = "Wrong answers grow longer under GRPO, whose mean over tokens charges a long one less. Dr. GRPO removes that."
SOURCE = "Dr. GRPO, arXiv:2503.20783"
_LATE = after(1 / 2)


def wrong_length(values: pd.DataFrame, arm: str, step: Any) -> pd.Series:
    """Each span counts by its number of wrong answers, since a late one may have none."""
    return by_seed(values, "wrong_tokens", arm, step=step) / (1 - by_seed(values, "correct", arm, step=step))


PRECONDITIONS = {
    "failing": Precondition(
        "share of GRPO's training samples that are right, in the second half",
        average("correct", arm="grpo", step=_LATE),
        above=0.3,
        below=0.7,
    ),
    "tuned": TUNED,
}
CRITERIA = {
    "growth": Criterion(
        "tokens in GRPO's wrong answers, in the second half of training less in the first eighth",
        lambda values: mean(wrong_length(values, "grpo", _LATE) - wrong_length(values, "grpo", first)),
        above=0,
    ),
    "repair": Criterion(
        "tokens in a wrong answer in the second half, under GRPO less under Dr. GRPO",
        lambda values: mean(wrong_length(values, "grpo", _LATE) - wrong_length(values, "dr-grpo", _LATE)),
        above=0,
    ),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "steps": 96, "names": ["grpo", "dr-grpo"], "base": {"model": "tiny", "warm_start_steps": 500}},
    "quick": {**QUICK, "names": ["grpo"], "base": {"warm_start_steps": 0}},
    "large": {**LARGE, "names": ["grpo", "dr-grpo"], "base": {"model": "small", "warm_start_steps": 500}},
}


@rlx.Verifier
def largest_first(prompt: jax.Array, answer: jax.Array) -> jax.Array:
    return answer[0] == prompt[:4].max()


def demonstrate(row: Any, rng: np.random.Generator) -> str:
    right = int(max(row["prompt"][:4]))
    return str(right if rng.random() < 0.5 else (right + rng.integers(1, 10)) % 10) + "." * (rng.geometric(0.15) - 1)


def largest_digit() -> rlx.Task:
    rows = [{"prompt": f"{number:04}="} for number in np.random.default_rng(0).permutation(10_000)]
    return rlx.Task(rows[256:], rows[:128], [largest_first], demonstrate, {"max_new_tokens": 32}, test=rows[128:256])


def measure(trial: Trial, base: dict[str, Any], names: list[str], **options: Any) -> pd.DataFrame:
    arms = {name: {"algorithm": name, **({"kl_coef": 0} if name == "grpo" else {})} for name in names}
    model = trial.base_model(**base, task=largest_digit)
    rates = trial.compare(arms, [], model=model, task=largest_digit, **options)[["arm", "lr", "lr_at_edge"]]
    log = rlx.results(trial.compared).query("step > 0")
    steps = log[["arm", "seed", "correct"]].assign(
        step=np.ceil(8 * log["step"] / options["steps"]) * options["steps"] / 8,
        right_tokens=log["completions/mean_right_length"] * log["correct"],
        wrong_tokens=log["completions/mean_wrong_length"] * (1 - log["correct"]),
    )
    return rates.drop_duplicates().merge(steps.groupby(["arm", "seed", "step"], as_index=False).mean())


def draw(figure: Figure, values: pd.DataFrame) -> None:
    values = with_rates(values).assign(
        wrong=values["wrong_tokens"] / (1 - values["correct"]), right=values["right_tokens"] / values["correct"]
    )
    wrong, right, correct = figure.subplots(1, 3)
    right.sharey(wrong)
    draw_lines(wrong, values, "step", "wrong", "tokens in a wrong answer")
    draw_lines(right, values, "step", "right", "tokens in a right answer")
    draw_lines(correct, values, "step", "correct", "share of training samples right")
    correct.legend()
