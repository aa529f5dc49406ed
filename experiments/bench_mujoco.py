"""control-ppo and iql on Gymnasium's MuJoCo tasks: python -m experiments.bench_mujoco returns|offline|time

returns trains each task and seed with the defaults, and prints the table beside CleanRL's. It resumes what --out holds.
offline records a mixed data set from a task's checkpoints with Minari's collector, and trains bc and iql on it.
time runs the same training in rlx and in Stable-Baselines3, one after the other, each as a whole process.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import jax
import minari
import numpy as np
import yaml

import rlx
from rlx.io.console import Display

SEEDS = (0, 1, 2)
# From CleanRL's docs/benchmark/ppo_continuous_action.md: the mean and standard deviation over its seeds.
CLEANRL = {"Hopper-v4": (2382.86, 271.74), "HalfCheetah-v4": (1442.64, 46.03), "Walker2d-v4": (2287.95, 571.78)}
LAST_EPISODES = 100

CHECKPOINT_EVERY = 48
# Who plays, as a step of PPO or None for random actions, and for how many moves. 0.7 is the default --random-share.
MIXTURES: dict[str, list[tuple[int | None, int]]] = {
    "random-expert": [(None, 70_000), (488, 30_000)],
    "checkpoints": [(step, 10_000) for step in range(0, 488, CHECKPOINT_EVERY)],
}
OFFLINE: dict[str, dict[str, Any]] = {"bc": {}, "iql": {"expectile": 0.7, "beta": 3.0}}  # The paper's, for locomotion.
OFFLINE_STEPS, OFFLINE_EPISODES = 300, 20


def trained(out: Path, task: str, seed: int) -> Any:
    kept: dict[str, Any] = {"eval_every": 0, "checkpoint_every": CHECKPOINT_EVERY, "keep_checkpoints": 20}
    return rlx.train("control-ppo", env=f"gymnasium:{task}", seed=seed, out=out / f"{task}-{seed}", resume=True, **kept)


def last_training_return(run: Any) -> float:
    """Average the last 100 training episodes. Those of the earliest step that is needed count with their mean."""
    steps = rlx.results(run).query("episodes > 0")[::-1]
    counted = np.diff(np.minimum(steps["episodes"].cumsum(), LAST_EPISODES), prepend=0)
    return float(np.average(steps["return"], weights=counted))


def returns(out: Path) -> None:
    rows = []
    for task, (mean, spread) in CLEANRL.items():
        runs = [trained(out, task, seed) for seed in SEEDS]
        training, greedy = [last_training_return(x) for x in runs], [x.summary["final"]["return"] for x in runs]
        rows.append(
            f"| {task} | {_spread(training)} | {_each(training)} | {mean:.0f} ± {spread:.0f} | {_spread(greedy)} |"
        )
    print("| task | rlx | its seeds | CleanRL | rlx's last evaluation |", "|---" * 5 + "|", *rows, sep="\n")


def record(run: Path, task: str, mixture: str, name: str) -> None:
    """Record whole episodes of each player in turn. A checkpoint plays as it did in training, with its noise."""
    env, moves = minari.DataCollector(gymnasium.make(task)), 0
    for step, wanted in MIXTURES[mixture]:
        learner, _, state = rlx.load(run, step)._restored({}, Display(quiet=True))

        def sample(seen: Any, move: int, learner: Any = learner, state: Any = state, step: Any = step) -> jax.Array:
            key = jax.random.fold_in(jax.random.PRNGKey(0), move)
            if step is None:
                return learner.program.world.random_action(key)
            return learner.algorithms[0].sampler(state)(seen, key).clip(-1, 1)

        act, enough = jax.jit(sample), moves + wanted
        while moves < enough:
            seen, ended = env.reset(seed=moves)[0], False
            while not ended:
                seen, _, terminated, truncated, _ = env.step(np.asarray(act(np.float32(seen), moves)))
                moves, ended = moves + 1, terminated or truncated
    with warnings.catch_warnings(action="ignore"):  # They ask for an author and a link.
        env.create_dataset(name)


def offline(out: Path, task: str, mixture: str) -> None:
    os.environ["MINARI_DATASETS_PATH"] = str(out / "minari")
    if (mixed := f"{task.partition('-')[0].lower()}/{mixture}-v0") not in minari.list_local_datasets():
        record(trained(out, task, 0).path, task, mixture, mixed)
    rows, data = [], minari.load_dataset(mixed)
    for name, own in OFFLINE.items():
        options: dict[str, Any] = {"steps": OFFLINE_STEPS, "eval_every": 0, "eval_episodes": OFFLINE_EPISODES}
        options |= own | {"resume": True}
        runs = [
            rlx.train(name, data=f"minari:{mixed}", seed=x, out=out / f"{task}-{mixture}-{name}-{x}", **options)
            for x in SEEDS
        ]
        final = [run.summary["final"]["return"] for run in runs]
        rows.append(f"| {name} | {_spread(final)} | {_each(final)} |")
    earned, lengths = np.transpose([(x.rewards.sum(), len(x)) for x in data.iterate_episodes()])
    print(f"{data.total_steps} moves in {len(earned)} episodes, with a mean return of {earned.mean():.0f}")
    print(f"({np.average(earned, weights=lengths):.0f} weighted by length, and {earned.max():.0f} at most)")
    print("| method | return | its seeds |", "|---" * 3 + "|", *rows, sep="\n")


def timed(command: list[Any]) -> tuple[dict[str, float], str]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, cpu_before = time.perf_counter(), cpu()
    printed = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"wall_s": time.perf_counter() - began, "cpu_s": cpu() - cpu_before}, printed


def time_both(task: str, steps: int, sb3_python: str) -> None:
    """Stable-Baselines3 does not evaluate, so rlx plays only one episode at each end."""
    with tempfile.TemporaryDirectory() as scratch:
        run, flags = Path(scratch, "run"), f"--env gymnasium:{task} --steps {steps} --eval-every 0 --eval-episodes 1"
        ours, _ = timed([sys.executable, "-m", "rlx", "train", "control-ppo", *flags.split(), "--quiet", "--out", run])
        config, metrics = yaml.safe_load((run / "config.yaml").read_text()), rlx.results(run)
        last_return = last_training_return(run)
    ours |= {"s_per_step": metrics["step_time"][1:].mean(), "return": last_return}
    theirs, printed = timed([sb3_python, Path(__file__).with_name("bench_mujoco_sb3.py"), json.dumps(config)])
    theirs |= json.loads(printed.splitlines()[-1])
    for each in (ours, theirs):
        each["wall_s_at_488_steps"] = each["wall_s"] + (488 - steps) * each["s_per_step"]
    ratios = {name: x / theirs[name] for name, x in ours.items() if name != "return"}
    print(json.dumps({"task": task, "steps": steps, "rlx": ours, "sb3": theirs, "rlx / sb3": ratios}, indent=2))


def _spread(values: list[float]) -> str:
    return f"{np.mean(values):.0f} ± {np.std(values):.0f}"


def _each(values: list[float]) -> str:
    return ", ".join(f"{x:.0f}" for x in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["returns", "offline", "time"])
    parser.add_argument("--out", type=Path, default=Path("runs/mujoco"), help="The folder of returns and offline.")
    parser.add_argument("--task", default="HalfCheetah-v4", help="The task of offline and time.")
    parser.add_argument("--mixture", choices=MIXTURES, default="random-expert", help="The data of offline.")
    parser.add_argument("--steps", type=int, default=488, help="The steps to time, of 2,048 moves each.")
    parser.add_argument("--sb3-python", default=sys.executable, help="A Python with Stable-Baselines3 and MuJoCo.")
    given = parser.parse_args()
    if given.part == "time":
        time_both(given.task, given.steps, given.sb3_python)
    elif given.part == "offline":
        offline(given.out.resolve(), given.task, given.mixture)
    else:
        returns(given.out.resolve())


if __name__ == "__main__":
    main()
