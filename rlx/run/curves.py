"""A run's learning curves."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

_TRAINING_PANELS = {
    "entropy": "entropy (nats a token)",
    "kl": "KL from the reference (nats a token)",
    "frac_reward_zero_std": "share of groups that are tied",
    "completions/mean_length": "completion length (tokens)",
    "grad_norm": "gradient norm",
}


def draw_curves(rows: list[dict[str, Any]], evaluations: Mapping[int, Mapping[str, Any]]) -> bytes:
    """A PNG: held-out results, the training rewards, and four diagnostics."""
    import matplotlib.style
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    logged = rows[0] if rows else {}
    rewards = {name: name.split("/")[1] for name in logged if name.startswith("rewards/") and name.endswith("/mean")}
    diagnostics = [(label, {name: name}) for name, label in _TRAINING_PANELS.items() if name in logged][:4]
    panels = [("training reward", rewards), *diagnostics] if rows else []
    # Reward names are the user's, and a dollar sign in one is no formula.
    with matplotlib.style.context(["tableau-colorblind10", {"text.parse_math": False, "axes.grid": True}]):
        matplotlib.rcParams.update({"grid.alpha": 0.25, "axes.spines.top": False, "axes.spines.right": False})
        figure = Figure(figsize=(12, 6.5), layout="constrained")
        held_out, *others = (figure.add_subplot(2, 3, place + 1) for place in range(len(panels) + 1))
        _draw_held_out(held_out, evaluations, rewards if len(rewards) > 1 else {})
        for axes, (label, names) in zip(others, panels, strict=True):
            lines = [_draw_smoothed(axes, rows, name) for name in names]
            axes.set_ylabel(label)
            if names is rewards:
                axes.legend(lines, names.values(), frameon=False)
        for axes in figure.axes:
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _draw_held_out(axes: Any, evaluations: Mapping[int, Mapping[str, Any]], rewards: Mapping[str, str]) -> None:
    steps, results = list(evaluations), list(evaluations.values())
    labels = {n: n.replace("_", " ") for n in results[0] if n.startswith(("pass@", "greedy")) and "stderr" not in n}
    labels |= rewards
    lines = []
    for name in labels:
        values, errors = (np.array([r.get(key) for r in results], float) for key in (name, f"{name}_stderr"))
        lines += axes.plot(steps, values, marker="o", markersize=4)
        axes.fill_between(steps, values - errors, values + errors, color=lines[-1].get_color(), alpha=0.2, lw=0)
    axes.set_ylabel("held out (band: one standard error)")
    axes.legend(lines, labels.values(), frameon=False)


def _draw_smoothed(axes: Any, rows: list[dict[str, Any]], name: str) -> Any:
    """Every step faintly, under the mean of each fiftieth of the run."""
    steps, values = (np.array([row.get(key) for row in rows], float) for key in ("step", name))
    spans = np.array_split(np.arange(len(rows)), min(50, len(rows)))
    means = np.ma.masked_invalid(values)
    (line,) = axes.plot(
        [steps[span].mean() for span in spans],
        [means[span].mean() if means[span].count() else np.nan for span in spans],
        marker="o" if len(rows) == 1 else "",
    )
    axes.plot(steps, values, color=line.get_color(), alpha=0.25, lw=0.7)
    return line
