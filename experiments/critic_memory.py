"""The memory and the time that a critic costs.

PPO and GRPO each sort digits with random weights, keep a reference, and make one update from a rollout, so they differ
in the critic alone. Each measurement is a process of its own, after one that is not counted and fills the compilation
cache. On a CPU the memory is the peak of the whole process, most of which is JAX itself at the small sizes.
Intervals are over seeds. Run it on a quiet machine.
"""

import concurrent.futures
import functools
import multiprocessing
import tempfile
from typing import Any

import jax
import pandas as pd
from matplotlib.figure import Figure

import rlx
from experiments.harness.drawing import draw_lines
from experiments.harness.trial import Trial
from experiments.harness.values import last, ratio
from experiments.harness.verdicts import Criterion, Precondition
from experiments.harness.workloads import peak_gigabytes

CLAIM = "By doing without a critic, GRPO needs less memory and less time for a step than PPO."
SOURCE = "GRPO, arXiv:2402.03300, section 4.1.1"
PRECONDITIONS: dict[str, Precondition] = {}
CRITERIA = {
    "memory": Criterion(
        "PPO's peak memory over GRPO's, at the largest size", ratio("memory", "PPO", "GRPO", size=last), above=1
    ),
    "time": Criterion(
        "PPO's seconds a step over GRPO's, at the largest size", ratio("time", "PPO", "GRPO", size=last), above=1
    ),
}
_BOTH = {"names": ["GRPO", "PPO"], "models": ["tiny", "small", "medium"], "steps": 5}
SETTINGS: dict[str, dict[str, Any]] = {
    "full": {**_BOTH, "seeds": 3, "prompts_per_step": 4, "difficulty": 8},
    "quick": {"names": ["PPO"], "models": ["tiny"], "steps": 2, "seeds": 1, "prompts_per_step": 1, "difficulty": 2},
    "large": {**_BOTH, "seeds": 5, "prompts_per_step": 32, "difficulty": 256},
}
ARMS: dict[str, dict[str, Any]] = {"GRPO": {"algorithm": "grpo"}, "PPO": {"algorithm": "ppo", "kl_target": 0}}
SHARED = {"task": "sort", "warm_start_steps": 0, "epochs": 1, "kl_coef": 0.04, "eval_prompts": 1, "eval_samples": 1}


def one_run(options: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        seconds = rlx.results(rlx.train(out=folder, quiet=True, **options))["step_time"][1:].median()
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {"memory": peak_gigabytes() if on_device is None else on_device / 2**30, "time": seconds}


def measure(trial: Trial, names: list[str], models: list[str], **options: Any) -> pd.DataFrame:
    def in_own_process(function: Any, *arguments: Any, **keywords: Any) -> Any:
        """This process leaves an accelerator's memory alone. A spawned one would inherit this one's peak memory."""
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(function, *arguments, **keywords).result()

    def runs_of(model: str) -> pd.DataFrame:
        rows = [
            {
                "arm": x,
                "seed": seed,
                **in_own_process(one_run, SHARED | ARMS[x] | options | {"model": model, "seed": seed}),
            }
            for seed in (trial.seeds.stop, *trial.seeds)
            for x in names
        ]
        return pd.DataFrame(rows[len(names) :]).assign(model=model, size=models.index(model))

    in_own_process(trial.require_equal, ARMS, **SHARED, **options)
    return pd.concat(trial.kept(model, functools.partial(runs_of, model)) for model in models)


def draw(figure: Figure, values: pd.DataFrame) -> None:
    memory, time = figure.subplots(1, 2)
    draw_lines(memory, values, "model", "memory", "peak memory, GiB")
    draw_lines(time, values, "model", "time", "seconds a step")
    memory.set_ylim(bottom=0)
    time.set_yscale("log")
    memory.legend()
