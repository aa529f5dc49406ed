"""`rlx eval --out`, and tasks with several held-out sets."""

import dataclasses
import json
from pathlib import Path

import pandas
import pytest

import rlx
from rlx.api.eval_table import write_table
from rlx.cli import main
from rlx.tasks.load import checked_task

pytestmark = pytest.mark.slow

SMALL = {"layers": 1, "width": 8, "heads": 2, "steps": 1, "prompts_per_step": 2, "quiet": True}
RL = {**SMALL, "group_size": 2, "eval_samples": 1}
TASK = """
import rlx

def is_odd(completions, **_):
    return [sum(text.encode()) % 2 for text in completions]

def level(size, **_):
    return size

def sums():
    rows = [{"prompt": f"{n}+1=", "answer": str(n + 1), "size": n // 10, "length": "its own"} for n in range(30)]
    held_out = {"easy": rows[:3], "hard": rows[26:]}
    return rlx.Task(rows, held_out, [is_odd, level], lambda row, _: row["answer"], {"max_new_tokens": 3})
"""


class Echo:
    def reset(self, row):
        return f"say {row['n']}"

    def step(self, action):
        return "more", 1.0, False


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sums.py").write_text(TASK)


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_a_tasks_sets_are_scored_in_training_and_listed_by_eval(capfd):
    rlx.train("grpo", task="sums.py:sums", out="run", warm_start_steps=0, **RL)
    rlx.train("grpo", out="run", resume=True, steps=2, quiet=True)
    summary = json.loads(Path("run/summary.json").read_text())
    final = summary["final"]
    assert (summary["steps"], summary["data"]["train"]["rows"]) == (2, 30 - 3 - 4)
    assert (final["easy/n"], final["hard/n"], final["n"]) == (3, 4, 3)
    assert (final["easy/rewards/level/mean"], final["hard/rewards/level/mean"]) == (0, 2)

    capfd.readouterr()
    assert main(["eval", "run", "--samples", "2", "--out", "new/table.jsonl", "--json"]) == 0
    results, table = json.loads(capfd.readouterr().out), pandas.DataFrame(lines("new/table.jsonl"))
    assert table["set"].tolist() == ["easy"] * 9 + ["hard"] * 12
    assert table["greedy"].tolist() == [False, False, True] * 7
    assert table["group"].tolist()[::3] == [0, 1, 2, 0, 1, 2, 3]
    assert table["answer"].tolist() == [str(int(prompt[:-3]) + 1) for prompt in table["prompt"]]
    assert table["rewards/is_odd"].tolist() == [sum(text.encode()) % 2 for text in table["completion"]]
    assert table["correct"].tolist() == (table["rewards/is_odd"] == 1).tolist()
    assert table["reward"].tolist() == (table["rewards/is_odd"] + table["size"]).tolist()
    assert table["length"].between(1, 3).all() and (table["length"][table["truncated"]] == 3).all()
    for (name, is_greedy), part in table.groupby(["set", "greedy"]):
        assert results[f"{name}/{'greedy_accuracy' if is_greedy else 'pass@1'}"] == pytest.approx(part.correct.mean())


def test_a_sweep_of_sft_ranks_by_one_of_the_tasks_sets():
    rlx.sweep("sft", task="sums.py:sums", seeds=1, metric="hard/rewards/level/mean", out="sweep", **SMALL)
    (summary,) = Path("sweep").rglob("summary.json")
    final = json.loads(summary.read_text())["final"]
    assert final["hard/rewards/level/mean"] == 2 and final["loss"] > 0


def test_an_episodes_line_has_its_messages():
    sets = {"low": [{"n": 1}], "high": [{"n": 9}]}
    task = rlx.Task([{"n": 5}], sets, environment=Echo, defaults={"max_turns": 2, "max_turn_tokens": 2})
    model = rlx.load("tiny", layers=1, width=8, heads=2)
    model.evaluate(task=task, samples=1, max_new_tokens=32, out="table.jsonl", quiet=True)
    table = lines("table.jsonl")
    assert [(x["set"], x["prompt"], x["n"]) for x in table[::2]] == [("low", "say 1", 1), ("high", "say 9", 9)]
    for line in table:
        assert [message["role"] for message in line["messages"]] == ["assistant", "user"] * 2
        assert line["messages"][1]["content"] == "more" and line["rewards/episode_return"] == 2


def test_comparisons_get_a_line_each():
    pairs = [{"prompt": f"{n // 2}?", "chosen": f"a{n}", "rejected": "bb", "id": n} for n in range(6)]
    rlx.train("reward-model", data=pairs[:2], eval_data=pairs[2:], out="run", max_new_tokens=4, **SMALL)
    model = rlx.load("run")
    results, table = model.evaluate(out="table.jsonl", quiet=True), lines("table.jsonl")
    assert [(x["id"], x["ranking"]) for x in table] == [(n, [f"a{n}", "bb"]) for n in range(2, 6)]
    assert table[0]["group"] == table[1]["group"] != table[2]["group"]
    assert [x["accuracy"] for x in table] == [x["rewards"][0] > x["rewards"][1] for x in table]
    assert sum(x["loss"] for x in table) / 4 == pytest.approx(results["loss"])


def test_a_control_runs_episodes_get_a_line_each():
    rlx.train("value-iteration", steps=2, out="run", quiet=True)
    results = rlx.load("run").evaluate(episodes=5, out="table.jsonl")
    table = pandas.DataFrame(lines("table.jsonl"))
    assert table["episode"].tolist() == [*range(5)] and "start_value" not in table
    assert table["return"].mean() == pytest.approx(results["return"])


@pytest.mark.parametrize(
    ("out", "cause"),
    [("data.jsonl", "already exists"), ("table.csv", r"ends in \.jsonl"), ("data.jsonl/table.jsonl", "cannot write")],
)
def test_a_bad_out_is_refused_first_and_nothing_is_lost(out, cause):
    Path("data.jsonl").write_text("not even JSON")
    with pytest.raises(rlx.UserError, match=cause):
        rlx.load("tiny", layers=1, width=8, heads=2).evaluate(data="data.jsonl", out=out)
    assert Path("data.jsonl").read_text() == "not even JSON"


def test_a_failed_evaluation_leaves_no_file():
    with pytest.raises(rlx.UserError, match="cannot read"):
        rlx.load("tiny", layers=1, width=8, heads=2).evaluate(data="missing.jsonl", out="table.jsonl")
    assert not Path("table.jsonl").exists()


def test_any_value_of_a_row_is_written_as_json():
    write_table("table.jsonl", [{"reward": float("nan"), "row": {"reward": 1, "file": Path("a"), "text": "\ud800\n"}}])
    assert lines("table.jsonl") == [{"reward": None, "file": "a", "text": "\ud800\n"}]


@pytest.mark.parametrize(
    ("held_out", "cause"),
    [
        ({}, "one or more sets"),
        ({"a/b": [{"prompt": "b"}]}, "cannot be called 'a/b'"),
        ({"rewards": [{"prompt": "b"}]}, "cannot be called 'rewards'"),
        ({"easy": [{"prompt": "b"}], "hard": []}, r"held_out\['hard'\] must be a list of one or more"),
        ({"prompt": "b"}, "must be a list of one or more"),
    ],
)
def test_bad_sets_are_refused(held_out, cause):
    with pytest.raises(rlx.UserError, match=cause):
        checked_task(dataclasses.replace(rlx.Task([{"prompt": "a"}], []), held_out=held_out))
