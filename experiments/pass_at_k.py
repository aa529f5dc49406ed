"""pass@k before and after RL.

The task is `walk`. A walk may have six moves and the demonstrations are not guided, so that some prompts are out of the
first model's reach and RL could add them. That model has learned only to wander along the edges, so its high pass@32 is
breadth and luck, and not a plan. GRPO has no KL term. Its learning rate is chosen by validation pass@1, and it then
runs on fresh seeds. Each test prompt gets 32 samples, from which pass@k is estimated without bias. Bands are 95%
intervals over seeds, which share the first model and the few test prompts.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_curves, draw_pass_at_k
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import average, first, gap, last, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "RL raises pass@1, but with many tries the model before RL solves more prompts than the model after it."
SOURCE = "Yue et al. 2025, arXiv:2504.13837"
PRECONDITIONS = {
    "headroom": Precondition("pass@1 before RL", average("pass@1", step=0), below=0.5),
    "reach": Precondition("pass@32 before RL", average("pass@32", step=0), above=0.5, below=0.95),
    "tuned": TUNED,
}
_AFTER, _BEFORE = {"step": last}, {"step": first}
CRITERIA = {
    "one": Criterion("test pass@1, after RL less before", gap("pass@1", _AFTER, _BEFORE), above=0),
    "many": Criterion("test pass@32, after RL less before", gap("pass@32", _AFTER, _BEFORE), below=0, matters=0.03),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "rates": [1e-4, 3e-4, 1e-3], "steps": 240, "base": {"difficulty": 6, "sight": 0}},
    "quick": {**QUICK, "eval_prompts": 2, "base": {"warm_start_steps": 0}},
    "large": {**LARGE, "base": {"model": "small", "difficulty": 6, "sight": 0}},
}


def measure(trial: Trial, base: dict[str, Any], **options: Any) -> pd.DataFrame:
    arms, model = {"GRPO": {"algorithm": "grpo", "kl_coef": 0}}, trial.base_model(task="walk", **base)
    return trial.compare(
        arms, [f"pass@{2**n}" for n in range(6)], evaluations=4, model=model, eval_samples=32, **options
    )


def draw(figure: Figure, values: pd.DataFrame) -> None:
    by_k, by_step = figure.subplots(1, 2)
    ends = [select(values, step=first).assign(arm="no RL"), select(values, step=last).assign(arm="after RL")]
    draw_pass_at_k(by_k, pd.concat(ends))
    draw_curves(by_step, values, "pass@32", "test pass@32")
    by_k.legend()
