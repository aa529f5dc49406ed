"""For the figures on preferences: the task `tune`, whose true reward is known, and a simulated person's labels."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import rlx

NOTES = "abcdefgh"
SHARPNESS = 4.0  # A person prefers a tune with probability sigmoid(this x its lead in true reward).
_PRINCIPLE, _QUESTION = "fit", "{principle}{prompt}{a} {b}="


def taste(prompt: str, tune: str, notes: int) -> float:
    """The task's reward, written again for texts that no run has sampled."""
    if len(tune) != notes or set(tune) - set(NOTES):
        return 0.0
    height = np.mean([NOTES.index(note) for note in tune]) / (len(NOTES) - 1)
    monotony = np.mean([a == b for a, b in itertools.combinations(tune, 2)])
    return 2 * max(float((height if "+" in prompt else 1 - height) - monotony), 0.0)


def first_model(work: Path, notes: int, steps: int) -> Any:
    """SFT on random tunes. Every run starts from it, so intervals leave out its own noise."""
    return rlx.train("sft", task="tune", difficulty=notes, steps=steps, eval_every=0, out=work / "sft", resume=True)


def held_out_prompts(run: Any) -> list[str]:
    return sorted(set(pd.read_json(run.path / "samples.jsonl", lines=True)["prompt"]))


def persons_labels(model: Any, prompts: int, seed: int, out: Path) -> Path:
    """Pairs of the model's samples, each with one vote drawn from Bradley-Terry on the true reward."""
    soft = out.with_suffix(".soft.jsonl")
    rlx.label(model, out=soft, prompts=prompts, label_temperature=1 / SHARPNESS, seed=seed, resume=True)
    rng, rows = np.random.default_rng(seed), map(json.loads, soft.read_text(encoding="utf-8").splitlines())
    return write_rows(out, (row | {"preference": int(rng.random() < row["preference"])} for row in rows))


def comparisons(count: int, notes: int, seed: int) -> list[dict[str, str]]:
    """Draw pairs of random tunes, each with the truly better one chosen."""
    rng, rows = np.random.default_rng(seed), list[dict[str, str]]()
    while len(rows) < count:
        title, a, b = ("".join(rng.choice([*NOTES], size)) for size in (3, notes, notes))
        prompt = title + rng.choice(["+", "-"])
        if lead := round(taste(prompt, a, notes) - taste(prompt, b, notes), 6):
            rows.append({"prompt": prompt, "chosen": a if lead > 0 else b, "rejected": b if lead > 0 else a})
    return rows


def judges_lessons(work: Path, pairs: list[dict[str, str]], share_in_a: float) -> dict[str, Any]:
    """Return the options with which `sft` teaches a judge. That share of the better tunes is shown as A."""
    rows = []
    for pair, is_a in zip(pairs, np.random.default_rng(0).random(len(pairs)) < share_in_a, strict=True):
        a, b = (pair["chosen"], pair["rejected"])[:: 1 if is_a else -1]
        asked = _QUESTION.format(principle=_PRINCIPLE, prompt=pair["prompt"], a=a, b=b)
        rows.append({"prompt": asked, "completion": "A" if is_a else "B"})
    return {"data": write_rows(work / "lessons.jsonl", rows), "lr_schedule": "cosine", "eval_every": 0}


def as_judge(taught: Any, work: Path) -> dict[str, Any]:
    """Return the options with which `rlx.label` asks a run that was taught `judges_lessons`."""
    (work / "principles.txt").write_text(_PRINCIPLE, encoding="utf-8")
    return {"labeller": taught, "principles": work / "principles.txt", "judge_template": _QUESTION}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
