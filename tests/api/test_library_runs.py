"""Whole runs on a data set of the Hub, and on a task of reasoning-gym."""

import json
from pathlib import Path

import pytest

import rlx
from rlx.cli import main
from tests.hub import hub  # noqa: F401

pytestmark = pytest.mark.slow

SMALL = {"layers": 1, "width": 8, "heads": 2, "steps": 1, "prompts_per_step": 2, "group_size": 2, "eval_samples": 1}
SMALL |= {"max_new_tokens": 2, "warm_start_steps": 0, "quiet": True}


def test_a_run_on_the_hubs_data_resumes_until_that_changes(hub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"{n}+1=", "answer": str(n + 1)} for n in range(12)]
    hub.commit("us/sums", {"default": {"train": rows[:7], "validation": rows[7:10], "test": rows[10:]}})
    sources = {"data": "hf:us/sums", "eval_data": "hf:us/sums:validation", "test_data": "hf:us/sums:default:test"}
    rlx.train("grpo", out="run", **sources, **SMALL)
    rlx.train("grpo", out="run", resume=True, steps=2, quiet=True)
    results = rlx.load("run").evaluate(eval_split="test", samples=1, quiet=True)
    assert (results["step"], results["n"]) == (2, 2)

    hub.commit("us/sums", {"default": {"train": rows[1:7], "validation": rows[7:10], "test": rows[10:]}})
    with pytest.raises(rlx.UserError, match=r"training data .* has changed"):
        rlx.train("grpo", out="run", resume=True, steps=3, quiet=True)


def test_a_setting_of_reasoning_gym_is_swept_and_stays_with_its_run(tmp_path, monkeypatch):
    pytest.importorskip("reasoning_gym")
    monkeypatch.chdir(tmp_path)
    Path("small.yaml").write_text(json.dumps({x: y for x, y in SMALL.items() if x != "quiet"} | {"max_terms": 2}))
    command = "sweep grpo --task reasoning-gym:chain_sum --config small.yaml --size 60 --seeds 1 --out sweep"
    assert main([*command.split(), "--grid", "max-digits=1"]) == 0
    (run,) = (file.parent for file in Path("sweep").rglob("summary.json"))
    assert main(["train", "grpo", "--out", str(run), "--resume", "--steps", "2"]) == 0
    assert main(["eval", str(run), "--samples", "1", "--out", "table.jsonl"]) == 0
    table = [json.loads(line) for line in Path("table.jsonl").read_text().splitlines()]
    assert len(table) == 2 * json.loads((run / "summary.json").read_text())["final"]["n"]
    for line in table:
        first, sign, second = line["prompt"].partition(": ")[2].split()[:-1]
        assert len(first + second) == 2 and int(line["answer"]) == int(first) + int(sign + second)
