"""Gymnasium's environments in compiled loops, against the same environments stepped by hand."""

import importlib.util

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from numpy.testing import assert_allclose, assert_array_equal

import rlx
from rlx.api.catalog import environment_factory, make_world
from rlx.api.setup import set_up
from rlx.config.schema import keyword_schema, parse
from rlx.control import ALGORITHMS
from rlx.control.collection import Actors, collect
from rlx.control.scaling import ObservationScale, RewardScale
from rlx.control.world import Transition
from rlx.io.console import Display
from tests.control.gym_envs import Counter, Drift

COUNTER, KEY = "gymnasium:Counter-v0", jax.random.PRNGKey(0)


def world_of(env, **keywords):
    return make_world(env, parse(keyword_schema(environment_factory(env), ()), keywords))


def rollouts(world, act, steps):
    """Return a function from actors to the next ones, their transitions and the metrics."""
    play = jax.jit(lambda actors: collect(world, actors, act, KEY, steps))

    def run(actors):
        with world.running():
            return jax.device_get(play(actors))

    return run


def start(world, count):
    with world.running():
        return jax.device_get(jax.jit(lambda: Actors.start(world, count, KEY))())


def at_random(world):
    return lambda _, key: world.random_action(key)


def setup_of(algorithm, **options):
    return set_up(algorithm, options, None, Display(quiet=True))


@pytest.fixture(scope="module")
def cut_by_the_limit():
    world = world_of(COUNTER)
    return rollouts(world, at_random(world), 7)(start(world, 2))


def test_a_reset_costs_no_step_and_a_cut_keeps_its_final_observation(cut_by_the_limit):
    _, moves, metrics = cut_by_the_limit
    assert moves.observation[..., 0].tolist() == [[0, 1, 2, 0, 1, 2, 0]] * 2
    assert moves.next_observation[..., 0].tolist() == [[1, 2, 3, 1, 2, 3, 1]] * 2
    assert moves.truncated.tolist() == [[0, 0, 1, 0, 0, 1, 0]] * 2
    assert not moves.terminated.any()
    assert_array_equal(moves.next_observation[..., 1], moves.observation[..., 1])
    assert len(np.unique(moves.observation[..., 1])) == 6  # Every episode has a seed of its own.
    assert (metrics["return"], metrics["env_steps"]) == (3, 14)


def test_a_time_limit_bootstraps_and_an_ending_does_not(cut_by_the_limit):
    ppo = ALGORITHMS["control-ppo"](gamma=0.5, hidden=())
    params = {"critic": [{"kernel": jnp.array([[10.0], [0.0]]), "bias": jnp.zeros(1)}]}  # Ten times the step count.
    _, returns = ppo.advantages(params, cut_by_the_limit[1], lam=1.0)
    assert_allclose(returns[0, :3], [1 + 9 / 2, 1 + 16 / 2, 1 + 30 / 2])

    world = world_of(COUNTER, env_kwargs='{"ends_on": 6}')
    _, moves, _ = rollouts(world, lambda seen, _: jnp.int32(seen[0] == 1), 3)(start(world, 1))
    assert (moves.terminated.tolist(), moves.truncated.any()) == ([[0, 1, 0]], False)
    assert_allclose(ppo.advantages(params, moves, lam=1.0)[1][0, :2], [1.5, 1])


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", ["Hopper-v4", "FrozenLake-v1", "Drift-v0"])
def test_an_episode_is_gymnasiums_own_and_a_new_process_goes_on_with_it(name):
    world = world_of(f"gymnasium:{name}")
    first, play = start(world, 3), rollouts(world, at_random(world), 60)
    actors, moves, _ = play(first)
    for copy, seed in enumerate(first.positions.state.progress[:, 0].tolist()):
        env = gymnasium.wrappers.FlattenObservation(gymnasium.make(name))
        seen = env.reset(seed=seed)[0]
        for time in range(moves.ended[copy].argmax() + 1):
            move = jax.tree.map(lambda x, at=(copy, time): x[at], moves)
            assert_array_equal(move.observation, np.float32(seen))
            seen, reward, *flags, _ = env.step(move.action[()])
            assert_array_equal(move.next_observation, np.float32(seen))
            assert [move.reward, move.terminated, move.truncated] == [np.float32(reward), *flags]
        assert any(flags)

    assert len(set(actors.positions.state.progress[:, 1].tolist())) > 1  # The episodes under way differ in age.
    fresh = world_of(f"gymnasium:{name}")
    jax.tree.map(assert_array_equal, rollouts(fresh, at_random(fresh), 60)(actors), play(actors))


def test_an_episode_that_does_not_repeat_is_warned_of():
    class Unseeded(Drift):
        def noise(self):
            return np.random.default_rng().normal(0, 0.01)

    world = world_of(lambda: TimeLimit(Unseeded(), 12))
    play = rollouts(world, lambda *_: jnp.zeros(1), 3)
    actors = play(start(world, 2))[0]
    play(actors)
    with pytest.warns(UserWarning, match="did not repeat its episodes"):
        assert play(actors)[0].positions.state.progress[:, 1].tolist() == [6, 6]


