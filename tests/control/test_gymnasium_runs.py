"""Whole runs in Gymnasium's environments: resuming, forks, sweeps, failures, trust and films."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageSequence

import rlx
import tests.control.gym_envs  # noqa: F401
from rlx.api.setup import set_up
from rlx.cli import main
from rlx.io.console import Display

pytestmark = pytest.mark.slow

SMALL = {"hidden": [], "eval_episodes": 4, "eval_every": 0, "quiet": True}
PPO = SMALL | {"env": "gymnasium:Drift-v0", "envs": 3, "rollout_steps": 8, "minibatches": 2, "epochs": 1, "lr": 0.05}
PPO |= {"schedule_steps": 4, "checkpoint_every": 2}


def metrics(run):
    return rlx.results(run)[["return", "loss", "entropy"]].to_numpy()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return rlx.train("control-ppo", steps=4, out=tmp_path_factory.mktemp("gym") / "run", **PPO)


def test_a_resumed_run_is_the_unbroken_one_on_any_number_of_devices(whole, tmp_path):
    env = "gymnasium:tests.control.gym_envs:Drift-v0"
    run = rlx.train("control-ppo", steps=2, out=tmp_path / "run", **PPO | {"env": env})
    command = [sys.executable, "-m", "rlx", "train", "control-ppo", "--out", run.path, "--resume", "--steps", "4"]
    subprocess.run(command, check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})
    np.testing.assert_array_equal(metrics(run), metrics(whole))


def test_a_fork_goes_on_with_its_parents_episodes(whole, tmp_path):
    fork = rlx.train("control-ppo", fork=f"{whole.path}@2", lr=0.0, out=tmp_path / "fork", quiet=True)
    assert np.isfinite(metrics(whole)[2, 0])
    assert metrics(fork)[2, 0] == metrics(whole)[2, 0]
    assert metrics(fork)[3, 2] != metrics(whole)[3, 2]


def test_a_fork_cannot_change_what_its_weights_read(whole, tmp_path):
    with pytest.raises(rlx.UserError, match="cannot change --normalize-observations"):
        rlx.train("control-ppo", fork=f"{whole.path}@2", normalize_observations=False, out=tmp_path / "fork")


def test_a_sweeps_members_do_not_share_simulators(whole, tmp_path):
    options = {name: x for name, x in PPO.items() if name != "lr"}
    rlx.sweep("control-ppo", grid={"lr": [0.5, 0.05]}, seeds=1, steps=4, out=tmp_path / "sweep", **options)
    table = rlx.results(tmp_path / "sweep")
    fast, same = (table[table["lr"] == lr][["return", "loss", "entropy"]].to_numpy() for lr in (0.5, 0.05))
    np.testing.assert_allclose(same, metrics(whole), rtol=1e-3, atol=1e-5)
    assert abs(fast[-1, 0] - same[-1, 0]) > 0.01


def test_eval_repeats_the_runs_own_evaluation(whole):
    assert rlx.load(whole.path).evaluate(quiet=True) == {"step": 4, **whole.summary["final"]}
    with pytest.raises(rlx.UserError, match="rgb_array, which gymnasium:Drift-v0 lacks"):
        rlx.load(whole.path).evaluate(video=whole.path / "a.gif")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dqn", {"replay_transitions": 512, "updates_per_step": 4, "envs": 2, "rollout_steps": 3}),
        ("control-reinforce", {"episodes_per_step": 2}),
        ("a3c", {"envs": 2, "rollout_steps": 3, "rollouts_per_step": 1}),
        ("trpo", {"envs": 2, "rollout_steps": 3, "minibatches": 1}),
    ],
)
def test_a_method_learns_from_normalised_rewards_and_reports_raw_ones(name, options):
    def train(pay):
        given = {"env": "gymnasium:Counter-v0", "env_kwargs": {"pay": pay}, "hidden": []} | options
        given |= {"normalize_observations": True, "normalize_rewards": True}
        return set_up(name, given, None, Display(quiet=True)).learner

    learner = train(1000.0)
    state, results = learner.advance(*learner.init(None), 2, [0])
    assert results["return"].tolist() == [[3000, 3000]]
    assert abs(results.get("critic/loss", results["loss"])).max() < 100  # Raw rewards would make it a million.
    scale = state["observation_scale"]
    np.testing.assert_allclose([scale.seen[0], scale.mean[0, 0], scale.variance[0, 0]], [12, 1, 2 / 3], rtol=1e-5)


def test_a_failing_simulator_is_named_and_the_run_is_saved(tmp_path):
    options = PPO | {"env": "gymnasium:Counter-v0", "env_kwargs": {"fails_after": 10}}
    with pytest.raises(rlx.UserError, match="Counter-v0 raised RuntimeError: the simulator broke\nsaved step 1"):
        rlx.train("control-ppo", steps=4, out=tmp_path / "run", **options)


def test_a_stored_run_imports_no_module_unasked_and_then_is_filmed(tmp_path, monkeypatch, capfd):
    env, film = "gymnasium:tests.control.gym_envs:Counter-v0", str(tmp_path / "film.gif")
    run = str(rlx.train("control-ppo", steps=0, out=tmp_path / "run", **PPO | {"env": env}).path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert main(["eval", run]) == 2
    assert "imports the module tests.control.gym_envs, which is not done unasked" in capfd.readouterr().err
    assert rlx.trust(run) == ["tests.control.gym_envs"]

    assert main(["eval", run, "--video", film, "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["return"] == 3
    with Image.open(film) as gif:
        frames = [(np.array(x.convert("L"))[0, 0], x.info["duration"]) for x in ImageSequence.Iterator(gif)]
    assert frames == [(0, 100), (60, 100), (120, 100), (180, 100)]
    assert main(["eval", run, "--video", film]) == 2
    assert "already exists" in capfd.readouterr().err


def test_q_learning_solves_the_frozen_lake(tmp_path):
    options = {"env": "gymnasium:FrozenLake-v1", "env_kwargs": {"is_slippery": False, "desc": ["SF", "HG"]}}
    run = rlx.train("q-learning", steps=60, eval_every=0, out=tmp_path / "run", quiet=True, **options)
    assert (run.summary["final"]["return"], run.summary["final"]["episode_length"]) == (1, 2)
