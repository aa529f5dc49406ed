"""Runs, sweeps and labels whose data was passed as a Python object."""

import json
from pathlib import Path

import pandas
import pytest

import rlx
from rlx.io.console import Display
from rlx.sweeps.sweep import Stage
from rlx.training.method import Shared

pytestmark = pytest.mark.usefixtures("untrained")

SMALL = {"layers": 1, "width": 8, "heads": 2, "steps": 1, "max_new_tokens": 2, "prompts_per_step": 2, "quiet": True}
SUMS = [{"question": f"{n}+1=", "answer": str(n + 1)} for n in range(40)]
PAIRS = [{"prompt": f"{n}+1=", "chosen": str(n + 1), "rejected": "no"} for n in range(40)]


@pytest.mark.parametrize(("algorithm", "rows"), [("grpo", SUMS), ("sft", SUMS), ("dpo", PAIRS)])
def test_rows_are_split_and_hashed_as_their_file_is(algorithm, rows, write_rows):
    files = {"data": write_rows("a.jsonl", rows[:35]), "test_data": write_rows("b.jsonl", rows[35:])}
    from_file = rlx.train(algorithm, **files, out="file", **SMALL)
    from_table = rlx.train(algorithm, data=pandas.DataFrame(rows[:35]), test_data=rows[35:], out="table", **SMALL)
    assert from_table.summary["data"] == from_file.summary["data"]


def test_a_run_resumes_with_the_same_rows_or_without_them_and_refuses_others():
    first = rlx.train("grpo", data=SUMS[:30], eval_data={"big": SUMS[30:]}, out="run", **SMALL)
    rlx.train("grpo", data=pandas.DataFrame(SUMS[:30]), out="run", resume=True, steps=2, quiet=True)
    with pytest.raises(rlx.UserError, match=r"the training data \(--data\) has changed"):
        rlx.train("grpo", data=SUMS[:29], out="run", resume=True, steps=3)
    assert len(list(Path("run/user-data").iterdir())) == 2
    Path("run").rename("moved")
    assert rlx.train("grpo", out="moved", resume=True, steps=3, quiet=True).summary["data"] == first.summary["data"]


def test_a_dry_run_and_a_failed_set_up_write_nothing():
    rlx.train("grpo", data=SUMS, out="run", dry_run=True, **SMALL)
    rlx.sweep("grpo", data=SUMS, out="run", dry_run=True, seeds=1, **SMALL)
    with pytest.raises(rlx.UserError, match=r"^data has no .*prompt"):
        rlx.train("grpo", data=[{"riddle": "?"}], out="run", **SMALL)
    assert not list(Path().iterdir())


def test_a_sweep_keeps_rows_once_where_its_jobs_find_them(monkeypatch):
    stages = []
    monkeypatch.setattr(Stage, "run", lambda stage, callbacks: stages.append(stage))
    arms = {"all": {"algorithm": "sft", "data": SUMS[:30]}, "some": "sft"}
    grid = {"some:data": [SUMS[:10], pandas.DataFrame(SUMS[:20])]}
    rlx.sweep(arms, grid=grid, eval_data=SUMS[30:], seeds=1, out="sweep", **SMALL)
    assert len(list(Path("sweep/user-data").iterdir())) == 4
    jobs = [request.prepare(Display(quiet=True), Shared()) for request in stages[0]._requests.values()]
    assert [job.setup.data["train"]["rows"] for job in jobs] == [30, 10, 20]
    assert isinstance(grid["some:data"][1], pandas.DataFrame)
    rlx.sweep(out="sweep", resume=True, quiet=True)
    assert [job.folder.path for job in stages[1].jobs] == [job.folder.path for job in jobs]


def test_pairs_are_labelled_afresh():
    def is_number(completions, **_):
        return [float(text.isdigit()) for text in completions]

    swapped = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS[:3]]
    rlx.label(pairs=swapped, labeller=is_number, out="labels.jsonl", quiet=True)
    assert [json.loads(line)["chosen"] for line in Path("labels.jsonl").read_text().splitlines()] == ["1", "2", "3"]
