"""True return against the number of comparisons.

In `ring` the reward that the labeller sees pays for driving round a circle, of which an untrained policy sees only the
first stretch. Two arms ask for a quarter of their labels at the start and the rest during training. The third asks for
all of them about the untrained policy. The line is the same PPO, with the same options, on the true reward. Options are
the defaults of `preference-rl`, and bands are 95% intervals over seeds. The paper finds that asking by disagreement
sometimes hurts, so that comparison is drawn and not judged.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_lines
from experiments.harness.trial import Trial
from experiments.harness.values import first, gap, last, ratio, select
from experiments.harness.verdicts import Criterion, Precondition
from rlx.control import ALGORITHMS
from rlx.statistics import mean

CLAIM = (
    "True return rises with the number of comparisons, and comes close to that of RL on the true reward. "
    "Labels that are gathered during training are worth more than labels that are all gathered before it."
)
SOURCE = "Deep RL from human preferences, arXiv:1706.03741"
TRUE = "true-reward"
_MOST = {"arm": "disagreement", "labels": last}
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "rises": Criterion(
        "return with queries by disagreement, at the most labels less at the fewest",
        gap("return", _MOST, _MOST | {"labels": first}),
        above=0,
    ),
    "close": Criterion(
        "return with queries by disagreement at the most labels, over that on the true reward",
        ratio("return", _MOST, TRUE),
        above=0.8,
    ),
    "online": Criterion(
        "return at the most labels, with random queries during training less before it",
        gap("return", "random", "at-start", labels=last),
        above=0,
    ),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"queries": ["disagreement", "random", "at-start"], "labels": [12, 48, 192, 768], "seeds": 10, "steps": 60},
    "quick": {"queries": ["disagreement"], "labels": [12], "seeds": 1, "steps": 1},
}
NAMES = {"disagreement": "online, by disagreement", "random": "online, at random", "at-start": "all at the start"}


def measure(trial: Trial, queries: list[str], labels: list[int], **options: Any) -> pd.DataFrame:
    arms: dict[str, Any] = {
        x: {"algorithm": "preference-rl", "queries": x, "grid": {"labels": labels}} for x in queries
    }
    if len(arms) > 1:
        arms[TRUE] = {"algorithm": "control-ppo", **ALGORITHMS["preference-rl"].suited_to["ring"]}
    return trial.sweep("arms", arms, env="ring", eval_every=0, **options).results[["arm", "labels", "seed", "return"]]


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(7, 4)
    axes, learned = figure.subplots(), values[values["arm"] != TRUE]
    draw_lines(axes, learned.replace({"arm": NAMES}), "labels", "return", "true return")
    if len(true := select(values, arm=TRUE)):
        value, low, high = mean(true["return"])
        axes.axhline(value, color="black", linewidth=1, label="PPO on the true reward")
        axes.axhspan(low, high, color="black", alpha=0.1, linewidth=0)
    axes.set(xscale="log", xlabel="comparisons labelled")
    axes.set_xticks(ticks := learned["labels"].unique(), [f"{x:g}" for x in ticks])
    axes.minorticks_off()
    axes.legend(loc="upper left", bbox_to_anchor=(0, 0.92))
