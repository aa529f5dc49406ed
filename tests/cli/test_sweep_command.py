"""What `rlx sweep` plans and refuses, which needs no training."""

import re
from pathlib import Path

import pytest

import rlx

RECIPE = """
from rlx.recipes import grpo

def mine(alpha: float = 0.1):
    return grpo(kl_coef=alpha)
"""


@pytest.fixture
def plan(rlx_command):
    Path("my.py").write_text(RECIPE)

    def dry_run(words):
        result = rlx_command("sweep", *words.split(), "--task", "grid", "--difficulty", 3, "--out", "out", "--dry-run")
        assert (result.status, Path("out").exists()) == (0, False), result.err
        return result.out

    return dry_run


@pytest.mark.parametrize(
    ("words", "points", "warm_starts", "compilations"),
    [
        ("grpo --grid lr=1e-4,3e-4 temperature=0.7,1 steps=5,9", 8, 2, 1),
        ("grpo --grid lr=1e-4,3e-4 group-size=4,8", 4, 2, 2),
        ("grpo --grid kl-coef=0,0.01,0.1", 3, 2, 2),
        ("grpo --grid warm-start-lr=1e-3,3e-3", 2, 4, 1),
        ("grpo --grid corruption=0.1,0.5", 2, 4, 2),
        ("grpo my.py:mine --grid lr=1e-4,3e-4 mine:alpha=0.1,0.2,0.3", 8, 2, 1),
        ("a=grpo b=grpo --grid b:epochs=2 --warm-start-steps 0", 2, 0, 2),
        ("grpo --reward shortest_path answer_format --grid reward-weights=[1,0],[1,1]", 2, 2, 1),
        ("grpo --random lr=1e-5:1e-3:log --trials 3 --grid epochs=1,2", 6, 2, 2),
    ],
)
def test_a_dry_run_counts_the_work(plan, words, points, warm_starts, compilations):
    printed = plan(f"{words} --seeds 2")
    counts = [int(n) for n in re.findall(r"\d+", printed.splitlines()[0])]
    assert counts == [points, 2 * points, 2 * points, warm_starts, compilations]
    assert printed.count("(seeds 0, 1)") == points


def test_random_draws_stay_in_range_spread_on_a_log_scale_and_extend(plan):
    def rates(trials):
        printed = plan(f"grpo --seeds 1 --random lr=1e-8:1:log --trials {trials}")
        return [float(rate) for rate in re.findall(r"lr=(\S+)", printed)]

    many = rates(20)
    assert rates(3) == many[:3]
    assert 1e-8 <= min(many) < 1e-5 < 1e-3 < max(many) <= 1
    assert set(re.findall(r"warmup.steps=(\S+)", plan("grpo --seeds 1 --random warmup-steps=1:3 --trials 40"))) == set(
        "123"
    )


def test_a_file_holds_arms_and_flags_override_it(plan):
    arms = "arms:\n  grpo:\n    grid: {kl-coef: [0.1, 0.2]}\n  own: {algorithm: my.py:mine, alpha: 0.5}\n"
    Path("sweep.yaml").write_text(f"{arms}seeds: 5\nlr: 1\ngrid:\n  lr: [1e-4, 1e-3]\n")
    assert plan("--config sweep.yaml --seeds 1").startswith("points 6, runs 6,")


def test_runs_per_batch_gives_batches_of_one_size(plan):
    assert "10 runs, 4 at a time" in plan("grpo --seeds 10 --runs-per-batch 4")
    assert "10 runs, 5 at a time" in plan("grpo --seeds 10 --runs-per-batch 9")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("grpo --grid grop-size=4,8", "grop_size (did you mean group_size?)"),
        ("grpo --grid lr=", "--grid lr needs a list of one or more values"),
        ("grpo --grid", "--grid: expected at least one"),
        ("grpo --grid lr", "OPTION=A,B"),
        ("grpo --grid lr=1e-4,-1", "--lr: input should be greater than or equal to 0, not '-1'"),
        ("grpo --grid lr=1e-4,fast", "--lr: input should be a valid number"),
        ("grpo --grid lr=1e-4,0.0001", "twice"),
        ("grpo --grid lr=1 lr=2", "lr twice"),
        ("grpo --grid group-size=8,1", "--group-size 1 is too small"),
        ("grpo --grid seed=1,2", "--seeds"),
        ("grpo --grid lr=1,2 --lr 3", "--lr is both set and swept"),
        ("grpo --grid gpro:lr=1", "the arm gpro (did you mean grpo?)"),
        ("grpo --random lr=1e-3:1e-5 --trials 2", "a low number, a higher one"),
        ("grpo --random lr=0:1:log --trials 2", "above 0"),
        ("grpo --random top-p=0.5:2 --trials 2", "--top-p: input should be less than or equal to 1"),
        ("grpo --random lr=0:1", "--trials"),
        ("grpo --trials 2", "--random"),
        ("grpo --seeds 0", "--seeds"),
        ("grpo --seeds 99999", "99,999 runs"),
        ("grpo --metric pass@3", "pass@3 is not a held-out result"),
        ("grpo --temprature 1", "did you mean temperature?"),
        ("grpo grpo", "two arms are called grpo"),
        ("grpo gpro", "unknown algorithm 'gpro'"),
        ("../x=grpo", "cannot name an arm"),
        ("--seeds 2", "name one or more algorithms"),
        ("grpo --data data.jsonl --retest-seeds 2", "--test-data"),
        ("grpo --eval-split test --retest-seeds 2", "validation prompts"),
        ("grpo --submit local --resources gpuz=1", "gpuz"),
        ("grpo --resources timeout_min=5", "--submit"),
        ("--algorithms grpo", "unknown option --algorithms"),
        ("--resume", "out holds no sweep to resume"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(rlx_command, words, cause):
    Path("data.jsonl").write_text('{"prompt": "a", "answer": 1}\n{"prompt": "b", "answer": 2}')
    result = rlx_command("sweep", *words.split(), "--out", "out")
    assert (result.status, Path("out").exists()) == (2, False)
    assert cause in result.err


def test_an_empty_grid_from_python_is_named(tmp_path):
    with pytest.raises(rlx.UserError, match="--grid is empty"):
        rlx.sweep("grpo", grid={}, out=tmp_path)


def test_a_sweep_never_writes_over_other_work(rlx_command):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    assert "is not a sweep" in rlx_command("sweep", "grpo", "--out", "out", "--resume").err
    Path("out/sweep.yaml").write_text("arms: grpo")
    assert "already holds a sweep" in rlx_command("sweep", "grpo", "--out", "out").err
    assert Path("out/results.csv").read_text() == "mine"
