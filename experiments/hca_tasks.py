"""Hindsight credit assignment on its three tasks.

Each curve is the policy's exact expected return, and bands are 95% intervals over runs. HCA has the paper's learning
rates. The baseline is policy gradient with a critic, at whichever of the paper's four learning rates did best on as
many other seeds. The checks compare returns averaged over all episodes, so they measure the speed of learning. In the
bootstrapped panel the state form and the baseline sum three rewards before the critic takes over, and the return form
has whole returns, as it must. The number of episodes and the range of the return bins are ours.
"""

import functools
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from experiments.harness.drawing import draw_lines
from experiments.harness.many_runs import curves
from experiments.harness.trial import Trial
from experiments.harness.values import gap
from experiments.harness.verdicts import Criterion, Precondition
from rlx.control import ALGORITHMS, ENVIRONMENTS, World

CLAIM = (
    "Both forms of HCA learn the shortcut faster than policy gradient. The state form copes with a delayed effect "
    "where bootstrapping fails and where rewards are noisy. With the bandit's outcome hidden, only the return form "
    "helps."
)
SOURCE = "Hindsight Credit Assignment, arXiv:1912.02503, section 5"
UNEQUAL = {
    "tuning": "as in the paper, HCA has the published rates and the baseline the best of four, with no widening."
}
FORMS = {"state": "HCA, state form", "return": "HCA, return form", "baseline": "policy gradient"}


def lead(task: str, form: str, words: str, **bound: Any) -> Criterion:
    quantity = f"mean return {words}, the {form} form less the baseline"
    return Criterion(quantity, gap("mean_return", form, "baseline", task=task), **bound)


PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "shortcut/state": lead("shortcut", "state", "on the shortcut", above=0),
    "shortcut/return": lead("shortcut", "return", "on the shortcut", above=0),
    "bootstrapped/state": lead("bootstrapped", "state", "when delayed and bootstrapped", above=0),
    "noisy/state": lead("noisy", "state", "when delayed and noisy", above=0),
    "hidden/return": lead("hidden", "return", "on the hidden bandit", above=0),
    "hidden/state": lead("hidden", "state", "on the hidden bandit", below=0),
}
# The title, the environment, its options and the lookahead.
TASKS: dict[str, tuple[str, str, dict[str, Any], int]] = {
    "shortcut": ("shortcut", "shortcut", {}, 0),
    "bootstrapped": ("delayed effect, bootstrapped", "delayed-effect", {"chain_length": 5}, 3),
    "noisy": ("delayed effect, noisy", "delayed-effect", {"reward_noise": 2.0}, 0),
    "bandit": ("ambiguous bandit", "ambiguous-bandit", {}, 0),
    "hidden": ("ambiguous bandit, outcome hidden", "ambiguous-bandit", {"hide_outcome": True}, 0),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"tasks": [*TASKS], "seeds": 100, "pilot_seeds": 100, "episodes": 300, "rates": [0.1, 0.2, 0.3, 0.4]},
    "quick": {"tasks": ["shortcut"], "seeds": 3, "episodes": 10, "rates": [0.3]},
}
SHOWN_EVERY = 10


def learning_curves(task: str, form: str, trial: Trial, episodes: int, rates: list[float]) -> pd.DataFrame:
    """Return a row for each seed, with its mean return, and its return after N episodes in the column N."""
    _, env, env_options, lookahead = TASKS[task]
    world, hca = World.of(ENVIRONMENTS[env](**env_options)), ALGORITHMS["hca"]
    options = {**hca.suited_to[env], "form": form, "lookahead": 0 if form == "return" else lookahead}
    tried: list[Any] = [hca(**{**options, "lr": lr}) for lr in rates] if form == "baseline" else [hca(**options)]
    seeds, count = [*trial.seeds, *trial.pilot_seeds], len(trial.seeds)
    returns = curves(tried, world, seeds, episodes, lambda run, state: run.expected_return(world, state))
    best = returns[:, count:].mean((1, 2)).argmax()
    run = {"task": task, "arm": form, "lr": tried[best].lr, "seed": trial.seeds}
    shown = {str(n): returns[best, :count, n].round(3) for n in range(0, episodes + 1, SHOWN_EVERY)}
    return pd.DataFrame({**run, "mean_return": returns[best, :count].mean(1), **shown})


def measure(trial: Trial, tasks: list[str], episodes: int, rates: list[float]) -> pd.DataFrame:
    return pd.concat(
        trial.kept(f"{task}-{form}", functools.partial(learning_curves, task, form, trial, episodes, rates))
        for task in tasks
        for form in FORMS
    )


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(11, 6)
    *panels, key = figure.subplots(2, 3).flat
    for axes, (task, runs) in zip(panels, values.groupby("task", sort=False), strict=False):
        rows = runs.melt(["arm", "seed"], [*runs.filter(regex=r"^\d+$")], "episodes", "return").astype(
            {"episodes": int}
        )
        draw_lines(axes, rows.replace({"arm": FORMS}), "episodes", "return", "expected return")
        axes.set(title=f"{TASKS[str(task)][0]}\n(policy gradient at lr {runs['lr'].iloc[-1]:g})")
    key.axis("off")
    key.legend(*panels[0].get_legend_handles_labels(), loc="center")
