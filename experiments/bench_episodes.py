"""What turns and tools cost: python -m experiments.bench_episodes

First, a GRPO step of the `tiny` workload's model on episodes of 8 turns, beside a step on completions of one turn.
Those have as many sampled tokens, or as many tokens in all. Then the wait for a turn's calls in 64 episodes.
"""

import argparse
import dataclasses
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import rlx
from experiments.harness.workloads import WORKLOADS, length_mod_7, make_rows, peak_gigabytes, write_model
from rlx.tasks.environment import Action, Episode

TURN_TOKENS, REPLY_TOKENS = 16, 4
EPISODES, TURNS_WITH_A_TOOL = 64, 8


class Replying:
    def reset(self, row: dict[str, Any]) -> str:
        return row["prompt"]

    def step(self, action: str) -> tuple[str, float, bool]:
        return " t1" * REPLY_TOKENS, 0.0, False


def seconds_a_step(steps: int, new_tokens: int, sampled: int, environment: Any = None, **options: Any) -> float:
    workload, rng = dataclasses.replace(WORKLOADS["tiny"], new_tokens=new_tokens, steps=steps), np.random.default_rng(0)
    held_out, *rows = make_rows(workload, rng)
    task = rlx.Task(rows, [held_out], [length_mod_7], environment=environment)
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch), workload, rng)
        options |= {"prompts_per_step": workload.prompts, "max_new_tokens": new_tokens, "kl_coef": 0, "steps": steps}
        metrics = rlx.results(rlx.train("grpo", model=scratch, task=task, out=f"{scratch}/run", quiet=True, **options))
    assert (metrics["completions/mean_length"] == sampled).all()
    return metrics["step_time"][2:].median()


def nap(seconds: float) -> str:
    """Sleep.

    Args:
        seconds: For how long.
    """
    time.sleep(seconds)
    return "rested"


def seconds_a_turn(seconds: float) -> float:
    tools, times = rlx.Tools([nap]), []
    message = {"tool_calls": [{"function": {"name": "nap", "arguments": {"seconds": seconds}}}]}
    for _ in range(TURNS_WITH_A_TOOL):
        began = time.perf_counter()
        turns = tools.step([Episode({})] * EPISODES, [Action("", message)] * EPISODES)
        times.append(time.perf_counter() - began)
        assert all(turn and turn.observation == "rested" for turn in turns)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8, help="Of each run. The first two are not timed.")
    parser.add_argument("--turns", type=int, default=8, help="Of each episode.")
    arguments = parser.parse_args()
    steps, turns = arguments.steps, arguments.turns
    sampled = turns * TURN_TOKENS
    in_all = sampled + (turns - 1) * REPLY_TOKENS
    found = {
        "episodes_s": seconds_a_step(steps, in_all, sampled, Replying, max_turns=turns, max_turn_tokens=TURN_TOKENS)
    }
    found["episodes_rss_gb"] = peak_gigabytes()
    for name, tokens in (("same_sampled", sampled), ("same_in_all", in_all)):
        found[f"{name}_s"] = seconds_a_step(steps, tokens, tokens)
        found[f"over_{name}"] = found["episodes_s"] / found[f"{name}_s"]
    print(json.dumps(found | {"turn_with_0.2_s_tool_s": seconds_a_turn(0.2)}))


if __name__ == "__main__":
    main()