def test_the_statistics_are_those_of_gymnasiums_wrappers():
    """Its wrappers begin from a count of 1e-4, and carry the discounted sum over a time limit, so none falls here."""
    raw = gymnasium.make_vec("Pendulum-v1", 4, "sync")
    raw.action_space.seed(0)
    recorded = []
    raw.step = lambda actions, step=raw.step: recorded.append(step(actions)) or recorded[-1]
    first = raw.reset(seed=0)[0]
    wrapped = NormalizeReward(NormalizeObservation(raw), gamma=0.9)
    wrapped.reset(seed=0)
    for _ in range(60):
        seen, reward, *_ = wrapped.step(raw.action_space.sample())

    observations = np.stack([first, *(step[0] for step in recorded)], 1)
    by_observations = ObservationScale.start(3).add(observations[:, :20]).add(observations[:, 20:])
    assert_allclose(by_observations.apply(observations[:, -1]), seen, atol=1e-4)

    rewards, never = np.stack([step[1] for step in recorded], 1), np.zeros((4, 30), bool)
    halves = [Transition(None, None, x, None, never, never) for x in np.split(rewards, 2, axis=1)]
    by_rewards = RewardScale.start(4).add(halves[0], 0.9).add(halves[1], 0.9)
    assert_allclose(by_rewards.apply(halves[1]).reward[:, -1], reward, rtol=1e-4)


def test_the_defaults_are_a_million_moves_and_the_schedule_follows_the_steps():
    config = setup_of("control-ppo", env=COUNTER).config
    assert config["steps"] * config["envs"] * config["rollout_steps"] == 1_000_000 // 2048 * 2048
    assert config["normalize_observations"] and config["normalize_rewards"]
    ppo = setup_of("control-ppo", env=COUNTER, steps="10", lr=1).learner.algorithms[0]
    assert_allclose(ppo.learning_rate(jnp.array([0, 4, 10, 11])), [1, 0.6, 0, 0])
    with pytest.raises(rlx.UserError, match="--schedule-steps has no effect"):
        setup_of("control-ppo", schedule_steps=3)


def test_a_linear_schedule_of_ones_own_never_ends_unasked():
    class Falling(ALGORITHMS["control-ppo"]):
        lr_schedule: str = "linear"

    assert setup_of(Falling, steps=200).learner.algorithms[0].schedule_steps == 200
    with pytest.raises(rlx.UserError, match="needs schedule_steps"):
        setup_of(Falling(), steps=200)


def test_a_diverged_policy_gives_the_simulator_no_nan():
    world = world_of("gymnasium:Drift-v0")
    _, moves, _ = rollouts(world, lambda *_: jnp.full(1, jnp.nan), 2)(start(world, 2))
    assert np.isfinite(moves.next_observation).all()


@pytest.mark.parametrize("name", ["value-iteration", "self-play", "dagger", "vice", "preference-rl"])
def test_a_method_that_needs_more_than_steps_is_refused_by_name(name):
    with pytest.raises(rlx.UserError, match=f"^{name} cannot act in Gymnasium's environments"):
        setup_of(name, env=COUNTER)


def changed(**attributes):
    return lambda: TimeLimit(type("Changed", (Counter,), attributes)(), 3)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("gymnasium:Hoper-v4", "cannot make gymnasium:Hoper-v4: .*Did you mean: `Hopper`"),
        ("gymnasium:Hopper", "cannot make gymnasium:Hopper: .*needs its version"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "makes one environment"),
        (lambda: gymnasium.wrappers.NormalizeObservation(changed()()), "use --normalize-observations"),
        ("gymnasium", "give gymnasium:ID"),
        ("gymnasium:envs.py:Mine-v0", "FILE.py:NAME for a file"),
        ("gymnasium:no_such_module:Mine-v0", "there is no module no_such_module"),
        ("gymnasium:CliffWalking-v1", "no time limit: give --max-episode-steps"),
        (changed(action_space=spaces.Tuple([spaces.Discrete(2)])), "action space Tuple is not supported"),
        (changed(observation_space=spaces.Sequence(spaces.Discrete(2))), "no fixed size, in a Sequence"),
        (changed(reset=lambda *_, **__: (np.random.default_rng().random(2), {})), "ignores its seed"),
        (changed(reset=lambda *_, **__: 1 / 0), "raised ZeroDivisionError"),
        (TimeLimit(Counter(), 3), "give a function that makes a new one"),
    ],
)
def test_a_faulty_environment_is_named(env, message):
    with pytest.raises(rlx.UserError, match=message):
        setup_of("control-ppo", env=env)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(rlx.UserError, match=r"pip install '.\[gymnasium\]'"):
        setup_of("dqn", env=COUNTER)
    with pytest.raises(rlx.UserError, match=r"pip install '.\[minari\]'"):
        setup_of("bc", data="minari:a/b-v0")
