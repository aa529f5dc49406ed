"""GSPO against GRPO on a mixture of experts, with and without routing replay.

The model is `tiny-moe` and the task is `track`. Each rollout gives many updates, so that tokens change their experts
and GRPO's clip acts. GRPO clips at 0.2 and 0.27, as in the paper, and GSPO has the range that rlx gives it for short
answers. No arm has a KL term. Each gets its own learning rate, and is then run on fresh seeds and scored on test
prompts. The checks are means over the evaluations after the start, so both slow learning and a collapse count.

GSPO's range is not tuned, and with this many updates it clips more than the paper's 15% of tokens, as the second panel
shows. That may be why it starts more slowly. The run is short, so it says nothing of a collapse after many steps.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_curves, draw_lines, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, Trial
from experiments.harness.values import after, average, best_arm, gap, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "On a mixture of experts GSPO learns more than GRPO, which routing replay also helps."
SOURCE = "GSPO, arXiv:2507.18071, section 5.3"
_GRPO = {"algorithm": "grpo", "kl_coef": 0, "clip_high": 0.27}
ARMS: dict[str, dict[str, Any]] = {
    "GRPO": _GRPO,
    "GRPO+replay": _GRPO | {"routing_replay": True},
    "GSPO": {"algorithm": "gspo"},
}
CLIPPED, CHANGED, _TRAINED = "train/clip_ratio/region_mean", "train/experts/changed_token_ratio", after(0)
PRECONDITIONS = {
    "clip": Precondition("share of tokens that GRPO clips", average(CLIPPED, arm="GRPO"), above=0.005, below=0.05),
    "rerouting": Precondition(
        "share of GRPO's tokens with an expert that has changed", average(CHANGED, arm="GRPO"), above=0.05
    ),
    "headroom": Precondition("the best arm's mean pass@1", best_arm("pass@1", step=_TRAINED), below=0.9),
    "tuned": TUNED,
}
CRITERIA = {
    name: Criterion(
        f"mean test pass@1, under {arm} less under GRPO", gap("pass@1", arm, "GRPO", step=_TRAINED), above=0
    )
    for name, arm in (("gspo", "GSPO"), ("replay", "GRPO+replay"))
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"names": [*ARMS], "rates": [3e-5, 1e-4, 3e-4], "seeds": 6, "base": {}}
    | {"steps": 24, "prompts_per_step": 16, "minibatches": 8, "epochs": 2, "eval_samples": 2},
    "quick": {**QUICK, "names": ["GRPO+replay"], "base": {"warm_start_steps": 0, "layers": 1}, "eval_prompts": 4},
    "large": {**LARGE, "names": [*ARMS], "base": {"layers": 8, "width": 128, "experts": 32}, "minibatches": 16},
}


def measure(trial: Trial, names: list[str], base: dict[str, Any], **options: Any) -> pd.DataFrame:
    arms, model = {name: ARMS[name] for name in names}, trial.base_model(model="tiny-moe", **base)
    return trial.compare(arms, ["pass@1", CLIPPED, CHANGED], evaluations=4, model=model, **options)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(12, 3.6)
    values, (learned, clipped, changed) = with_rates(values), figure.subplots(1, 3)
    draw_curves(learned, values, "pass@1", "test pass@1")
    draw_lines(clipped, select(values, step=_TRAINED), "step", CLIPPED, "share of tokens clipped")
    draw_lines(changed, select(values, step=_TRAINED), "step", CHANGED, "share of tokens with a changed expert")
    learned.legend(loc="center right")
