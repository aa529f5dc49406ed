"""Time `rlx view` and its page on a made-up run: `python -m experiments.bench_view [--completions N] [--tokens N]`."""

import argparse
import json
import os
import statistics
import string
import tempfile
import time
from pathlib import Path

import numpy as np

import rlx
from experiments.harness import browser

GROUPS, GROUP_SIZE = 2, 8
METRICS = ("reward", "entropy", "kl", "frac_reward_zero_std", "completions/mean_length", "grad_norm")
ACTIONS = {
    "another step": "document.getElementById('earlier').click()",
    "first search": "const box = document.getElementById('search'); box.value = 'the'; box.oninput()",
}


def write_run(folder: Path, completions: int, tokens: int) -> None:
    """Write the logs of a run. Its tokens are random words with Zipf's frequencies, which compress worse than prose."""
    rng = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    words = np.array([" the", *(" " + "".join(rng.choice(letters, rng.integers(1, 7))) for _ in range(20_000))])
    steps = range(1, completions // (GROUPS * GROUP_SIZE) + 1)
    names = [*METRICS, *(f"other/{number}" for number in range(24))]
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "rollouts.jsonl").open("w") as rollouts:
        for step in steps:
            print(json.dumps({"step": step} | {name: rng.random() for name in names}), file=metrics)
            for place in range(GROUPS * GROUP_SIZE):
                pieces, reward = words[rng.zipf(1.2, tokens) % len(words) - 1].tolist(), float(rng.integers(2))
                row = {"step": step, "group": place // GROUP_SIZE, "prompt": f"Problem {step}.{place // GROUP_SIZE}"}
                row |= {"completion": "".join(pieces), "reward": reward, "advantage": 2 * reward - 1, "length": tokens}
                row |= {"tokens": pieces, "logprobs": (-rng.exponential(0.5, tokens)).round(4).tolist()}
                print(json.dumps(row), file=rollouts)


def measure(page: Path) -> dict[str, float]:
    """Return the seconds until the page is painted in a new browser, and those that each action then takes."""
    with browser.start() as chromium:
        time.sleep(2)  # The browser goes on starting for a while, which is no cost of the page.
        chromium.execute_cdp_cmd("Performance.enable", {"timeDomain": "threadTicks"})
        chromium.get(page.as_uri())
        seconds = {"open": browser.wait(chromium)}
        counters = {x["name"]: x["value"] for x in chromium.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]}
        seconds["open, as CPU time of the page's main thread"] = counters["ThreadTime"]
        for name, script in ACTIONS.items():
            began = chromium.execute_script(f"const began = performance.now() / 1000; {script}; return began")
            seconds[name] = browser.wait(chromium) - began
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--completions", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=256, help="in each completion")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if browser.MISSING:
        parser.error(browser.MISSING)
    with tempfile.TemporaryDirectory() as scratch:
        write_run(Path(scratch), options.completions, options.tokens)
        view = rlx.view
        began = time.perf_counter()
        page = Path(view(scratch))
        log, size = ((page.parent / name).stat().st_size / 1e6 for name in ("rollouts.jsonl", page.name))
        print(f"wrote a page of {size:.1f} MB from a log of {log:.1f} MB in {time.perf_counter() - began:.1f} s")
        print(f"load average before the browser starts: {os.getloadavg()[0]:.2f} on {os.cpu_count()} cores")
        trials = [measure(page) for _ in range(options.repeats)]
    for name in trials[0]:
        seconds = [trial[name] for trial in trials]
        print(f"{name}: median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")


if __name__ == "__main__":
    main()
