"""True reward after each stage of RLHF, RLAIF and DPO.

The task is `tune`. All three start from one SFT model, and have the same pairs of its samples. In RLHF and DPO a
simulated person votes on each pair, by Bradley-Terry on the true reward. In RLAIF the pairs are model-labelled, in both
orders, by a tiny judge that was taught its one principle by SFT on true comparisons. It saw about eight times as many
as the person labels, and with no noise, so this figure cannot say whether RLAIF matches RLHF. Best-of-4 shows the
reward model before any RL. Every score is on held-out prompts, and each method has its default learning rate. A seed
sets the pairs and all that follows.
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import over_seeds
from experiments.harness.trial import Trial
from experiments.harness.tunes import as_judge, comparisons, first_model, judges_lessons, persons_labels
from experiments.harness.values import gap
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "RLHF and DPO each raise the true reward above SFT's, and so does RLAIF with a judge that was taught it."
SOURCE = (
    "Ouyang et al. 2022, arXiv:2203.02155; Lee et al. 2023, arXiv:2309.00267; Rafailov et al. 2023, arXiv:2305.18290"
)
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {  # Each method is held against SFT, and none against another.
    name: Criterion(
        f"true reward after {name} less after SFT", gap("reward", {"arm": name, "stage": "final"}, "SFT"), above=0
    )
    for name in ("RLHF", "RLAIF", "DPO")
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {"sft_steps": 400, "pairs": 4096, "judge_steps": 1000, "fit_steps": 192, "ppo_steps": 40, "seeds": 4},
    "quick": {"sft_steps": 30, "pairs": 64, "judge_steps": 0, "fit_steps": 2, "ppo_steps": 0, "seeds": 1},
}
_NOTES, _TRUE = 3, "rewards/pleasing/mean"


def measure(trial: Trial, sft_steps: int, pairs: int, judge_steps: int, fit_steps: int, ppo_steps: int) -> pd.DataFrame:
    work = trial.folder
    first, judge = first_model(work, _NOTES, sft_steps), None
    if judge_steps:
        lessons = judges_lessons(work, comparisons(32 * judge_steps, _NOTES, seed=0), share_in_a=0.5)
        taught = rlx.train("sft", **lessons, steps=judge_steps, out=work / "judge", resume=True)
        judge = as_judge(taught, work)
    sampler, found = rlx.load(first), []
    for seed in trial.seeds:
        folder = work / f"seed-{seed}"
        common = {"model": first, "seed": seed, "eval_every": 0, "checkpoint_every": 0, "resume": True}
        votes = persons_labels(first, pairs, seed, folder / "votes.jsonl")
        dpo = rlx.train("dpo", data=votes, beta=0.5, steps=fit_steps, out=folder / "dpo", **common)
        after_dpo = rlx.load(dpo).evaluate(task="tune", difficulty=_NOTES, seed=seed, quiet=True)
        stages = {("SFT", "SFT"): sampler.evaluate(seed=seed, quiet=True)[_TRUE], ("DPO", "final"): after_dpo[_TRUE]}
        labels: dict[str, Any] = {"RLHF": votes} if ppo_steps else {}
        if judge:
            labels["RLAIF"] = rlx.label(pairs=votes, out=folder / "judged.jsonl", resume=True, **judge)
        for arm, data in labels.items():
            proxy = rlx.train("reward-model", data=data, steps=fit_steps, out=folder / f"{arm}-reward", **common)
            scored: dict[str, Any] = {"reward": [proxy, "pleasing"], "correct_reward": "reward_model"}
            stages[arm, "best of 4"] = sampler.evaluate(**scored, best_of=4, seed=seed, quiet=True)[
                "best_of_4/pleasing"
            ]
            # The same weight of the KL as DPO's beta, since a reward model's scores are in DPO's units.
            options: dict[str, Any] = {"reward_weights": [1, 0], "kl_coef": 0.5, "kl_target": 0, "steps": ppo_steps}
            run = rlx.train("ppo", **scored, **options, out=folder / f"{arm}-ppo", **common)
            stages[arm, "final"] = run.summary["final"][_TRUE]
        found += [{"arm": arm, "stage": stage, "seed": seed, "reward": x} for (arm, stage), x in stages.items()]
    return pd.DataFrame(found)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    axes, places = figure.subplots(), {"SFT": 0, "best of 4": 1, "final": 2}
    for shift, arm in enumerate(sorted(set(values["arm"]) - {"SFT"}, reverse=True)):
        rows = over_seeds(values[values["arm"].isin(["SFT", arm])], "stage", "reward")
        x, errors = rows.index.map(places) + 0.03 * (shift - 1), rows["high"] - rows["value"]
        axes.errorbar(x, rows["value"], errors, fmt=("o-", "s--", "^:")[shift], capsize=3, label=arm)
    axes.set_xticks([*places.values()], ["SFT", "reward model (best of 4)", "PPO or DPO"])
    axes.set(xlabel="stage (bars: 95% intervals over seeds)", ylabel="true reward on held-out prompts")
    axes.legend()
