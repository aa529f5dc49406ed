"""Run folders that are written by hand, and a reader of the data in their page."""

import base64
import json
import re
import zlib

import yaml

from rlx.runs.folder import RunFolder
from rlx.runs.sweep_index import Entry, write_index


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))  # Unlike rlx, this writes NaN as NaN.


def completion(step, group=0, tokens=("a", "b"), reward=1.0, **fields):
    row = {"step": step, "group": group, "prompt": f"prompt {step}.{group}", "completion": "".join(tokens)}
    row |= {"reward": reward, "advantage": 0.5, "correct": reward == 1, "truncated": False, "length": len(tokens)}
    return row | {"tokens": list(tokens), "logprobs": [-0.5] * len(tokens)} | fields


def write_run(path, steps=10, final=0.5, rollouts=None, samples=None, metrics=None, summary=None, **config):
    """pass@1 goes from 0.1 ± 0.01 to `final` ± 0.02, and the reward is `final` times the step."""
    path.mkdir(parents=True)
    rows = [{"step": step, "reward": final * step, **(metrics or {})} for step in range(1, steps + 1)]
    for name, lines in {"metrics": rows, "rollouts": rollouts, "samples": samples}.items():
        if lines is not None:
            write_lines(path / f"{name}.jsonl", lines)
    (path / "config.yaml").write_text(yaml.safe_dump({"algorithm": "grpo", "seed": 0, "steps": steps, **config}))
    results = {"start": {"pass@1": 0.1, "pass@1_stderr": 0.01}, "final": {"pass@1": final, "pass@1_stderr": 0.02}}
    RunFolder(path).write_summary({"steps": steps, "score": "pass@1", **results, **(summary or {})})
    return path


def write_sweep(path, rates, seeds, run):
    """`run(lr, seed)` gives `write_run`'s keywords, or None for a run that has not started."""
    path.mkdir()
    entries = []
    for lr in rates:
        for seed in range(seeds):
            name = f"lr={lr}-seed={seed}"
            entries.append(Entry(RunFolder(path / name), name, "grpo", "grpo", seed, {"lr": lr}))
            if (keywords := run(lr, seed)) is not None:
                write_run(path / name, lr=lr, seed=seed, **keywords)
    write_index(path, entries, "pass@1", minimize=False)
    return path


def data_of(page):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page.read_text())[1])


def unpack(packed):
    return json.loads(zlib.decompress(base64.b64decode(packed)))
