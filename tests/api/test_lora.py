"""LoRA through whole runs. tests/models has the layer itself."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import rlx
from rlx.api import layers
from rlx.api.setup import set_up
from rlx.io.console import Display
from rlx.models.network import Network
from rlx.parallel import devices
from rlx.runs.saved import open_model, open_run
from rlx.sweeps.points import SweepOptions
from rlx.sweeps.sweep import _retest_options

pytestmark = pytest.mark.slow

MODEL = str(Path(__file__).parents[1] / "models" / "fixtures" / "llama")
SMALL = {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 3, "eval_samples": 2, "lora_rank": 2, "lr": 0.02}


def token_sum(completion_ids, **_):
    return [sum(ids) % 3 / 2 for ids in completion_ids]


def setup_of(algorithm="grpo", **options):
    return set_up(algorithm, options, open_model(options.get("model", "tiny")), Display(quiet=True))


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Stopped and resumed, with two held-out sets."""
    folder = tmp_path_factory.mktemp("lora")
    for name, prompts in (("train", "abcd"), ("near", "ef"), ("other", "ghi")):
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    options = {"model": MODEL, "data": folder / "train.jsonl", "reward": token_sum, "lora_alpha": 6, "eval_every": 3}
    options |= {"eval_data": [folder / "near.jsonl", f"far={folder / 'other.jsonl'}"], **SMALL}
    rlx.train("grpo", out=folder / "run", steps=1, quiet=True, **options)
    return rlx.train("grpo", out=folder / "run", steps=3, resume=True, quiet=True, **options)


def weights_of(run):
    saved = open_run(run)
    return saved.weights(saved.step(), Network(saved.model().architecture, lora=saved.lora))


def test_the_base_stays_bit_identical_and_is_the_reference(run):
    assert jax.tree.all(jax.tree.map(np.array_equal, weights_of(run).base, open_model(MODEL).params(0)))
    kl = rlx.results(run)["kl"]
    assert kl[0] < 1e-9 and kl[1] > 1e-6  # Step 2 came after the resume.


def test_a_run_opens_as_the_base_plus_the_scaled_product(run):
    adapter = weights_of(run)
    base, merged = (tree["blocks"]["mlp_out"]["kernel"] for tree in (adapter.base, open_model(str(run.path)).params(0)))
    factors = adapter.params["blocks"]["mlp_out"]
    assert np.abs(merged - base).max() > 1e-3
    np.testing.assert_allclose(merged - base, 6 / 2 * factors["lora_a"] @ factors["lora_b"], atol=1e-6)


def test_each_held_out_set_has_its_results_and_the_first_gives_the_headline(run):
    final = run.summary["final"]
    assert (final["n"], final["near/n"], final["far/n"]) == (2, 2, 3)
    assert rlx.results(run)["eval/far/rewards/token_sum/mean"][2] == final["far/rewards/token_sum/mean"]
    again = rlx.load(run).evaluate(samples=2, reward=token_sum, quiet=True)
    assert {name: again[name] for name in final} == pytest.approx(final)


def test_a_change_to_any_held_out_set_stops_a_resume(run, tmp_path):
    (tmp_path / "far.jsonl").write_text('{"prompt": "z"}')
    sets = {"near": run.path.parent / "near.jsonl", "far": tmp_path / "far.jsonl"}
    with pytest.raises(rlx.UserError, match="held-out data"):
        rlx.train("grpo", out=run.path, resume=True, reward=token_sum, eval_data=sets, quiet=True)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "vapo", "rloo"])
def test_the_base_is_kept_once_whatever_else_a_recipe_keeps(algorithm):
    learner = setup_of(algorithm, model="medium", lora_rank=2).learner
    whole = Network(open_model("medium").architecture).size
    assert whole < size(learner.shapes()) < 1.1 * whole


@pytest.mark.learning
def test_members_share_one_base_and_a_critic_and_a_warm_start_train_adapters():
    options = {**SMALL, "model": MODEL, "reward": token_sum, "warm_start_steps": 2, "difficulty": 3, "epochs": 1}
    one = setup_of("ppo", **options).learner
    other = setup_of("ppo", **options | {"warm_start_steps": 0}).learner
    learner = dataclasses.replace(
        one, seeds=[0, 1], settings=one.settings * 2, first_weights=[*one.first_weights, *other.first_weights]
    )
    frozen, state = learner.init(lambda *_: None)
    assert {len(leaf) for leaf in jax.tree.leaves(frozen["base"])} == {1}
    warmed, new = np.abs(state.params["blocks"]["qkv"]["lora_b"]).max((1, 2, 3))
    assert warmed > 0 == new
    for _ in range(2):  # The value head starts at 0, so the first step sends no gradient through it.
        state, _ = learner.advance(frozen, state, 1, [0, 1])
    assert devices.member(state, 1).critic.params["trunk"]["blocks"]["qkv"]["lora_b"].any()


def test_lora_brings_its_defaults_and_they_leave_with_it():
    config = setup_of(model=MODEL, lora_rank=4).config
    assert (config["lr"], config["lora_alpha"]) == (1e-4, 8)
    assert layers.inherit(config, {"lora_rank": "8"}).keys() & {"lr", "lora_alpha"} == {"lr"}
    assert not layers.inherit(config, {"lora_rank": "0"}).keys() & {"lr", "lora_alpha"}


@pytest.mark.skipif(jax.default_backend() != "cpu" or devices.count() > 1, reason="needs one CPU device")
def test_a_small_rollout_makes_two_blocks_with_lora_so_that_tied_groups_are_skipped():
    def blocks(**options):
        return setup_of(model=MODEL, **SMALL | options).config["microbatches"]

    assert blocks() == 2
    assert blocks(lora_rank=0) == blocks(prompts_per_step=3) == blocks(epochs=2) == blocks(microbatches=1) == 1


def test_a_task_may_ask_for_lora():
    task = rlx.Task([{"prompt": "a"}], [{"prompt": "b"}], [token_sum], defaults={"lora_rank": 2})
    config = setup_of(task=task).config
    assert (config["lr"], config["lora_alpha"]) == (1.5e-3, 4)


def test_a_sweep_ranked_on_a_named_set_is_retested_on_the_plain_result(run):
    jobs = [SimpleNamespace(setup=SimpleNamespace(facts=run.summary))]
    searches = (SimpleNamespace(jobs=jobs, how=SweepOptions(metric=name)) for name in ("far/pass@1", "rewards/x/mean"))
    retested = [_retest_options(search).metric for search in searches]
    assert retested == ["pass@1", "rewards/x/mean"]
