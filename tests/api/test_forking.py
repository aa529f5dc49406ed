"""Forks of online RL. The parent is trained once, with a checkpoint at every step."""

import hashlib
import json
import shutil
from pathlib import Path

import optax
import pytest
import yaml

import rlx
from rlx.api import jobs
from rlx.api.prompt_records import run_record
from rlx.cli import main
from rlx.io.console import Display
from rlx.runs.folder import RunFolder
from rlx.runs.forks import copy_history, open_origin
from rlx.training.method import Shared
from tests.forks import arrays, assert_same, begun, part, prepared

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"{n:02}", "answer": "1"} for n in range(40)]
SMALL = {"layers": 1, "width": 16, "heads": 2, "prompts_per_step": 4, "group_size": 2, "max_new_tokens": 3}
SMALL |= {"lr": 0.01, "eval_samples": 2, "eval_every": 2, "checkpoint_every": 1, "keep_checkpoints": 9, "quiet": True}
REWARDS = """
def byte_sum(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]

def other_sum(completion_ids, **_):
    return [sum(ids) % 5 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("forks")
    (home / "rewards.py").write_text(REWARDS)
    return home


@pytest.fixture(scope="module")
def parent(home):
    reward = f"{home}/rewards.py:byte_sum"
    return rlx.train("grpo", data=ROWS, reward=reward, staleness=2, steps=5, out=home / "a@b" / "p@1", **SMALL)


def logs(run):
    folder = RunFolder(run)
    rows = [{k: x for k, x in row.items() if k != "step_time"} for row in folder.read_rows("metrics.jsonl")]
    return rows, folder.read("rollouts.jsonl"), folder.read("samples.jsonl")


def files(folder):
    return {x: hashlib.sha256(x.read_bytes()).digest() for x in Path(folder).rglob("*") if x.is_file()}


def test_an_unchanged_fork_equals_its_parent_and_needs_it_no_longer(parent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(parent.path, "copy@x")
    config = Path("copy@x/config.yaml")
    config.write_text(config.read_text().replace(str(parent.path), str(tmp_path / "copy@x")))
    before = files("copy@x")
    begun("grpo", "first/fork", fork="copy@x@3")  # As a kill before its first step leaves it.
    assert files("copy@x") == before
    shutil.rmtree("copy@x")
    Path("first/fork").rename("moved")
    assert main(["train", "grpo", "--fork", "copy@x@3", "--out", "moved", "--resume", "--quiet"]) == 0
    assert logs("moved") == logs(parent)
    assert_same(arrays("moved", 5), arrays(parent, 5))
    assert RunFolder("moved").read_options()["fork"] == f"{tmp_path}/copy@x@3"
    assert RunFolder("moved").read_summary()["best"]["step"] >= 3
    assert prepared("grpo", "next", model="moved").setup.config["fork"] is None
    with pytest.raises(rlx.UserError, match="--fork was"):
        rlx.train("grpo", fork="copy@x@2", out="moved", resume=True)


def test_a_fork_that_was_killed_while_copying_starts_again(parent, tmp_path, capsys):
    begun("grpo", tmp_path / "fork", fork=f"{parent.path}@2", lr=0.5)
    shutil.rmtree(tmp_path / "fork/checkpoints/2")
    job = jobs.prepare("grpo", {}, None, RunFolder(tmp_path / "fork"), True, Display(quiet=True), Shared())
    assert jobs.begin_fork(job, Display(quiet=True)).saved_step == 2
    assert job.setup.config["lr"] == 0.5
    assert "starts again" not in capsys.readouterr().err


def test_other_rewards_and_rows_begin_new_held_out_results(parent, home, tmp_path):
    rows = [{"prompt": f"{n:02}", "answer": "1"} for n in range(20, 99)]
    options = {"data": rows, "reward": f"{home}/rewards.py:other_sum", "curriculum": "skip-ties", "staleness": 0}
    fork = rlx.train("dapo", fork=f"{parent.path}@3", out=tmp_path, quiet=True, **options)
    metrics, rollouts, samples = logs(fork)
    assert [row["loss"] for row in metrics[:3]] == [row["loss"] for row in logs(parent)[0][:3]]
    assert [row["step"] for row in metrics if "eval/n" in row] == [3, 4]
    assert fork.summary["start_step"] == json.loads(samples.splitlines()[0])["step"] == 3
    assert fork.summary["score"] == "rewards/other_sum/mean" in fork.summary["start"]
    assert "rewards/other_sum" in rollouts.splitlines()[-1]
    mine, parents = run_record(fork.path), run_record(parent.path)
    assert not mine.trained & parents.held_out and not mine.held_out & parents.trained
    assert mine.inherited.trained >= parents.trained


def test_a_fork_that_samples_otherwise_keeps_no_results_and_one_that_logs_nothing_no_rollouts(parent, tmp_path):
    begun("grpo", tmp_path, fork=f"{parent.path}@3", max_new_tokens=2, log_rollouts=0)
    assert RunFolder(tmp_path).read_summary()["start"] is None
    assert not (tmp_path / "rollouts.jsonl").exists()


@pytest.mark.parametrize("keeps_results", [True, False])
def test_a_parents_advice_goes_with_its_results_so_that_it_silences_no_other_fork(parent, tmp_path, keeps_results):
    copy, fork = RunFolder(shutil.copytree(parent.path, tmp_path / "parent")), RunFolder(tmp_path / "fork")
    advice = [{"step": 2, "text": "every group is tied"}]
    copy.write_summary(copy.read_summary() | {"advice": advice})
    with fork.claim():
        copy_history(open_origin(f"{copy.path}@3"), fork, {}, keeps_results, keeps_rollouts=False)
    assert fork.read_summary()["advice"] == (advice if keeps_results else [])


def test_a_fork_that_fails_at_once_leaves_its_folder_free(parent, tmp_path):
    with pytest.raises(rlx.UserError, match=r"ZeroDivisionError(?![\s\S]*saved step)"):
        rlx.train("grpo", fork=f"{parent.path}@3", reward=lambda completions: 1 / 0, out=tmp_path, quiet=True)
    assert not RunFolder(tmp_path).is_taken()


@pytest.mark.parametrize(("staleness", "steps"), [(1, [2]), (2, [2, 1]), (3, [1, 1, 2])])
def test_each_slot_of_the_ring_has_its_steps_weights_or_the_oldest(parent, tmp_path, staleness, steps):
    ring = part(begun("grpo", tmp_path, fork=f"{parent.path}@3", staleness=staleness)[0], "past")
    for slot, step in enumerate(steps):
        assert_same({name: x[slot] for name, x in ring.items()}, part(arrays(parent, step), "params"))


def test_parts_that_the_parent_lacks_start_from_the_step(parent, tmp_path):
    before = arrays(parent, 3)
    ppo, notes = begun("ppo", tmp_path / "ppo", fork=f"{parent.path}@3", kl_coef=0.25)
    assert_same(part(ppo, "critic.params.trunk"), part(before, "params"))
    for name in ("params", "optimizer", "frozen.reference", "prompts_drawn"):
        assert_same(part(ppo, name), part(before, name))
    assert ppo["shaping.0"] == 0.25 and "the critic starts from the policy of step 3" in notes

    again, _ = begun("ppo", tmp_path / "again", fork=tmp_path / "ppo", kl_coef=0.5, optimizer=optax.adam(0.1))
    assert again["shaping.0"] == 0.5 and again["optimizer.0.count"] == 0
    assert_same(part(again, "critic.params"), part(ppo, "critic.params"))

    begun("dapo", tmp_path / "dapo", fork=f"{parent.path}@3")
    back, notes = begun("grpo", tmp_path / "back", fork=tmp_path / "dapo")
    assert_same(part(back, "frozen.reference"), part(before, "params"))
    assert "the reference is the policy of step 3" in notes

    moving, _ = begun("grpo", tmp_path / "moving", fork=f"{parent.path}@3", reset_reference_every=4)
    assert_same(part(moving, "reference"), part(before, "frozen.reference"))


def test_a_teacher_comes_and_goes_with_its_algorithm(parent, tmp_path):
    taught, _ = begun("distill", tmp_path / "taught", fork=f"{parent.path}@3", teacher=str(parent.path))
    assert_same(part(taught, "frozen.teacher"), part(arrays(parent, 5), "params"))
    assert prepared("grpo", tmp_path / "x", fork=tmp_path / "taught").setup.config["teacher"] is None


def test_another_algorithm_has_its_own_defaults_and_keeps_what_was_chosen(parent, tmp_path):
    config = prepared("gspo", tmp_path / "x", fork=f"{parent.path}@3").setup.config
    assert (config["clip_low"], config["minibatches"], config["lr"], config["steps"]) == (3e-4, 4, 0.01, 5)
    assert "supervision" not in config
    begun("grpo", tmp_path / "chosen", fork=f"{parent.path}@3", clip_low=0.1, minibatches=2)
    config = prepared("ppo", tmp_path / "x", fork=tmp_path / "chosen").setup.config
    assert [config[name] for name in ("clip_low", "minibatches", "epochs", "kl_coef", "steps")] == [0.1, 2, 4, 0.15, 5]


def test_a_forks_config_repeats_it_and_can_unset_an_option(parent, tmp_path):
    begun("grpo", tmp_path / "a", fork=f"{parent.path}@3", system_prompt="x")
    begun("grpo", tmp_path / "b", fork=tmp_path / "a", lr=0.5)
    stored = yaml.safe_load((tmp_path / "b/config.yaml").read_text()) | {"system_prompt": None}
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(stored))
    job = jobs.prepare("grpo", {}, tmp_path / "edited.yaml", RunFolder(tmp_path / "c"), False, Display(True), Shared())
    assert job.setup.config == stored


def test_a_dry_run_says_what_differs(parent, tmp_path, capsys):
    assert main(f"train grpo --fork {parent.path}@2 --lr 0.5 --dry-run --out {tmp_path}/x".split()) == 0
    assert f"forked from {parent.path}@2: --lr was 0.01 and is now 0.5\n" in capsys.readouterr().out
    assert not (tmp_path / "x").exists()
    assert main(f"train grpo --fork {parent.path}@9 --corruption 0.1".split()) == 2
    assert "no checkpoint 9" in capsys.readouterr().err


def test_the_step_may_be_named(parent, tmp_path):
    best = parent.summary["best"]["step"]
    for spec, step in ((parent, 5), (parent.path, 5), (f"{parent.path}@last", 5), (f"{parent.path}@best", best)):
        assert prepared("grpo", tmp_path, fork=spec, steps=6).setup.config["fork"] == f"{parent.path}@{step}"


@pytest.mark.parametrize(
    ("algorithm", "step", "options", "cause"),
    [
        ("grpo", 9, {}, "no checkpoint 9, only those of the steps 0, 1, 2, 3, 4, 5. Its --checkpoint-every and --keep"),
        ("grpo", "first", {}, "no checkpoint first"),
        ("grpo", 5, {}, "needs more than 5, and has 5"),
        ("grpo", 3, {"layers": 2}, "--layers 2 cannot reshape"),
        ("grpo", 3, {"model": "small"}, "--model cannot change in a fork"),
        ("grpo", 3, {"lora_rank": 2}, "--lora-rank cannot change in a fork"),
        ("grpo", 3, {"checkpoint": "best"}, "as --fork RUN@STEP"),
        ("grpo", 3, {"warm_start_steps": 5}, "--warm-start-steps acts only before"),
        ("grpo", 3, {"warmup_steps": 2}, "--warmup-steps counts from step 0"),
        ("sft", 3, {}, "parent's method is online RL, and the fork's would be a supervised method"),
        ("dqn", 3, {}, "would be a control algorithm"),
    ],
)
def test_a_fork_that_cannot_be_is_refused(parent, tmp_path, algorithm, step, options, cause):
    with pytest.raises(rlx.UserError, match=cause):
        rlx.train(algorithm, fork=f"{parent.path}@{step}", out=tmp_path / "x", **options)
    assert not (tmp_path / "x").exists()


def test_the_parent_must_be_another_run_whose_code_is_at_hand(parent, tmp_path):
    with pytest.raises(rlx.UserError, match="is its parent"):
        rlx.train("grpo", fork=f"{parent.path}@3", out=parent, resume=True)
    with pytest.raises(rlx.UserError, match=r"--fork: .* is not a run folder"):
        rlx.train("grpo", fork=f"{tmp_path}@3", out=tmp_path / "x")

    def mine(completions, **_):
        return [len(text) for text in completions]

    begun("grpo", tmp_path / "own", fork=f"{parent.path}@3", reward=mine, reward_weights=[2.0])
    with pytest.raises(rlx.UserError, match="mine was passed as a Python object"):
        rlx.train("grpo", fork=tmp_path / "own", out=tmp_path / "x")
    assert (
        prepared("grpo", tmp_path / "x", fork=tmp_path / "own", reward=mine).fork.notes[0].endswith("nothing differs")
    )

    (tmp_path / "own/theirs.py").write_text("raise SystemExit('executed')")
    config = tmp_path / "own/config.yaml"
    config.write_text(config.read_text().replace("python:mine", f"{tmp_path}/own/theirs.py:mine"))
    with pytest.raises(rlx.UserError, match="not executed unasked"):
        rlx.train("grpo", fork=tmp_path / "own", out=tmp_path / "x")
