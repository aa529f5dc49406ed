"""True reward against KL for DPO, PPO and the exact optimum.

A tune has three notes, so all 512 are enumerated, and any other output counts as one more, with a reward of 0. The
optimum at each KL is the first model tilted by exp(reward / beta). DPO learns from one set of sampled Bradley-Terry
votes. PPO learns from one reward model that was fitted to those votes, or from the true reward, which at convergence
DPO can only tie. Its KL weights have the same optima as DPO's betas. Each method's learning rate is chosen on the pilot
seed and four held-out prompts, and the figure has fresh seeds and four other prompts. The reward model is fitted
once, at its default learning rate, so its noise is in no interval.
"""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import softmax, xlogy

import rlx
from experiments.harness.drawing import over_seeds, with_rates
from experiments.harness.trial import TUNED, Trial, tune
from experiments.harness.tunes import NOTES, SHARPNESS, first_model, held_out_prompts, persons_labels, taste
from experiments.harness.values import gap, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "At equal KL, DPO earns more true reward than PPO on a reward model, and no less than PPO on the true reward."
SOURCE = "Rafailov et al. 2023, arXiv:2305.18290, Figure 2 (left)"
ON_VOTES, ON_TRUTH = "PPO-on-a-reward-model", "PPO-on-the-true-reward"
UNEQUAL = dict.fromkeys(
    ("prompts", "samples", "updates"), "DPO reads fixed pairs, and each method is meant to converge."
)
UNEQUAL["kl"] = "the methods are compared at the KL that they reach."
PRECONDITIONS = {
    "converged": Precondition(
        "the least share of its optimum's KL that a method reaches, at any beta",
        lambda values: (values["kl"] / values["optimal_kl"]).groupby([values["arm"], values["beta"]]).mean().min(),
        above=0.8,
    ),
    "tuned": TUNED,
}
_NEEDS: dict[str, Any] = {ON_VOTES: {"above": 0, "matters": 0.03}, ON_TRUTH: {"above": -0.03}}
CRITERIA = {
    arm: Criterion(
        f"reward short of the optimum at the same KL, averaged over betas: that of {arm} less DPO's",
        gap("shortfall", arm, "DPO"),
        **bounds,
    )
    for arm, bounds in _NEEDS.items()
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"sft_steps": 400, "pairs": 32768, "betas": [2, 1, 0.5], "rates": [3e-4, 1e-3, 3e-3], "seeds": 3}
    | {"pilot_seeds": 1, "steps": {"DPO": 1024, ON_VOTES: 256, ON_TRUTH: 256}},
    "quick": {"sft_steps": 30, "pairs": 64, "betas": [1], "rates": [1e-4], "seeds": 1, "steps": {"DPO": 2}},
}
TUNES = ["".join(notes) for notes in itertools.product(NOTES, repeat=3)]
_CHOSEN_AT = 1.0


def distribution(run: Any, prompts: list[str]) -> np.ndarray:
    """`[prompts, 513]`."""
    logprobs = rlx.load(run).logprobs(np.repeat(prompts, len(TUNES)).tolist(), TUNES * len(prompts))
    tunes = np.exp(logprobs.astype(float)).reshape(len(prompts), -1)
    return np.column_stack([tunes, (1 - tunes.sum(1)).clip(1e-9)])


class Frontier:
    def __init__(self, start: Any, prompts: list[str]) -> None:
        self.prompts, self.first = prompts, distribution(start, prompts)
        self.rewards = np.array([[taste(prompt, tune, 3) for tune in [*TUNES, ""]] for prompt in prompts])
        self.optimum = pd.DataFrame(map(self.tilted, np.linspace(0, 6, 61) ** 2))

    def tilted(self, strength: float) -> dict[str, float]:
        return self.place(softmax(np.log(self.first) + strength * self.rewards, axis=1))

    def place(self, policy: np.ndarray) -> dict[str, float]:
        return {"kl": xlogy(policy, policy / self.first).sum(1).mean(), "reward": (policy * self.rewards).sum(1).mean()}

    def of_sweep(self, sweep: Any) -> pd.DataFrame:
        runs = sweep.results
        runs[["kl", "reward"]] = [
            [*self.place(distribution(sweep.path / x, self.prompts)).values()] for x in runs["run"]
        ]
        return runs.assign(shortfall=np.interp(runs["kl"], self.optimum["kl"], self.optimum["reward"]) - runs["reward"])


