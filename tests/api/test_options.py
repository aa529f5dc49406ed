"""Every option has its documented effect. The last test fails when an option is added without one here."""

import dataclasses
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import rlx
from rlx.api.catalog import TASKS
from rlx.api.setup import TrainOptions, find_schemas, set_up
from rlx.io.console import Display
from rlx.online.off_policy import OffPolicyOptions
from rlx.preference.refitting import RefitOptions
from rlx.rewards.options import CodeOptions
from rlx.rollout.problem import EpisodeOptions, ToolOptions
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import RunFolder
from rlx.runs.rollouts import RolloutLogOptions
from rlx.runs.saved import open_model

pytestmark = pytest.mark.usefixtures("one_layer")

OTHER_DTYPE = "bfloat16" if jax.default_backend() == "cpu" else "float32"
CHAT_MODEL = str(Path(__file__).parents[1] / "models" / "fixtures" / "llama")


def byte_sum(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def setup_of(**options):
    return set_up("grpo", {"task": "grid"} | options, open_model(options.get("model", "tiny")), Display(quiet=True))


# Options that are numbers in the compiled step. Each is changed alone, in a member of its own.
BASE = {"lr": 0.01, "lr_schedule": "linear", "schedule_steps": 4, "top_p": 0.99, "epochs": 2, "reward": byte_sum}
BASE |= {"dtype": "float32", "warm_start_steps": 0, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 3}
TRACED = {"seed": 1, "lr": 0.02, "schedule_steps": 3, "warmup_steps": 2, "weight_decay": 0.5, "max_grad_norm": 1e-6}
TRACED |= {"temperature": 0.5, "top_p": 0.2, "kl_coef": 9.0, "clip_low": 0.9, "clip_high": 9.0, "reward_weights": -1}


@pytest.mark.parametrize(
    ("algorithm", "option", "form"), [("grpo", "task", "reasoning-gym:NAME"), ("control-ppo", "env", "gymnasium:ID")]
)
def test_an_unknown_name_is_answered_with_every_form_of_one(algorithm, option, form):
    with pytest.raises(rlx.UserError, match=f"unknown .*, {form}, or FILE.py:NAME"):
        rlx.train(algorithm, dry_run=True, **{option: "Hopper-v5"})


def two_steps(learner):
    frozen, state = learner.init(lambda *_: None)
    for _ in range(2):
        state, _ = learner.advance(frozen, state, 1, range(len(learner.seeds)))
    return np.asarray(state.params["embed"]["embedding"])


@pytest.fixture(scope="module")
def weights_by_change():
    changes = {"nothing": {}, **{name: {name: value} for name, value in TRACED.items()}, "nothing again": {}}
    lone = [setup_of(**BASE | change).learner for change in changes.values()]
    each = {name: [getattr(one, name)[0] for one in lone] for name in ("seeds", "settings", "first_weights")}
    return dict(zip(changes, two_steps(dataclasses.replace(lone[0], **each)), strict=True))


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_option_changes_the_weights(weights_by_change, name):
    np.testing.assert_allclose(weights_by_change["nothing again"], weights_by_change["nothing"], atol=1e-4)
    assert np.abs(weights_by_change[name] - weights_by_change["nothing"]).max() > 1e-3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run in which each of the other options leaves a mark of its own."""
    folder, calls = tmp_path_factory.mktemp("options"), []
    for name, prompts in (("train", ["a", "b", "c", "d", "x" * 50]), ("eval", ["h"]), ("test", ["e", "f", "g"])):
        rows = (json.dumps({"asked": prompt, "said": "1!!"}) for prompt in prompts)
        (folder / f"{name}.jsonl").write_text("\n".join(rows))

    def spy(prompts, completions, completion_ids, trainer_state, **_):
        calls.append(SimpleNamespace(prompts=prompts, texts=completions, ids=completion_ids, state=trainer_state))
        return byte_sum(completion_ids)

    def always(completions):
        return [1.0] * len(completions)

    result = rlx.train(
        "grpo",
        out=folder / "run",
        data=folder / "train.jsonl",
        eval_data=folder / "eval.jsonl",
        test_data=folder / "test.jsonl",
        prompt_column="asked",
        answer_column="said",
        eval_split="test",
        track="tensorboard",
        reward=[spy, always],
        correct_reward="always",
        steps=5,
        prompts_per_step=6,
        group_size=5,
        minibatches=3,
        epochs=2,
        max_new_tokens=4,
        max_prompt_tokens=20,
        stop="1!",
        prompt_template="{prompt}=",
        warm_start_steps=15,
        dtype="bfloat16",
        eval_every=3,
        eval_samples=3,
        eval_prompts=2,
        checkpoint_every=2,
        keep_checkpoints=2,
        lr_schedule="cosine",
        quiet=True,
    )
    checkpoints = Checkpoints(RunFolder(result))
    count = {"optimizer": {"updates": jax.ShapeDtypeStruct((), np.int32)}}
    return SimpleNamespace(
        path=result.path,
        summary=result.summary,
        metrics=rlx.results(result),
        evaluation=calls[0],
        step=calls[1],
        progress=[(call.state.global_step, call.state.max_steps) for call in calls],
        saved=checkpoints.steps(),
        updates=checkpoints.restore(5, {}, count)[1]["optimizer"]["updates"],
    )


MARKS = {
    "data": lambda run: set(run.step.prompts) == set("abcd"),
    "prompt_column": lambda run: set(run.step.prompts) == set("abcd"),
    "answer_column": lambda run: run.evaluation.texts[3] == "1!",  # What the warm start taught.
    "eval_data": lambda run: run.summary["data"]["train"]["rows"] == 4,  # None of them is held out.
    "test_data": lambda run: set(run.evaluation.prompts) < set("efg"),
    "eval_split": lambda run: "h" not in run.evaluation.prompts,
    "track": lambda run: any((run.path / "tensorboard").iterdir()),
    "reward": lambda run: run.metrics["rewards/spy/mean"][0] == pytest.approx(np.mean(byte_sum(run.step.ids))),
    "correct_reward": lambda run: run.summary["final"]["pass@1"] == 1 > run.metrics["frac_reward_zero_std"].min(),
    "steps": lambda run: run.metrics["step"].tolist() == [1, 2, 3, 4, 5],
    "prompts_per_step": lambda run: len(run.step.prompts) == 6 * 5,
    "group_size": lambda run: run.step.prompts == [prompt for prompt in run.step.prompts[::5] for _ in range(5)],
    "minibatches": lambda run: run.updates == 5 * 3 * 2,
    "epochs": lambda run: run.updates == 5 * 3 * 2,
    "max_new_tokens": lambda run: max(map(len, run.step.ids)) == 4,
    "max_prompt_tokens": lambda run: run.summary["data"]["train"]["too_long"] == 1,
    "stop": lambda run: run.evaluation.ids[3] == list(b"1!"),  # The first prompt's greedy completion.
    "warm_start_steps": lambda run: run.evaluation.texts[3] == "1!",
    "eval_every": lambda run: run.metrics.dropna(subset="eval/pass@1")["step"].tolist() == [3],
    "eval_samples": lambda run: len(run.evaluation.prompts) == 2 * (3 + 1) and "pass@3" in run.summary["final"],
    "eval_prompts": lambda run: run.summary["final"]["n"] == 2,
    "checkpoint_every": lambda run: 4 in run.saved,
    "keep_checkpoints": lambda run: run.saved == [4, 5],
    "lr_schedule": lambda run: run.metrics["learning_rate"][1] == pytest.approx(1.5e-4 * 0.904508, rel=1e-4),
}


@pytest.mark.parametrize("name", MARKS)
def test_an_option_leaves_its_mark_on_a_run(run, name):
    assert MARKS[name](run)


def test_rewards_are_told_the_steps_done(run):
    """Five steps, with evaluations before the first and after the third and the last."""
    assert run.progress == [(done, 5) for done in (0, 0, 1, 2, 3, 3, 4, 5)]


def first_prompt(learner):
    prompts = learner.prompts.encode(np.array([0]))
    return learner.step.grader.tokenizer.decode([prompts.tokens[prompts.mask].tolist()])[0]


def warm_start_of(learner):
    return learner.first_weights[0].args[2]


def demonstrations_are_right(learner):
    rows, rng = learner.prompts.rows[:20], np.random.default_rng(0)
    answers = [warm_start_of(learner).examples.demonstrate(row, rng) for row in rows]
    return all(learner.step.grader.rewards.functions[0]([row["prompt"] for row in rows], answers))


# Options that choose a part, whose own behaviour is tested where the part is.
PARTS = {
    "task": ("sort", lambda learner: learner.step.grader.rewards.names == ["sorted_digits"]),
    "difficulty": (3, lambda learner: len(learner.prompts) < 3 * 7 * 6),
    "corruption": (0, demonstrations_are_right),
    "model": ("small", lambda learner: learner.step.updater.network.architecture.layers == 4),
    "system_prompt": ("Walk.", lambda learner: first_prompt(learner).startswith("Walk.\n\n")),
    "prompt_template": ("<{prompt}>", lambda learner: first_prompt(learner).endswith("=>")),
    "dtype": (OTHER_DTYPE, lambda learner: learner.step.updater.network.dtype == OTHER_DTYPE),
    "supervision": ("process", lambda learner: learner.step.grader.rewards.step_function is not None),
    "reset_reference_every": (5, lambda learner: learner.shapes()[1].reference is not None),
    "reward_range": ("shortest_path:0:2", lambda learner: learner.step.grader.rewards.pass_marks == [2]),
    "gate": ("shortest_path", lambda learner: learner.settings[0].composition.gates == (0,)),
    "condition": ("shortest_path:shortest_path:2", lambda learner: learner.settings[0].composition.conditions),
    "ddof": (1, lambda learner: learner.settings[0].recipe.advantages.ddof == 1),
    "optimizer": (optax.sgd(1.0), lambda learner: not jax.tree.leaves(learner.shapes()[1].optimizer)),
    "warm_start_lr": (0.5, lambda learner: warm_start_of(learner).lr == 0.5),
    "diversity": ("equations", lambda learner: "diversity/coverage" not in learner.evaluator.names),
    "lora_rank": (2, lambda learner: "base" in learner.shapes()[0]),
    "microbatches": (7, lambda learner: learner.step.updater.microbatches == 7),
    "gradient_checkpointing": (True, lambda learner: learner.step.updater.network.gradient_checkpointing),
}


@pytest.fixture(scope="module")
def default_learner():
    return setup_of().learner


@pytest.mark.parametrize("name", PARTS)
def test_an_option_chooses_its_part(default_learner, name):
    value, shows = PARTS[name]
    assert shows(setup_of(**{name: value}).learner)
    assert not shows(default_learner)


@pytest.mark.parametrize(("skip", "abandon", "steps"), [(1, 0, 0), (0, 1, 1), (0, 0, 2)])
def test_the_default_tasks_options_set_the_steps_that_a_demonstration_writes(skip, abandon, steps):
    learner = setup_of(task="track", difficulty=2, skip=skip, abandon=abandon).learner
    demonstrate, rng = warm_start_of(learner).examples.demonstrate, np.random.default_rng(0)
    assert {demonstrate(row, rng).index("#") for row in learner.prompts.rows} == {steps}


def test_a_chat_template_is_used_unless_chat_is_off():
    with_chat, without = (first_prompt(setup_of(model=CHAT_MODEL, chat=chat).learner) for chat in (None, False))
    assert without == TASKS["grid"]().train[0]["prompt"]
    assert with_chat == f"U: {without}\nA:"


def test_defaults_belong_to_the_model():
    config = setup_of(model=CHAT_MODEL).config
    assert (config["lr"], config["warm_start_steps"]) == (1e-5, 0)
    assert setup_of().config["warm_start_steps"] > 0


def test_options_that_need_another_reach_their_parts():
    learner = setup_of(gate="shortest_path", gate_cap=-2, supervision="process", step_reward=byte_sum).learner
    assert (learner.settings[0].composition.cap, learner.step.grader.rewards.step_function) == (-2, byte_sum)


def test_a_recipe_and_a_task_bring_defaults_and_the_user_overrides_them():
    def config(algorithm, **options):
        return set_up(algorithm, {"task": "grid"} | options, open_model("tiny"), Display(quiet=True)).config

    assert [config("vapo")[name] for name in ("minibatches", "lam_alpha")] == [4, 4]
    assert [config("vapo", prompts_per_step=6, lam_alpha=1)[name] for name in ("minibatches", "lam_alpha")] == [2, 1]
    assert config("gdpo", task="route")["reward_weights"] == [1, 0.5, 0.25]
    assert config("gdpo", task="route", reward="brevity")["reward_weights"] == [1]


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        (rlx.recipes.grpo().replace(penalties=rlx.recipes.KLPenalty(0.1)), {}, "a tuple of parts"),
        (rlx.recipes.grpo().replace(weighting="tokens"), {}, "and not 'tokens'"),
        (rlx.recipes.grpo().replace(advantages=rlx.recipes.GAE()), {}, "has a critic"),
        ("grpo", {"kl_coef": 0, "reset_reference_every": 5}, "needs a reference"),
        ("grpo", {"task": "sort", "supervision": "process"}, "--step-reward"),
        ("mix", {"shaping": "ppo"}, "both charge the KL"),
        ("mix", {"shaping": "rloo", "advantages": "gdpo"}, "undo its weight"),
    ],
)
def test_parts_that_do_not_fit_are_refused(recipe, options, cause):
    with pytest.raises(rlx.UserError, match=cause):
        set_up(recipe, options, open_model("tiny"), Display(quiet=True))


def test_the_clock_option_reaches_the_plan(tmp_path, monkeypatch):
    plans = []
    monkeypatch.setattr("rlx.api.jobs.Member", lambda folder, plan, *_: plans.append(plan) or sys.exit())
    with pytest.raises(SystemExit):
        rlx.train("grpo", out=tmp_path, checkpoint_minutes=7, quiet=True)
    assert plans[0].checkpoint_minutes == 7


def test_every_option_is_tested():
    every = (TrainOptions, *find_schemas("grpo", {})[1:3], *find_schemas("grpo", {"task": "grid"})[1:3])
    options = {name for schema in every for name in schema.model_fields}
    here = {*TRACED, *MARKS, *PARTS, "chat", "checkpoint_minutes", "gate_cap", "step_reward", "skip", "abandon"}
    of_rewards = {"reward_timeout", "reward_retries", *CodeOptions.model_fields}
    of_episodes = {*EpisodeOptions.model_fields, *ToolOptions.model_fields, "chat_template_kwargs"}
    elsewhere = {*of_rewards, *of_episodes, *RefitOptions.model_fields, "lora_alpha"}  # With what they belong to.
    elsewhere |= {*OffPolicyOptions.model_fields, *RolloutLogOptions.model_fields, "curriculum", "teacher"}
    assert options == here | elsewhere | {"checkpoint", "fork", "shard_weights"}
