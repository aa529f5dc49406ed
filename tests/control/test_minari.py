"""Data sets that Minari's own collector records. Nothing is downloaded."""

import json
import shutil

import gymnasium
import minari
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rlx
from rlx.api.setup import set_up
from rlx.io.console import Display
from tests.control.gym_envs import Counter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def local_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", lambda *_, **__: pytest.fail("a download"))


def record(env, actions):
    """Record the set test/moves-v0, and return each step's observation, reward, next observation and flags."""
    collector, steps = minari.DataCollector(env), []
    seen = collector.reset(seed=0)[0]
    for action in actions:
        before = gymnasium.spaces.flatten(env.observation_space, seen)
        seen, reward, terminated, truncated, _ = collector.step(action)
        steps.append((before, reward, gymnasium.spaces.flatten(env.observation_space, seen), terminated, truncated))
        seen = collector.reset(seed=len(steps))[0] if terminated or truncated else seen
    collector.create_dataset("test/moves-v0")
    return [np.array(column) for column in zip(*steps, strict=True)]


def setup_of(**options):
    return set_up("bc", {"data": "minari:test/moves-v0"} | options, None, Display(quiet=True))


def test_the_rows_are_the_steps_that_were_taken_and_the_environment_is_recovered():
    actions = np.float32([0.1] * 7 + [3.0] * 6 + [0.0] * 2)[:, None]
    seen, rewards, following, terminated, truncated = record(gymnasium.make("Drift-v0", max_episode_steps=5), actions)
    assert terminated.any() and truncated.any() and not (terminated | truncated)[-1]
    setup = setup_of()
    rows = setup.learner.given[0].rows
    assert_array_equal(rows.observation, np.float32(seen))
    assert_array_equal(rows.next_observation, np.float32(following))
    assert_array_equal(rows.reward, np.float32(rewards))
    assert_array_equal(rows.action, actions.clip(-1, 1))
    assert_array_equal(rows.terminated, terminated)
    assert rows.truncated.tolist() == [*(truncated & ~terminated)[:-1], True]  # The recording stopped in an episode.
    assert (setup.config["env"], setup.config["max_episode_steps"]) == ("gymnasium:Drift-v0", 5)


@pytest.mark.slow
def test_iql_learns_the_better_action_and_its_run_outlives_the_data(tmp_path):
    actions = np.random.default_rng(0).choice([5, 6], 200, p=[0.3, 0.7])  # Cloning would end each episode at once.
    record(gymnasium.make("Counter-v0", pay=2.0, ends_on=6), actions)
    run = rlx.train("iql", data="minari:test/moves-v0", steps=4, hidden=[8], lr=0.02, out=tmp_path / "run", quiet=True)
    assert run.summary["final"]["return"] == 6
    shutil.rmtree(tmp_path / "minari")
    assert rlx.load(run.path).evaluate(quiet=True)["return"] == 6


def test_an_environment_that_cannot_be_recovered_is_asked_for():
    record(gymnasium.wrappers.ClipReward(gymnasium.make("Counter-v0", pay=2.0), 0, 1), [5] * 3)
    with pytest.raises(rlx.UserError, match="had wrappers: give --env"):
        setup_of()
    assert setup_of(env="gymnasium:Counter-v0").config["env_kwargs"] == {"pay": 2.0}
    assert setup_of(env=lambda: gymnasium.wrappers.TimeLimit(Counter(), 3)).data["train"]["rows"] == 3
    with pytest.raises(rlx.UserError, match=r"has the shape \(3, 2\), not \(3, 4\)"):
        setup_of(env="gymnasium:CartPole-v1")


def test_a_sets_own_entry_point_is_never_called(monkeypatch):
    record(gymnasium.make("Counter-v0"), [5] * 3)
    monkeypatch.delitem(gymnasium.registry, "Counter-v0")
    with pytest.raises(rlx.UserError, match="give --env gymnasium:MODULE:Counter-v0"):
        setup_of()


@pytest.mark.parametrize("space", ["observation_space", "action_space"])
def test_nor_is_it_called_for_a_set_that_lacks_its_spaces(space, tmp_path):
    record(gymnasium.make("Counter-v0"), [5] * 3)
    file = tmp_path / "minari/test/moves-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    spec = json.loads(metadata["env_spec"]) | {"entry_point": "os:mkdir", "kwargs": {"path": str(tmp_path / "called")}}
    del metadata[space]
    file.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    with pytest.raises(rlx.UserError, match="does not record its spaces"):
        setup_of()
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [("minari:test/absent-v0", "Run `minari download test/absent-v0`"), ("minari:../a-v0", "is not the id of a")],
)
def test_a_set_that_is_not_there_is_named(data, message):
    with pytest.raises(rlx.UserError, match=message):
        setup_of(data=data)
