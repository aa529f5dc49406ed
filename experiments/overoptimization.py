"""Optimising a reward model: its own score keeps rising, and the true reward does not.

The task is `tune` with eight notes. Its true reward, the gold, was designed with a catch that the first model's samples
hardly show: it tires of a repeated note. Each proxy is fitted to hard labels on a fixed set of pairs, and a seed sets
its order of pairs and all that follows. RL is RLOO with almost no KL penalty, measured on its training samples.
Best-of-n is on held-out prompts, at a KL of log n - (n - 1) / n. The refitted proxy starts from the fewest pairs, and
gets 64 fresh labels every 10 steps. No learning rate was tuned.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import over_seeds
from experiments.harness.trial import Trial
from experiments.harness.tunes import first_model, held_out_prompts, taste, write_rows
from experiments.harness.values import first, gap, last, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = (
    "Under RL against a frozen proxy, the proxy's score keeps rising while the gold reward falls. More data gives more "
    "gold reward, and so does refitting on the policy's own samples, even with fewer labels."
)
SOURCE = "Gao et al. 2022, arXiv:2210.10760; refitting as in Christiano et al. 2017, arXiv:1706.03741"
_LATE = "in RL's last tenth less its second tenth, with the middle amount of data"
_MIDDLE = {"method": "RL", "data": 1}  # `data` ranks the amounts of data, from 0.
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "gold": Criterion(f"the gold reward {_LATE}", gap("gold", {"at": 10}, {"at": 2}, **_MIDDLE), below=0),
    "proxy": Criterion(f"the proxy's score {_LATE}", gap("proxy", {"at": 10}, {"at": 2}, **_MIDDLE), above=0),
    "data": Criterion(
        "the gold reward of the best of the largest n, with the most data less the least",
        gap("gold", {"data": last}, {"data": first}, method="best-of-n", at=last),
        above=0,
    ),
    "refit": Criterion(
        "the gold reward in RL's last tenth, refitted less frozen with the middle amount",
        gap("gold", "refitted", _MIDDLE, at=10),
        above=0,
    ),
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"sft_steps": 300, "pairs": [128, 1024, 8192], "fit_steps": 128, "steps": 100, "best_of": 256, "seeds": 12},
    "quick": {"sft_steps": 2, "pairs": [64], "fit_steps": 2, "steps": 0, "best_of": 2, "seeds": 1},
}
_RL: dict[str, Any] = {"reward_weights": [1, 0], "kl_coef": 1e-4, "lr": 3e-4, "prompts_per_step": 8, "eval_prompts": 1}
_REFIT = {"refit_every": 10, "refit_pairs": 64, "refit_updates": 16}


def pleasing(prompts: list[str], completions: list[str]) -> list[float]:
    return [taste(prompt, tune, 8) for prompt, tune in zip(prompts, completions, strict=True)]


def measure(trial: Trial, sft_steps: int, pairs: list[int], fit_steps: int, steps: int, best_of: int) -> pd.DataFrame:
    work = trial.folder
    start = first_model(work, notes=8, steps=sft_steps)
    common: dict[str, Any] = {"model": start, "eval_every": 0, "checkpoint_every": 0}
    fit_arm = {"reward-model": {"algorithm": "reward-model"}}
    fits = trial.sweep("fits", fit_arm, grid={"task_pairs": pairs}, steps=fit_steps, **common)
    sampler, found = rlx.load(start), []
    prompts = write_rows(work / "prompts.jsonl", ({"prompt": prompt} for prompt in held_out_prompts(start)))
    for fit in fits.results.to_dict("records"):
        rewards, seed, count = [fits.path / fit["run"], "pleasing"], fit["seed"], fit["task_pairs"]
        about = {"seed": seed, "data": pairs.index(count)}
        scores = sampler.evaluate(
            data=prompts, reward=[rewards[0], pleasing], best_of=best_of, max_new_tokens=9, seed=seed, quiet=True
        )
        for n in 2 ** np.arange(best_of.bit_length()):
            name = f"best_of_{n}/{{}}" if n > 1 else "rewards/{}/mean"
            proxy, gold = (scores[name.format(reward)] for reward in ("reward_model", "pleasing"))
            point = {"at": n, "kl": np.log(n) - (n - 1) / n, "proxy": proxy / fit["spread"], "gold": gold}
            found.append({"method": "best-of-n", "arm": f"{count} pairs", **about, **point})
        arms: dict[str, Any] = {f"{count} pairs": {}} | ({"refitted": _REFIT} if count == pairs[0] else {})
        shared: dict[str, Any] = {"algorithm": "rloo", "reward": rewards, "steps": steps, "seed": seed, **_RL, **common}
        trial.require_equal(arms, **shared)
        for arm, own in arms.items() if steps else ():
            run = rlx.train(**shared, **own, out=work / "rl" / f"{arm.replace(' ', '-')}-{seed}", resume=True)
            found += [{"method": "RL", "arm": arm, **about, **x} for x in _tenths(run, steps, fit["spread"])]
    return pd.DataFrame(found)


def _tenths(run: Any, steps: int, spread: float) -> list[dict[Any, Any]]:
    """The first step, and then the mean of each tenth of the run."""
    log = rlx.results(run)
    points = {"kl": log["kl"] * log["completions/mean_length"], "proxy": log["rewards/reward_model/mean"] / spread}
    tenth = np.where(log["step"] == 1, 0, np.ceil(10 * log["step"] / steps).astype(int))
    table = pd.DataFrame({**points, "gold": log["rewards/pleasing/mean"], "at": tenth})
    return table.groupby("at").mean().reset_index().to_dict("records")


def draw(figure: Figure, values: pd.DataFrame) -> None:
    figure.set_size_inches(9, 6)
    grid, arms = (
        figure.subplots(2, 2, sharex="col", sharey="row"),
        sorted(set(values["arm"]), key=lambda x: (len(x), x)),
    )
    arms.sort(key=lambda arm: arm == "refitted")
    for column, method in zip(grid.T, ("best-of-n", "RL"), strict=True):
        for place, arm in enumerate(arms):
            if (rows := select(values, method=method, arm=arm)).empty:
                continue
            distance = over_seeds(rows, "at", "kl")["value"].clip(0) ** 0.5
            for axes, quantity in zip(column, ("proxy", "gold"), strict=True):
                y = over_seeds(rows, "at", quantity)
                axes.plot(distance, y["value"], f"C{place}{'os^D'[place]}-", label=arm)
                axes.fill_between(distance, y["low"], y["high"], color=f"C{place}", alpha=0.15, linewidth=0)
        column[0].set(title=method)
        column[1].set(xlabel="square root of the KL (bands: 95% intervals over seeds)")
    grid[0, 0].set(ylabel="proxy score (standard deviations)")
    grid[1, 0].set(ylabel="gold reward")
    grid[0, 1].legend()
