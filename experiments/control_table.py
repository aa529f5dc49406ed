"""CartPole and Acrobot, beside the published returns.

Every method has its default options, which the seeds had no part in choosing. A point is one run's final return, the
mean of 128 greedy episodes. The diamonds are RL Baselines3 Zoo's, for one run of each method, and the labels give the
environment steps of ours and of theirs. The environments are gymnax's, so this needs the `control` extra.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.trial import Trial
from experiments.harness.values import level
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "DQN, A2C, TRPO and PPO each solve CartPole-v1 and Acrobot-v1."
SOURCE = "RL Baselines3 Zoo's benchmark, at commit 22e3ff2; the pass marks are the environments' own"
PASS_MARKS = {"CartPole-v1": 475, "Acrobot-v1": -100}
# The return, and the environment steps.
PUBLISHED: dict[str, dict[str, tuple[float, float]]] = {
    "CartPole-v1": {"dqn": (500, 5e4), "a2c": (500, 5e5), "trpo": (500, 1e5), "control-ppo": (500, 1e5)},
    "Acrobot-v1": {"dqn": (-76.6, 1e5), "a2c": (-83.4, 5e5), "trpo": (-83.1, 1e5), "control-ppo": (-73.5, 1e6)},
}
UNEQUAL = dict.fromkeys(("samples", "updates", "tuning"), "each method is held to a pass mark, and not to another.")
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    f"{env}/{name}": Criterion(
        f"the mean return of {name} on {env}", level("return", env=env, arm=name), above=PASS_MARKS[env]
    )
    for env, names in PUBLISHED.items()
    for name in names
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"envs": [*PUBLISHED], "algorithms": [*PUBLISHED["CartPole-v1"]], "seeds": 5},
    "quick": {"envs": ["CartPole-v1"], "algorithms": ["a2c"], "seeds": 1, "steps": 2},
}


def measure(trial: Trial, envs: list[str], algorithms: list[str], **options: Any) -> pd.DataFrame:
    parts = []
    for env in envs:
        arms = {name: {"algorithm": name} for name in algorithms}
        done = trial.sweep(env, arms, env=env, eval_every=0, **options)
        moves = rlx.results(done).groupby(["arm", "seed"], as_index=False)["env_steps"].max()
        parts.append(done.results.merge(moves).assign(env=env))
    runs = pd.concat(parts)[["env", "arm", "seed", "env_steps", "return"]]
    runs[["published", "published_steps"]] = [PUBLISHED[run["env"]][run["arm"]] for run in runs.to_dict("records")]
    return runs


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(10, 3.4)
    for axes, (env, runs) in zip(figure.subplots(1, 2), values.groupby("env", sort=False), strict=False):
        ours, theirs = (runs[steps].map(lambda x: f"{x / 1e3:.0f}k") for steps in ("env_steps", "published_steps"))
        names = runs["arm"] + "\n" + ours + ", " + theirs
        axes.plot(runs["published"], names, "C1D", markersize=9, fillstyle="none", label="published")
        axes.plot(runs["return"], names, "C0o", alpha=0.6, label="rlx, a seed")
        axes.axvline(PASS_MARKS[str(env)], color="grey", linestyle=":", label="pass mark")
        axes.set(title=env, xlabel="final return", ylim=(runs["arm"].nunique() - 0.5, -0.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
