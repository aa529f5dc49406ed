"""The length of wrong answers, under GRPO and Dr. GRPO.

The bias acts on a policy that goes on failing and can tell when it has, so the task is a game of chance in two turns.
The model names one of eight letters, of which a hidden half win. It is told whether it has won, and then writes any
number of dots, which the reward does not read. In the demonstrations each dot is followed by another with chance 0.85,
after a win or a loss. Neither method has a KL term. No policy can win more often, so there is no score to tune by, and
both have the same learning rate. Lengths are means over the training samples of each eighth of the run.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_lines
from experiments.harness.trial import QUICK, Trial
from experiments.harness.values import after, average, best_arm, by_seed, first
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
    "mixed": Precondition(
        "the larger of the two arms' shares of groups that tie, in the second half",
        best_arm("frac_reward_zero_std", step=_LATE),
        below=0.5,
    ),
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
_BOTH: dict[str, Any] = {"names": ["grpo", "dr-grpo"], "rates": [1.5e-4]}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**_BOTH, "seeds": 8, "prompts_per_step": 8, "steps": 64, "base": {"warm_start_steps": 200}},
    "quick": {**QUICK, "names": ["grpo"], "base": {"warm_start_steps": 0}},
    "large": {**_BOTH, "seeds": 20, "prompts_per_step": 64, "steps": 300}
    | {"base": {"model": "small", "warm_start_steps": 200}},
}
LETTERS = list("abcdefgh")


class Lottery:
    def reset(self, row: Any) -> str:
        self.winners = row["winners"]
        self.has_won: bool | None = None
        return row["prompt"]

    def step(self, action: str) -> tuple[str, float, bool]:
        if self.has_won is not None:
            return "", float(self.has_won), True
        self.has_won = action in self.winners
        return "+" if self.has_won else "-", 0.0, False


def demonstrate(row: Any, rng: np.random.Generator) -> list[str]:
    return [str(rng.choice(LETTERS)), "." * min(rng.geometric(0.15) - 1, 31)]


def lottery() -> rlx.Task:
    """No prompt comes twice in a run, so its winners cannot be learned."""
    rng = np.random.default_rng(0)
    rows = [{"prompt": f"{n:05}=", "winners": rng.permutation(LETTERS)[:4].tolist()} for n in range(20_000)]
    limits = {"max_turns": 2, "max_turn_tokens": 32, "max_new_tokens": 72, "eval_samples": 1}
    return rlx.Task(rows[16:], rows[:8], (), demonstrate, limits, test=rows[8:16], environment=Lottery)


def measure(trial: Trial, base: dict[str, Any], names: list[str], **options: Any) -> pd.DataFrame:
    arms = {name: {"algorithm": name, **({"kl_coef": 0} if name == "grpo" else {})} for name in names}
    trial.compare(arms, [], model=trial.base_model(**base, task=lottery), task=lottery, **options)
    log = rlx.results(trial.compared).query("step > 0")
    steps = log[["arm", "seed", "correct", "frac_reward_zero_std"]].assign(
        step=np.ceil(8 * log["step"] / options["steps"]) * options["steps"] / 8,
        right_tokens=log["completions/mean_right_length"] * log["correct"],
        wrong_tokens=log["completions/mean_wrong_length"] * (1 - log["correct"]),
    )
    return steps.groupby(["arm", "seed", "step"], as_index=False, sort=False).mean()


def draw(figure: Figure, values: pd.DataFrame) -> None:
    values = values.assign(
        wrong=values["wrong_tokens"] / (1 - values["correct"]), right=values["right_tokens"] / values["correct"]
    )
    wrong, right, correct = figure.subplots(1, 3)
    right.sharey(wrong)
    draw_lines(wrong, values, "step", "wrong", "tokens in a wrong answer")
    draw_lines(right, values, "step", "right", "tokens in a right answer")
    draw_lines(correct, values, "step", "correct", "share of training samples right")
    correct.legend()