def measure(
    trial: Trial, sft_steps: int, pairs: int, betas: list[float], rates: list[float], steps: dict[str, int]
) -> pd.DataFrame:
    start = first_model(trial.folder, notes=3, steps=sft_steps)
    votes, prompts = persons_labels(start, pairs, 0, trial.folder / "votes.jsonl"), held_out_prompts(start)
    choosing = Frontier(start, prompts[::2])
    testing = choosing if trial.is_pilot else Frontier(start, prompts[1::2])
    ppo = {"algorithm": "ppo", "kl_target": 0, "epochs": 1, "prompts_per_step": 16, "group_size": 4, "eval_samples": 1}
    own: dict[str, Any] = {"DPO": {"algorithm": "dpo", "data": votes}, ON_TRUTH: ppo}
    shared: dict[str, Any] = {
        "model": start,
        "eval_every": 0,
        "eval_prompts": 8,
        "checkpoint_every": 0,
        "lr_schedule": "linear",
    }
    if ON_VOTES in steps:
        fit = rlx.train("reward-model", data=votes, steps=steps["DPO"], out=trial.folder / "fit", resume=True, **shared)
        own[ON_VOTES] = ppo | {"reward": [fit]}
    shared["runs_per_batch"] = 1  # The search and the fresh runs then share a compiled step.

    def arm(name: str, beta: float) -> dict[str, Any]:
        # A reward model's scores are in DPO's units.
        weight = {"beta" if name == "DPO" else "kl_coef": beta / SHARPNESS if name == ON_TRUTH else beta}
        return {"steps": steps[name], **own[name], **weight}

    def scores(rates: list[float]) -> pd.DataFrame:
        runs = pd.concat(
            choosing.of_sweep(trial.search(f"{x}-rates", {x: arm(x, _CHOSEN_AT)}, rates, **shared)) for x in steps
        )
        return runs.assign(score=runs["reward"] - runs["kl"] * _CHOSEN_AT / SHARPNESS).pivot_table("score", "lr", "arm")

    tuning, found = tune([*steps], rates, scores), []
    for name in steps:
        arms = {f"beta-{beta}": arm(name, beta) for beta in betas}
        runs = testing.of_sweep(trial.sweep(name, arms, lr=tuning.best[name], **shared))
        at = runs["arm"].map(dict(zip(arms, betas, strict=True)))
        optimal_kl = [testing.tilted(SHARPNESS / beta)["kl"] for beta in at]
        about: dict[str, Any] = {"arm": name, **tuning.columns(name), "beta": at, "optimal_kl": optimal_kl}
        found.append(runs[["seed", "kl", "reward", "shortfall"]].assign(**about))
    return pd.concat([*found, testing.optimum.assign(arm="optimum")])


def draw(figure: Figure, values: pd.DataFrame) -> None:
    frontier, short = figure.subplots(1, 2)
    optimum = select(values, arm="optimum")
    frontier.plot(optimum["kl"], optimum["reward"], "k-", label="exact optimum")
    for (arm, rows), marker in zip(with_rates(values.dropna(subset="seed")).groupby("arm"), "os^", strict=False):
        kl, reward, shortfall = (over_seeds(rows, "beta", name) for name in ("kl", "reward", "shortfall"))
        for axes, y in ((frontier, reward), (short, shortfall)):
            errors = {"xerr": kl["high"] - kl["value"], "yerr": y["high"] - y["value"]}
            axes.errorbar(kl["value"], y["value"], fmt=marker, label=arm, **errors)
    frontier.set(xlabel="KL from the first model (nats)", ylabel="true reward")
    short.set(xlabel="KL (bars: 95% intervals over seeds)", ylabel="reward short of the optimum", ylim=(0, None))
    frontier.legend()
