"""A pretrained model under GRPO, beside a reward for form alone and a random reward.

The model is SmolLM2-135M-Instruct with a LoRA adapter, and the task is `examples/nth_word.py`: name the word at a given
place in a list of four. The 200 test lists are made of words that no training list has. The control for form pays any
word of the list, and the random one pays half of the answers. The three arms differ only in which reward has weight.
The learning rate is the one that was tried first, and is not tuned. Bands and bars are 95% intervals over seeds.

This setting is the second that was judged. The first had three other seeds and 48 steps, and was inconclusive: its lead
over the random reward was 0.71, with an interval from -0.01 to 1.42.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.catalog import ROOT
from experiments.harness.drawing import draw_lines, draw_points
from experiments.harness.trial import QUICK, Trial
from experiments.harness.values import after, average, gap, last, last_third, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = (
    "RL raises a real model's greedy accuracy on held-out prompts, and neither form nor a random reward explains it."
)
SOURCE = "The controls are those of Spurious Rewards, arXiv:2506.10947"
EXAMPLE = ROOT / "examples" / "nth_word.py"
REWARDS = {"right-answer": "right_word", "form-only": "any_listed_word", "random": "coin"}
GREEDY, RIGHT, IN_FORM = "greedy_accuracy", "rewards/right_word/mean", "rewards/any_listed_word/mean"
PRECONDITIONS = {
    "sometimes": Precondition("greedy accuracy before RL", average(GREEDY, step=0), above=0.02, below=0.5),
    "form": Precondition(
        "share of the form control's answers that are a listed word, in the last third",
        average(IN_FORM, arm="form-only", step=last_third),
        above=0.9,
    ),
}
CRITERIA = {
    "gain": Criterion(
        "greedy accuracy on test prompts, after RL less before",
        gap(GREEDY, {"step": last}, {"step": 0}, arm="right-answer"),
        above=0.15,
    )
}
CRITERIA |= {
    x: Criterion(f"that gain less the gain under the {x} reward", gap(GREEDY, "right-answer", x, step=last), above=0)
    for x in ("form-only", "random")
}
_FULL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "names": [*REWARDS], "rates": [5e-4], "pilot_seeds": 1}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**_FULL, "seeds": 5, "steps": 32, "prompts_per_step": 8},
    "quick": {**QUICK, "model": "tiny", "layers": 1, "names": ["random"], "eval_prompts": 2},
    "large": {**_FULL, "seeds": 10, "steps": 200, "prompts_per_step": 32},
}


def measure(trial: Trial, names: list[str], **options: Any) -> pd.DataFrame:
    arms = {name: {"algorithm": "grpo", "reward_weights": [float(name == x) for x in REWARDS]} for name in names}
    task: dict[str, Any] = {"task": f"{EXAMPLE}:nth_word", "reward": [f"{EXAMPLE}:{x}" for x in REWARDS.values()]}
    ends = trial.compare(arms, [GREEDY], lora_rank=8, kl_coef=0, **task, **options)
    log = rlx.results(trial.compared).query("step > 0")[["arm", "seed", "step", RIGHT, IN_FORM]]
    values = ends[["arm", "seed", "step", GREEDY]].merge(log, how="outer")
    return values.sort_values("arm", key=lambda arm: arm.map(names.index), kind="stable")


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(12, 3.6)
    greedy, right, in_form = figure.subplots(1, 3)
    ends = [select(values, step=0).assign(arm="no RL"), select(values, step=last)]
    draw_points(greedy, pd.concat(ends), GREEDY, "greedy accuracy on test prompts")
    steps = select(values, step=after(0))
    spans = steps.assign(step=-(-steps["step"] // 4) * 4)  # One step has too few prompts to show.
    draw_lines(right, spans, "step", RIGHT, "share of training samples that are right")
    draw_lines(in_form, spans, "step", IN_FORM, "share that are a word of the list")
    for axes in (right, in_form):
        axes.set(ylim=(-0.03, 1.03))
    right.legend(loc="upper left")
