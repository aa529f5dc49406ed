"""PPO's clipped objective and its gradient.

The objective of one token, min(ratio * A, clip(ratio, 1 - c, 1 + c) * A), as `rlx.kernels.clipped_loss` computes it,
and its gradient by `jax.grad`. The ratio is the token's probability now over its probability when it was sampled.
Nothing is sampled here, so the checks are exact up to float32 rounding.
"""

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.trial import Trial
from experiments.harness.values import exact
from experiments.harness.verdicts import Identity, Precondition
from rlx.kernels import clipped_loss

CLAIM = (
    "The clip removes the gradient only where the ratio has already moved past the clip range in the direction that "
    "the advantage favours. The objective never exceeds the unclipped one."
)
SOURCE = "PPO, arXiv:1707.06347"


def is_past_the_range(values: pd.DataFrame) -> pd.Series:
    return (values["ratio"] - 1) * values["advantage"] > values["clip"]


PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "clipped": Identity(
        "largest size of the gradient past the range, in the favoured direction",
        exact(lambda x: x["gradient"][is_past_the_range(x)].abs().max()),
        below=1e-6,
    ),
    "elsewhere": Identity(
        "largest gap between the gradient and the advantage everywhere else",
        exact(lambda x: (x["gradient"] - x["advantage"])[~is_past_the_range(x)].abs().max()),
        below=1e-6,
    ),
    "lower_bound": Identity(
        "largest excess of the objective over the unclipped one",
        exact(lambda x: (x["objective"] - x["ratio"] * x["advantage"]).max()),
        below=1e-6,
    ),
}
SETTINGS = {"quick": {"clip": 0.2, "ratios": 20}, "full": {"clip": 0.2, "ratios": 200}}


def measure(trial: Trial, clip: float, ratios: int) -> pd.DataFrame:
    # Midpoints of equal steps from 0 to 2. They miss the two corners, where there is no gradient to check.
    ratio = np.tile((np.arange(ratios) + 0.5) * 2 / ratios, 2)
    advantage = np.repeat([1.0, -1.0], ratios)
    objective_and_gradient = jax.value_and_grad(lambda r, a: -clipped_loss(r, a, low=clip, high=clip))
    objective, gradient = map(np.asarray, jax.vmap(objective_and_gradient)(ratio, advantage))
    columns = {"clip": clip, "advantage": advantage, "ratio": ratio, "objective": objective, "gradient": gradient}
    return pd.DataFrame({**columns, "unclipped_objective": ratio * advantage, "unclipped_gradient": advantage})


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(8, 5.2)
    panels = figure.subplots(2, 2, sharex=True)
    clip = values["clip"].iloc[0]
    for (top, bottom), (advantage, rows) in zip(panels.T, values.groupby("advantage", sort=False), strict=True):
        for axes, column in ((top, "objective"), (bottom, "gradient")):
            axes.plot(rows["ratio"], rows[column], lw=2.5, label="clipped")
            axes.plot(rows["ratio"], rows[f"unclipped_{column}"], "--", label="unclipped")
            axes.axvspan(1 - clip, 1 + clip, color="0.92", zorder=0, label=f"clip range, 1 ± {clip:g}")
        top.set(title=f"advantage {advantage:+g}", ylabel="objective")
        bottom.set(xlabel="probability ratio", ylabel="d objective / d ratio", ylim=(-1.15, 1.15))
    figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=3)
