"""Sweeps whose points are forks."""

import shutil

import pytest

import rlx
from rlx.cli import main
from rlx.runs.folder import RunFolder

pytestmark = pytest.mark.slow

OFTEN = {"checkpoint_every": 1, "keep_checkpoints": 9, "quiet": True}


def column(run, name):
    return [row[name] for row in RunFolder(run).read_rows("metrics.jsonl")]


def test_forked_points_train_side_by_side_and_resume_without_their_parent(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = {"layers": 1, "width": 16, "heads": 2, "prompts_per_step": 2, "group_size": 2, "eval_prompts": 2}
    rlx.train("grpo", task="tune", seed=7, steps=4, warm_start_steps=2, eval_samples=1, out="p", **small, **OFTEN)
    entropy, rates = column("p", "entropy"), column("p", "learning_rate")
    command = f"sweep grpo --fork p@2 --seeds 2 --grid lr={rates[0]:.2g},0.5 --out s --resume".split()
    assert main([*command, "--dry-run"]) == 0
    assert "warm starts 0, compilations of the step 1" in capsys.readouterr().out
    assert main([*command, "--quiet"]) == 0
    same, reseeded = (column(f"s/grpo-lr=0.00015-seed={seed}", "entropy") for seed in (7, 8))
    assert same == pytest.approx(entropy, rel=1e-4)
    assert reseeded[:2] == entropy[:2] and reseeded[2] != pytest.approx(entropy[2], rel=1e-5)
    assert column("s/grpo-lr=0.5-seed=7", "learning_rate") == [*rates[:2], 0.5, 0.5]
    shutil.rmtree("p")
    assert main([*command, "--steps", "5", "--quiet"]) == 0
    assert rlx.results("s").groupby("run")["step"].max().tolist() == [5] * 4


def test_a_fork_may_be_an_arms_option_or_swept_and_is_retested(tmp_path):
    parent = rlx.train("q-learning", steps=4, out=tmp_path / "p", **OFTEN)
    arms = {"new": "q-learning", "late": {"algorithm": "q-learning", "fork": parent}}
    arms["early"] = {"algorithm": "q-learning", "grid": {"fork": [f"{parent.path}@{step}" for step in (1, 2)]}}
    options = {"seeds": 1, "retest_seeds": 1, "out": tmp_path / "s", "resume": True, "quiet": True}
    sweep = rlx.sweep(arms, steps=6, **options)
    runs = [RunFolder(sweep.path / run) for run in sweep.results["run"]]
    assert [run.read_summary()["resumed_from_step"] for run in runs] == [None, 4, 1, 2]
    assert column(sweep.test.path / "late-seed=100000", "loss")[:4] == column(parent, "loss")
    shutil.rmtree(parent.path)
    assert rlx.sweep(arms, steps=6, **options).results["status"].tolist() == ["finished"] * 4
