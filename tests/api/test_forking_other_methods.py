"""Forks of supervised and control runs, and of the runs that the first release stored."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest

import rlx
from rlx.control import ALGORITHMS
from rlx.errors import RunFailed
from tests.forks import arrays, assert_same, begun, part, prepared

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(STORED / "version-1.tar.xz", folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["ppo", "sft", "dpo", "reward-model", "dqn"])
def test_a_fork_of_a_stored_run_has_its_whole_state(stored, name, tmp_path):
    state, notes = begun(name, tmp_path, fork=stored / name, steps=4)
    assert_same(state, arrays(stored / name, 2))
    assert notes == f"forked from {stored / name}@2: --steps was 2 and is now 4"


@pytest.mark.parametrize("name", ["dpo", "dqn"])
def test_it_goes_on_as_an_unbroken_run_did(stored, name, tmp_path):
    run = rlx.train(name, fork=stored / name, steps=4, out=tmp_path, quiet=True)
    unbroken = json.loads((stored / "unbroken-losses.json").read_text())[name]
    assert rlx.results(run)["loss"].dropna().tolist() == pytest.approx(unbroken, rel=1e-3, abs=1e-5)


def test_a_kl_coefficient_that_has_adapted_stays_unless_it_is_given(stored, tmp_path):
    adapted = arrays(stored / "ppo", 2)["shaping.0"]
    assert adapted != pytest.approx(0.15, abs=1e-7)
    assert begun("ppo", tmp_path, fork=stored / "ppo", steps=4, clip_low=0.1)[0]["shaping.0"] == adapted


def test_results_at_another_difficulty_are_not_the_forks_though_the_rows_are_the_same(stored, tmp_path):
    _, notes = begun("ppo", tmp_path, fork=stored / "ppo", steps=4, difficulty=2)
    assert "data has changed" not in notes
    assert json.loads((tmp_path / "summary.json").read_text())["start"] is None


def test_dpo_after_sft_takes_the_step_as_its_reference(stored, tmp_path):
    state, notes = begun("dpo", tmp_path / "dpo", fork=stored / "sft", task="tune", task_pairs=32, steps=4)
    assert_same(part(state, "frozen.reference"), part(arrays(stored / "sft", 2), "params"))
    assert "the reference is the policy of step 2" in notes
    with pytest.raises(rlx.UserError, match="keeps the shape of its parent's weights"):
        begun("reward-model", tmp_path / "x", fork=stored / "dpo", steps=4)


class Warm(ALGORITHMS["q-learning"]):
    heat: float = 1.0
    first_value: float = 0.0

    def init(self, world, key):
        state = super().init(world, key)
        return state | {"params": state["params"] + self.first_value, "heat": jnp.float32(self.heat)}


def test_an_option_that_lives_in_a_control_state_acts_or_is_refused(tmp_path):
    parent = rlx.train(Warm, steps=2, out=tmp_path / "p", quiet=True)
    state, notes = begun(Warm, tmp_path / "hot", fork=parent, steps=4, heat=3.0, seed=1)
    assert state["heat"] == 3 and state["key"].tolist() == [0, 1] and "afresh: heat" in notes
    assert_same(part(state, "params"), part(arrays(parent, 2), "params"))
    with pytest.raises(rlx.UserError, match="change the first weights"):
        begun(Warm, tmp_path / "x", fork=parent, steps=4, first_value=1.0)
    with pytest.raises(rlx.UserError, match="keeps the shape of its parent's weights"):
        begun(Warm, tmp_path / "x", fork=parent, steps=4, env="u-maze")


def test_new_workers_begin_with_the_parents_weights_and_count_on(tmp_path):
    parent = rlx.train("a2c", env="gridworld", hidden=[4], steps=1, eval_episodes=2, out=tmp_path / "p", quiet=True)
    (state, _), before = begun("a3c", tmp_path / "fork", fork=parent, steps=2, envs=3), arrays(parent, 1)
    assert_same({name: x[2] for name, x in part(state, "copies").items()}, part(before, "params"))
    assert state["actors.env_steps"] == before["actors.env_steps"] > 0


def test_a_diverged_run_goes_on_from_before_it_diverged(tmp_path):
    class Unstable(Warm):
        def step(self, world, state, key):
            return {}, {"loss": jnp.sqrt(self.heat - state["step"])}

    with pytest.raises(RunFailed, match="at step 3"):
        rlx.train(Unstable, steps=4, checkpoint_every=1, env="gridworld-traps", out=tmp_path / "p", quiet=True)
    fork = rlx.train(Unstable, fork=tmp_path / "p", heat=9.0, out=tmp_path / "fork", quiet=True)
    assert rlx.results(fork)["loss"].dropna().tolist() == pytest.approx([1, 0, 7**0.5, 6**0.5])
    assert fork.summary["diverged"] is None
    other = prepared(
        "q-learning", tmp_path / "x", fork=fork, steps=5
    ).setup.config  # The parent's class is not at hand.
    assert other["env"] == "gridworld-traps"
