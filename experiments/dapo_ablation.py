"""DAPO's techniques, added one at a time.

The task is `track`, in a setting where each technique has something to act on. The length limit is too short for the
steps of the longest prompts, so sound answers are cut off. Groups have three answers, so that many tie. A rollout gives
32 updates, so that the clip acts. Each row adds one technique to the row above, in the paper's order, gets its own
learning rate, and takes the same number of steps. The length penalty covers the last fifth of the limit and weighs half
as much as a right answer, as in the paper. The entropy is compared in a further arm, which is the first row with the
higher clip and the first row's learning rate. Accuracy is judged by its mean over the last third of training. Bands
are 95% intervals over seeds.

The gain from dynamic sampling is mostly a repair. The length penalty, which here reaches right answers, lowers pass@1
from 0.44 to 0.19. A likely cause is that it alone ranks a group of wrong answers, which dynamic sampling drops.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_curves, draw_lines, with_rates
from experiments.harness.trial import LARGE, LARGE_TRACK, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import after, average, gap, last_third
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = (
    "DAPO's techniques together improve on GRPO, dynamic sampling adds to the other four, "
    "and the higher clip keeps the entropy up."
)
SOURCE = "DAPO, arXiv:2503.14476, Table 1 and Figure 2"
WHOLE, FOUR, CLIP_ALONE = "with-dynamic-sampling", "with-token-level-loss", "only-clip-higher"
UNEQUAL = {
    f"{WHOLE}:prompts": "dynamic sampling draws more prompts, and the paper too compares at equal steps.",
    f"{WHOLE}:samples": "as for its prompts.",
}
_ACTS = {
    "clip": ("share of tokens that GRPO's upper clip stops", "train/clip_ratio/high_mean", 0.005),
    "ties": ("share of GRPO's groups that tie", "train/frac_reward_zero_std", 0.5),
    "truncation": ("share of GRPO's completions that are cut off", "train/completions/clipped_ratio", 0.05),
}
PRECONDITIONS = {x: Precondition(text, average(of, arm="GRPO"), above=least) for x, (text, of, least) in _ACTS.items()}
PRECONDITIONS["tuned"] = TUNED
CRITERIA = {
    "all": Criterion(
        "test pass@1 with all five techniques less with none",
        gap("pass@1", WHOLE, "GRPO", step=last_third),
        above=0,
        matters=0.05,
    ),
    "dynamic sampling": Criterion(
        "test pass@1 with dynamic sampling less with only the other four",
        gap("pass@1", WHOLE, FOUR, step=last_third),
        above=0,
        matters=0.05,
    ),
    "entropy": Criterion(
        "entropy over the second half of training, at an upper clip of 0.28 less at 0.2",
        gap("train/entropy", CLIP_ALONE, "GRPO", step=after(1 / 2)),
        above=0,
        matters=0.05,
    ),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "techniques": 5, "steps": 30, "prompts_per_step": 16, "group_size": 3, "base": {}}
    | {"minibatches": 8, "epochs": 4, "max_new_tokens": 11, "eval_samples": 2},
    "quick": {**QUICK, "techniques": 0, "base": {"difficulty": 2, "warm_start_steps": 0}},
    "large": {**LARGE, "techniques": 5, "minibatches": 16, "epochs": 2, "max_new_tokens": 28} | {"base": LARGE_TRACK},
}
# The option that turns each technique off.
TECHNIQUES = {
    "with-overlong-filtering": ("overlong_filtering", False),
    "with-clip-higher": ("clip_high", 0.2),
    "with-soft-overlong-penalty": ("soft_overlong", 0),
    FOUR: ("token_level_loss", False),
    WHOLE: ("dynamic_sampling", False),
}


def measure(trial: Trial, base: dict[str, Any], techniques: int, **options: Any) -> pd.DataFrame:
    names, switches = ["GRPO", *TECHNIQUES][: techniques + 1], list(TECHNIQUES.values())
    arms: dict[str, dict[str, Any]] = {
        name: {"algorithm": "dapo", "soft_overlong": 0.2, **dict(switches[on:])} for on, name in enumerate(names)
    }
    for arm in arms.values():  # The paper's rewards are -1 or 1.
        arm |= {"reward_weights": [2]} if arm["soft_overlong"] else {}
    arms[CLIP_ALONE] = arms["GRPO"] | {"clip_high": 0.28}
    columns = ["pass@1", "train/entropy", *(column for _, column, _ in _ACTS.values())]
    model = trial.base_model(task="track", **base)
    return trial.compare(arms, columns, evaluations=6, rate_of={CLIP_ALONE: "GRPO"}, model=model, **options)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(11, 4.2)
    scores, entropy = figure.subplots(1, 2)
    draw_curves(scores, with_rates(values), "pass@1", "pass@1 on test prompts")
    draw_lines(entropy, values, "step", "train/entropy", "entropy (nats a token)")
    figure.legend(*scores.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize="small")
