"""How many of the right answers a policy still gives: PPO, two usual guards against collapse, and PPO-HSC.

PPO-HSC's reward is this project's reconstruction, so this tests that, and not the paper's method. The task is `walk`,
whose 158 training prompts each come about twenty times, and have over a hundred right answers. All arms take the
learning rate that is best for plain PPO, and are run on fresh seeds and scored on test prompts with 32 samples each.
The checks are means over the evaluations in the last third of training. The strengths of the guards and of the bonus
are not tuned. Bands are 95% intervals over seeds.

The rate is shared because tripling it halves the distinct answers, and hardly moves pass@1. This is the third setting
judged. With a rate for each arm, PPO-HSC got three times PPO's and kept 1.3 fewer answers. With 240 steps, PPO kept
just over half of its answers, which failed the precondition.

The large form trains a pretrained model on 200 of GSM8K's problems, so that they recur, and scores its test set and
SVAMP. It does the same on a split of HumanEval, and each check is then that of the set on which PPO-HSC does worst. It
reads those from the folder in `RLX_DATA`, runs the model's programs only if `RLX_RUN_CODE=1`, and counts distinct
equations or syntax trees. It has not been run.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_curves, draw_pass_at_k, with_rates
from experiments.harness.trial import LARGE, QUICK, TUNED, TUNING, Trial
from experiments.harness.values import Measure, gap, last, last_third, select
from experiments.harness.verdicts import Criterion, Precondition

CLAIM = "PPO-HSC keeps more of the right answers than PPO, with or without the usual guards, at no cost in pass@1."
SOURCE = "PPO-HSC, arXiv:2607.16206, as rlx reconstructs it"
_PPO = {"algorithm": "ppo", "kl_coef": 0.01, "kl_target": 0}
ARMS: dict[str, dict[str, Any]] = {
    "PPO": _PPO,
    "PPO+entropy": {**_PPO, "entropy_coef": 0.05},
    "PPO+KL": {**_PPO, "kl_coef": 0.1},
    "PPO-HSC": {"algorithm": "ppo-hsc"},
}
UNEQUAL = {"PPO+KL:kl": "a stronger KL term is this arm's guard."}
DISTINCT = "diversity/distinct"


def kept_by_ppo(values: pd.DataFrame) -> float:
    curves = select(values, arm="PPO").pivot_table(DISTINCT, "step", "set", dropna=False)
    return (curves[last_third(curves.index.to_series())].mean() / curves.max()).max()


def worst_gap(column: str, other: str) -> Measure:
    return lambda values: min(gap(column, "PPO-HSC", other, step=last_third)(rows) for _, rows in values.groupby("set"))


PRECONDITIONS = {
    "collapse": Precondition(
        "plain PPO's distinct right answers in the last third, over its most", kept_by_ppo, below=0.5
    ),
    "tuned": TUNED,
}
CRITERIA = {
    x: Criterion(f"distinct right answers, under PPO-HSC less under {x}", worst_gap(DISTINCT, x), above=0, matters=0.5)
    for x in [*ARMS][:3]
}
CRITERIA["accuracy"] = Criterion("pass@1, under PPO-HSC less under PPO", worst_gap("pass@1", "PPO"), above=-0.02)
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**TUNING, "names": [*ARMS], "problems": ["walk"], "steps": 400, "eval_samples": 32, "pilot_seeds": 2}
    | {"rates": [1e-4, 3e-4, 1e-3], "seeds": 5, "epochs": 1, "minibatches": 2},
    "quick": {**QUICK, "names": ["PPO-HSC"], "problems": ["untrained"], "eval_samples": 4},
    "large": {**LARGE, "names": [*ARMS], "problems": ["words", "code"], "eval_samples": 64, "pilot_seeds": 1}
    | {"rates": [3e-6, 1e-5, 3e-5], "seeds": 5, "prompts_per_step": 16},
}


def options_of(problem: str, trial: Trial) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of every run, and those that change from the search to the test."""
    if problem in ("walk", "untrained"):
        base = {"task": "walk", **({"warm_start_steps": 0} if problem == "untrained" else {})}
        return {"model": trial.base_model(**base)}, {"eval_split": "test"}
    if "RLX_DATA" not in os.environ or os.environ.get("RLX_RUN_CODE") != "1":
        raise rlx.UserError("set RLX_DATA to a folder with gsm8k/, svamp/ and humaneval/, and RLX_RUN_CODE=1")
    data, model = Path(os.environ["RLX_DATA"]), {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "eval_prompts": 10**6}
    (work := trial.folder).mkdir(parents=True, exist_ok=True)

    def saved(name: str, rows: pd.DataFrame) -> Path:
        rows.to_json(work / f"{name}.jsonl", orient="records", lines=True)
        return work / f"{name}.jsonl"

    if problem == "words":
        rows = pd.read_json(data / "gsm8k/train.jsonl", lines=True)
        files = {"data": saved("train", rows[:200]), "eval_data": saved("validation", rows[200:456])}
        return model | files, {"eval_data": {"gsm8k": data / "gsm8k/test.jsonl", "svamp": data / "svamp/SVAMP.json"}}
    rows = pd.read_json(data / "humaneval/HumanEval.jsonl.gz", lines=True)
    code = {"reward": ["passes_tests", "valid_syntax"], "reward_weights": [1, 0], "run_code": True}
    return {**model, **code, "data": saved("train", rows[rows.index % 4 > 0])}, {"eval_data": saved("test", rows[::4])}


def values_of(problem: str, trial: Trial, names: list[str], **options: Any) -> pd.DataFrame:
    """Return a row for each held-out set, arm, seed and evaluation."""
    shared, on_test = options_of(problem, trial)
    sets = {x: f"{x}/" for x in ("gsm8k", "svamp")} if problem == "words" and not trial.is_pilot else {problem: ""}
    results = [DISTINCT, *(f"pass@{2**n}" for n in range(options["eval_samples"].bit_length()))]
    results += ["rewards/valid_syntax/mean"] * (problem == "code")
    arms, columns = {x: ARMS[x] for x in names}, [prefix + x for prefix in sets.values() for x in results]
    rate_of = dict.fromkeys(names[1:], names[0])
    values = trial.compare(arms, columns, evaluations=10, rate_of=rate_of, on_test=on_test, **shared, **options)
    runs = values.drop(columns=columns)
    return pd.concat(runs.assign(set=name, **{x: values[prefix + x] for x in results}) for name, prefix in sets.items())


def measure(trial: Trial, problems: list[str], **options: Any) -> pd.DataFrame:
    return pd.concat(values_of(x, dataclasses.replace(trial, folder=trial.folder / x), **options) for x in problems)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    sets = with_rates(values).groupby("set", sort=False)
    figure.set_size_inches(12, 3.6 * len(sets))
    for (held_out, rows), panels in zip(sets, figure.subplots(len(sets), 3, squeeze=False), strict=True):
        draw_curves(panels[0], rows, DISTINCT, f"{held_out}: distinct right answers")
        draw_curves(panels[1], rows, "pass@1", "pass@1")
        draw_pass_at_k(panels[2], select(rows, step=last))
    panels[2].legend(loc="lower right")
