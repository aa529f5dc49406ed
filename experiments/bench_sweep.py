"""A sweep of 16 runs against 16 `rlx train` commands: python -m experiments.bench_sweep

Both train the task grid at 4 learning rates on 4 seeds. Each side starts with an empty compilation cache of its
own, so the separate commands compile once between them, as the sweep does.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RATES, SEEDS = ["5e-5", "1e-4", "2e-4", "4e-4"], 4


def seconds_for(commands: list[list[str]]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(Path(scratch, "compiled"))}
        began = time.perf_counter()
        for command in commands:
            subprocess.run([sys.executable, "-m", "rlx", *command, "--quiet"], cwd=scratch, env=environment, check=True)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30, help="RL steps. The default is a tenth of the task's.")
    parser.add_argument("--warm-start-steps", type=int, default=180, help="Likewise.")
    arguments = parser.parse_args()
    common = [
        "grpo",
        "--task",
        "grid",
        "--steps",
        str(arguments.steps),
        "--warm-start-steps",
        str(arguments.warm_start_steps),
    ]
    together = seconds_for([["sweep", *common, "--seeds", str(SEEDS), "--grid", f"lr={','.join(RATES)}"]])
    runs = itertools.product(RATES, range(SEEDS))
    apart = seconds_for([["train", *common, "--lr", rate, "--seed", str(seed)] for rate, seed in runs])
    print(json.dumps({**vars(arguments), "sweep_s": together, "separate_s": apart, "ratio": together / apart}))


if __name__ == "__main__":
    main()
