"""What a slow reward and the log of rollouts cost: python -m experiments.bench_overlap

The `tiny` workload is timed as it is. Its reward then sleeps for as long as that step took, at a staleness of 0 and
of 1. The log's cost is the time that the first run spends on it in a step, which `step_time` leaves out.
"""

import argparse
import dataclasses
import json
import statistics
import time
from typing import Any
from unittest import mock

import rlx
from experiments.harness.workloads import WORKLOADS, Workload, length_mod_7, trained
from rlx.runs.rollouts import RolloutLog

LR = 1e-6


def seconds_a_step(w: Workload, sleep: float = 0, **options: Any) -> float:
    def slow(completions: list[str], is_tied: list[bool], **_: object) -> list[float]:
        time.sleep(sleep)
        return length_mod_7(completions, is_tied)

    with trained(w, lr=LR, reward=slow, **options) as run:
        # The last steps have no later rollout to work on, so they are left out with those that compile.
        return float(rlx.results(run)["step_time"][2:-2].median())


def measure(w: Workload) -> dict[str, float]:
    add, logging = RolloutLog.add, []

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        add(*arguments)
        logging.append(time.perf_counter() - began)

    with mock.patch.object(RolloutLog, "add", timed):
        computing = seconds_a_step(w)
    fresh, stale = (seconds_a_step(w, computing, staleness=staleness) for staleness in (0, 1))
    return {
        "step_s": computing,
        "log_share": statistics.median(logging) / computing,
        "staleness_0_s": fresh,
        "staleness_1_s": stale,
        "ratio": stale / fresh,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="How often to take the three runs in turn.")
    rounds = [measure(dataclasses.replace(WORKLOADS["tiny"], steps=14)) for _ in range(parser.parse_args().rounds)]
    for each in rounds:
        print(json.dumps(each))
    print(json.dumps({f"median {name}": statistics.median(x[name] for x in rounds) for name in rounds[0]}))


if __name__ == "__main__":
    main()
