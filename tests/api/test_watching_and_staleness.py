"""Whole runs with stale rollouts, a curriculum, a teacher, callbacks and the log of rollouts."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import rlx
from rlx.models.network import Network
from rlx.recipes import Estimate, Estimator, grpo, logprobs
from rlx.runs.saved import open_model
from tests.api.test_tool_runs import Dial

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"{n}:", "level": n} for n in range(12)]
SMALL = {"layers": 1, "width": 32, "heads": 2, "prompts_per_step": 4, "group_size": 3, "eval_samples": 1, "lr": 0.01}
SMALL |= {"max_new_tokens": 4, "quiet": True}
STALE = {"staleness": 2, "checkpoint_every": 1, "keep_checkpoints": 9, "log_rollouts": 3, "steps": 6}
STALE |= {"overlong_filtering": False, "minibatches": 1}


@rlx.Verifier
def odd(prompt, answer):
    """A prompt of two digits always ties."""
    return (answer[0] % 2 == 1) & (prompt[1] == ord(":"))


class Remote:
    """The same reward in Python, which fails when it is asked about the step `fails_at`."""

    __name__ = "odd"
    fails_at = None

    def __call__(self, prompts, completion_ids, trainer_state, **_):
        if trainer_state.global_step == Remote.fails_at:
            raise ConnectionError("the grader is down")
        return [
            float(ids[0] % 2 == 1 or ids[0] == 256) * (len(x) == 2)
            for x, ids in zip(prompts, completion_ids, strict=True)
        ]


def train(algorithm, out, reward, **options):
    return rlx.train(algorithm, task=rlx.Task(ROWS, [{"prompt": "a:"}], [reward]), out=out, **SMALL | options)


def metrics(run):
    return rlx.results(run).drop(columns=["run", "step_time"])


@pytest.fixture(scope="module")
def stale(tmp_path_factory):
    steps = []
    return train("dapo", tmp_path_factory.mktemp("stale"), Remote(), callbacks=steps.append, **STALE), steps


def test_a_rollout_comes_from_the_weights_of_two_steps_before(stale):
    run, steps = stale
    sources = [open_model(str(run.path), saved) for saved in range(6)]
    models = [Network(source.architecture).bind(source.params(0)) for source in sources]
    under = jax.jit(logprobs)
    for step, expected in zip(steps, [0, 0, 0, 1, 2, 3], strict=True):
        gaps = [np.abs(under(model, *step.rollout.sequences) - step.rollout.logprobs).max() for model in models]
        assert [gap < 1e-4 for gap in gaps] == [saved == expected for saved in range(6)]


def test_steps_that_stay_on_the_device_are_the_same_steps(stale, tmp_path):
    fused = train("dapo", tmp_path, odd, **STALE)
    pandas.testing.assert_frame_equal(metrics(fused), metrics(stale[0]), atol=1e-4)
    columns = ["step", "group", "prompt", "completion", "reward", "advantage"]
    pandas.testing.assert_frame_equal(rlx.rollouts(fused)[columns], rlx.rollouts(stale[0])[columns], atol=1e-4)


def test_the_log_and_the_callbacks_have_what_the_step_trained_on(stale):
    run, steps = stale
    table = rlx.rollouts(run)
    assert table.groupby(["step", "group"]).size().to_dict() == {(s, n): 3 for s in range(1, 7) for n in range(3)}
    assert [step.metrics["loss"] for step in steps] == metrics(run)["loss"].tolist()
    for step in steps:
        whole = step.completions
        assert len(whole) == 12
        assert whole["completion"][:9].tolist() == table[table["step"] == step.step]["completion"].tolist()
        assert ["".join(x).removesuffix("<|end|>") for x in whole["tokens"]] == whole["completion"].tolist()
        assert whole["prompt"].tolist() == [f"{n}:" for n in step.rollout.prompt_ids.repeat(3)]
        np.testing.assert_allclose(
            np.concatenate(whole["logprobs"]), step.rollout.logprobs[step.rollout.mask], atol=1e-3
        )
        np.testing.assert_array_equal(whole["rewards/odd"], step.rollout.total_reward.ravel())
    kept = table.dropna(subset="advantage")
    by_group = kept.groupby(["step", "group"])["shaped_reward"]
    z_scores = (kept["shaped_reward"] - by_group.transform("mean")) / by_group.transform("std", ddof=0)
    assert len(kept) > 30
    np.testing.assert_allclose(kept["advantage"], z_scores, atol=1e-3)


def test_a_reward_that_fails_ahead_stops_the_run_at_its_own_step_and_it_resumes(stale, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(rlx.UserError, match=r"(?s)the grader is down.*saved step 3"):
        patch.setattr(Remote, "fails_at", 3)
        train("dapo", tmp_path, Remote(), **STALE)
    resumed = train("dapo", tmp_path, Remote(), resume=True, **STALE)
    pandas.testing.assert_frame_equal(metrics(resumed), metrics(stale[0]), check_exact=True)
    assert (resumed.path / "rollouts.jsonl").read_text() == (stale[0].path / "rollouts.jsonl").read_text()


def test_a_callback_ends_a_run_whole_and_the_curriculum_carries_on_from_there(tmp_path):
    told = []

    def ties_first(history):
        told.append((history.step, history.visits.sum()))
        return np.where(history.ties > 0, 1e-9, 1) * [row["level"] != 0 for row in history.rows]

    options = {"curriculum": ties_first, "staleness": 1, "steps": 6, "log_rollouts": 9, "eval_every": 3}
    unbroken = train("grpo", tmp_path / "a", Remote(), **options)
    assert told == [(0, 0), (1, 0), (2, 4), (3, 8), (4, 12), (5, 16)]  # The step before is still being scored.
    assert "0:" not in set(rlx.rollouts(unbroken)["prompt"])

    stopped = train("grpo", tmp_path / "b", Remote(), callbacks=[lambda x: "eval/pass@1" in x.metrics], **options)
    assert (stopped.summary["steps"], stopped.summary["stopped"]) == (3, "by the callback <lambda> at step 3 of 6")
    assert stopped.summary["final"]["n"] == 1 and rlx.load(stopped).step == 3
    with pytest.raises(rlx.UserError, match=r"(?s)the callback <lambda> raised KeyError.*saved step 4"):
        train("grpo", tmp_path / "b", Remote(), resume=True, callbacks=lambda x: x.metrics["rewrad"], **options)
    resumed = train("grpo", tmp_path / "b", Remote(), resume=True, **options)
    pandas.testing.assert_frame_equal(metrics(resumed), metrics(unbroken), check_exact=True)
    assert resumed.summary["stopped"] is None


def test_overlapping_episodes_each_keep_their_environment(tmp_path):
    options = SMALL | {"max_new_tokens": 8, "steps": 3, "eval_every": 1, "eval_prompts": 4, "staleness": 1}
    table = rlx.rollouts(rlx.train("grpo", environment_factory=Dial, out=tmp_path, **options))
    goals = [int(prompt[-1]["content"].split()[-1].rstrip(".")) / 1000 for prompt in table["prompt"]]
    assert len(set(goals)) == 6
    np.testing.assert_allclose(table["reward"], goals, atol=1e-6)
    assert {messages[0]["role"] for messages in table["messages"]} == {"assistant"}


class ByLevel(Estimator):
    needs = {"columns"}
    name = "level"

    def __call__(self, rollout, state, models):
        return Estimate(jnp.broadcast_to(rollout.columns[self.name][:, None, None], rollout.mask.shape))


@pytest.mark.parametrize("reward", [odd, Remote()], ids=["on the device", "through Python"])
def test_a_part_gets_its_prompts_columns(tmp_path, reward):
    table = rlx.rollouts(train(grpo(kl_coef=0).replace(advantages=ByLevel()), tmp_path, reward, steps=2))
    assert table["advantage"].tolist() == [float(prompt[:-1]) for prompt in table["prompt"]]


def test_a_missing_column_lists_the_numeric_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(ByLevel, "name", "levle")
    with pytest.raises(rlx.UserError, match="numeric columns are: level"):
        train(grpo().replace(advantages=ByLevel()), tmp_path, odd, dry_run=True)


def test_a_student_of_another_shape_is_graded_by_the_teacher_on_prompts_alone(stale, tmp_path):
    teacher, steps = shutil.copytree(stale[0].path, tmp_path / "teacher"), []
    options = SMALL | {"data": ROWS, "teacher": teacher, "width": 16, "out": tmp_path / "student", "temperature": 0.8}
    rlx.train("distill", steps=1, callbacks=steps.append, **options)
    (step,), source = steps, open_model(str(teacher))
    taught = logprobs(Network(source.architecture).bind(source.params(0)), *step.rollout.sequences, 0.8)
    np.testing.assert_allclose(step.advantages, taught - step.rollout.logprobs, atol=1e-4)

    assert rlx.train("distill", steps=2, resume=True, **options).summary["resumed_from_step"] == 1
    marker = teacher / "checkpoints" / "6" / "_CHECKPOINT_METADATA"
    marker.write_text(json.dumps(json.loads(marker.read_text()), indent=1))
    with pytest.raises(rlx.UserError, match="the teacher has changed"):
        rlx.train("distill", steps=3, resume=True, **options)


@pytest.mark.parametrize(
    ("algorithm", "teacher", "cause"),
    [
        ("distill", None, "give --teacher"),
        ("distill", "small", "random weights"),
        ("distill", "nowhere", "--teacher: no model 'nowhere'"),
        ("distill", Path(__file__).parents[1] / "models" / "fixtures" / "llama", "another vocabulary"),
        ("grpo", "small", "reads no --teacher"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(tmp_path, algorithm, teacher, cause):
    with pytest.raises(rlx.UserError, match=cause):
        train(algorithm, tmp_path, odd, teacher=teacher)
    assert not any(tmp_path.iterdir())
