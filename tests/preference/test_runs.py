"""SFT, DPO and reward models as whole runs, each the next one's input."""

import json
import math

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import rlx
from rlx.api.jobs import prepare
from rlx.io.console import Display
from rlx.runs.folder import RunFolder
from rlx.runs.saved import open_model
from rlx.training.method import Shared

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_layer")]

SMALL = {"prompts_per_step": 4, "dtype": "float32", "quiet": True}
PAIRS = [{"prompt": f"{n:02}:", "chosen": "yes", "rejected": other} for n in range(10) for other in ("no", "nay")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    return folder


def train(folder, algorithm, name, **options):
    return rlx.train(algorithm, data=folder / "pairs.jsonl", out=folder / name, **SMALL | options)


@pytest.fixture(scope="module")
def sft(folder):
    return train(folder, "sft", "sft", epochs=2, held_out_share=0.2)


@pytest.fixture(scope="module")
def dpo(folder, sft):
    return train(folder, "dpo", "dpo", model=sft, steps=6, held_out_share=0.2)


@pytest.fixture(scope="module")
def reward_model(folder):
    return train(folder, "reward-model", "reward", steps=6, held_out_share=0.2)


def summed_logprob(model, prompt, answer):
    ids = [*(prompt + answer).encode(), 256]
    logprobs = log_softmax(model.logits([*ids[:-1], *[0] * (8 - len(ids))]), axis=-1)
    return sum(logprobs[at - 1, ids[at]] for at in range(len(prompt), len(ids)))


def held_out_prompts(run):
    return sorted({json.loads(line)["prompt"] for line in (run.path / "samples.jsonl").read_text().splitlines()})


def test_sft_has_its_loss_on_the_answers_only(sft):
    model = rlx.load(sft)
    by_token = [-summed_logprob(model, prompt, "yes") / 4 for prompt in held_out_prompts(sft)]
    assert sft.summary["final"]["loss"] == pytest.approx(np.mean(by_token), rel=1e-4)
    assert sft.summary["best"]["loss"] == sft.summary["final"]["loss"] < sft.summary["start"]["loss"]
    assert sft.summary["steps"] == 2 * 16 / 4


def test_whole_prompts_are_held_out(dpo):
    assert (dpo.summary["final"]["n"], dpo.summary["final"]["examples"]) == (2, 4)
    assert dpo.summary["data"]["held_out_in_train"] == 0


def test_dpo_starts_tied_and_its_rewards_are_summed_log_ratios(sft, dpo):
    assert (dpo.summary["start"]["accuracy"], dpo.summary["final"]["accuracy"]) == (0.5, 1)
    assert rlx.results(dpo).dropna(subset="loss")["loss"].iloc[0] == pytest.approx(math.log(2), abs=1e-5)
    prompts = held_out_prompts(dpo)
    before, after = ([summed_logprob(model, x, "yes") for x in prompts] for model in map(rlx.load, (sft, dpo)))
    assert dpo.summary["final"]["rewards/chosen"] == pytest.approx(0.1 * np.mean(np.subtract(after, before)), abs=1e-5)
    np.testing.assert_allclose(rlx.load(dpo).logprobs(prompts, ["yes", "yes"]), after, rtol=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_reference_never_moves_and_is_computed_once(folder, sft, lora_rank):
    options = {"data": folder / "pairs.jsonl", "model": sft, "prompts_per_step": 4, "held_out_share": 0.2}
    options |= {"lora_rank": lora_rank, "dtype": "float32"}
    learner = prepare("dpo", options, None, RunFolder(folder / "unused"), False, Display(True), Shared()).setup.learner
    frozen, state = learner.init(lambda *_: None)
    first, passes, outputs = jax.tree.map(np.array, (frozen, state.params)), [], learner.fitter.outputs
    learner.fitter.outputs = lambda *arguments: passes.append(1) or outputs(*arguments)
    state, _ = learner.advance(frozen, state, 4, [0])
    after_one_pass = np.array(state.reference["logps"])
    state, metrics = learner.advance(frozen, state, 5, [0])
    assert len(passes) == 4
    np.testing.assert_array_equal(state.reference["logps"], after_one_pass)
    jax.tree.map(np.testing.assert_array_equal, frozen, first[0])
    jax.tree.map(np.testing.assert_array_equal, frozen["reference"], first[1])
    assert metrics["rewards/margins"][0, -1] > 0


def test_a_resumed_run_equals_the_unbroken_one(folder, sft, dpo):
    train(folder, "dpo", "broken", model=sft, steps=3, held_out_share=0.2)
    resumed = rlx.train("dpo", out=folder / "broken", resume=True, steps=6, quiet=True)
    assert resumed.summary["final"] == dpo.summary["final"]
    jax.tree.map(np.testing.assert_array_equal, *(open_model(str(run.path)).params(0) for run in (resumed, dpo)))


def test_eval_repeats_a_runs_result_and_scores_other_pairs(folder, dpo, reward_model):
    assert rlx.load(dpo).evaluate(quiet=True)["loss"] == pytest.approx(dpo.summary["final"]["loss"])
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS]
    (folder / "flipped.json").write_text(json.dumps(flipped))
    results = rlx.load(reward_model).evaluate(data=folder / "flipped.json", quiet=True)
    assert (results["n"], results["accuracy"], results["longer_accuracy"]) == (10, 0, 0.25)


def test_a_reward_models_scores_are_centred(reward_model):
    prompts = np.repeat(held_out_prompts(reward_model), 4).tolist()
    scores = rlx.load(reward_model).reward(prompts, ["yes", "no", "yes", "nay"] * 2)
    assert np.mean(scores) == pytest.approx(0, abs=1e-5)
    assert min(scores[::2]) > 0 > max(scores[1::2])


def test_a_run_in_the_wrong_place_is_named(folder, sft, reward_model):
    with pytest.raises(rlx.UserError, match="is a run of sft, and a reward needs one of reward-model"):
        rlx.train("grpo", reward=sft, dry_run=True)
    for use in (lambda: rlx.load(reward_model).sample("Q"), lambda: rlx.export(reward_model, folder / "export")):
        with pytest.raises(rlx.UserError, match="is a reward model"):
            use()
    with pytest.raises(rlx.UserError, match="--refit-every needs the run folder of a reward model"):
        rlx.train("grpo", refit_every=5, dry_run=True)
    with pytest.raises(rlx.UserError, match="--refit-every compares single answers"):
        rlx.train("grpo", task="key-door", refit_every=5, dry_run=True)


def test_a_fork_that_stops_refitting_says_which_reward_model_it_has(folder, sft, reward_model, capsys):
    options = {"model": sft, "reward": reward_model, "labeller": "exact_match", "max_new_tokens": 3, "group_size": 2}
    parent = train(folder, "reinforce", "parent", refit_every=5, steps=0, eval_samples=1, **options)
    rlx.train("reinforce", fork=parent, refit_every=0, steps=1, dry_run=True)
    assert "without the parent's refits" in capsys.readouterr().out


def test_best_of_n_gives_the_highest_score(sft):
    seen = []

    def byte_sum(completion_ids):
        seen.extend(map(sum, completion_ids))
        return seen

    best = rlx.load(sft).sample("01:", best_of=6, reward=byte_sum, max_new_tokens=3)
    assert len(seen) == 6
    assert sum(best.token_ids) == max(seen)


@pytest.mark.learning
def test_refitting_learns_new_labels_and_asks_for_none_twice(folder, sft, reward_model):
    asked, stops = [], [5]

    def shorter(prompt, first, second):
        if len(asked) in stops:
            stops.clear()
            raise ConnectionError("the service is down")
        asked.append((prompt, first, second))
        return first < second

    options = {"model": sft, "reward": reward_model, "labeller": shorter, "max_new_tokens": 3, "group_size": 2}
    options |= {"refit_every": 1, "refit_pairs": 8, "refit_updates": 3, "steps": 3, "eval_samples": 1}
    with pytest.raises(rlx.UserError, match="the service is down"):
        train(folder, "reinforce", "refitted", **options)
    run = train(folder, "reinforce", "refitted", resume=True, **options)
    assert len(set(asked)) == len(asked) == len((run.path / "refit-labels.jsonl").read_text().splitlines()) > 8
    stops.append(len(asked) + 5)
    unbroken = train(folder, "reinforce", "unbroken", reward_retries=1, **options)
    logged = [rlx.results(each).dropna(subset="reward") for each in (run, unbroken)]
    assert logged[0]["reward"].tolist() == logged[1]["reward"].tolist()
    assert logged[0]["refit/labels"].iloc[-1] == len(asked) / 2
    frozen = rlx.load(run).evaluate(samples=1, quiet=True)["rewards/reward_model/mean"]
    assert run.summary["final"]["rewards/reward_model/mean"] != pytest.approx(frozen)


@pytest.mark.learning
@pytest.mark.parametrize("algorithm", ["dpo", "reward-model"])
def test_the_default_run_learns(tmp_path, algorithm):
    summary = rlx.train(algorithm, out=tmp_path, seed=11).summary
    assert summary["final"]["accuracy"] >= max(0.7, summary["start"]["accuracy"] + 0.1)
