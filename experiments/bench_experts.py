"""A GRPO step of a mixture of experts beside a dense model of its active size: python -m experiments.bench_experts

The workload `experts` is `tiny` with 16 experts in place of each MLP, of which 2 are active and together as wide as it.
The two take their steps in turn, so that a machine's changing speed falls on both alike.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from experiments.bench import LR
from experiments.harness.workloads import WORKLOADS, Workload, grpo_options
from rlx.api import jobs
from rlx.io.console import Display
from rlx.runs.folder import RunFolder
from rlx.training.method import Shared


def timed_steps(w: Workload, **more: Any) -> Iterator[tuple[float, float]]:
    """Take the steps that `rlx.train` would, and yield the seconds of each on the clock and on the CPUs."""
    with tempfile.TemporaryDirectory() as scratch:
        options, folder = grpo_options(w, scratch) | {"lr": LR} | more, RunFolder(f"{scratch}/run")
        learner = jobs.prepare("grpo", options, None, folder, False, Display(True), Shared()).setup.learner
        frozen, state = learner.init(lambda *_: None)
    for _ in range(w.steps):
        began = time.perf_counter(), time.process_time()
        state, metrics = jax.block_until_ready(learner.advance(frozen, state, 1, [0]))
        if not metrics["grad_norm"].item() > 0:
            raise RuntimeError("a step had no gradient, so it is not the workload")
        yield time.perf_counter() - began[0], time.process_time() - began[1]


def measure(dense: Workload, experts: Workload, **of_experts: Any) -> dict[str, float]:
    turns = list(zip(timed_steps(dense), timed_steps(experts, **of_experts), strict=True))
    (dense_s, dense_cpu_s), (experts_s, experts_cpu_s) = np.median(turns[2:], axis=0).tolist()
    return {"dense_s": dense_s, "experts_s": experts_s, "ratio": experts_s / dense_s} | {
        "cpu_time_ratio": experts_cpu_s / dense_cpu_s
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--routing-replay", action="store_true")
    print(json.dumps(measure(WORKLOADS["tiny"], WORKLOADS["experts"], **vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
