import importlib.util
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.control import ALGORITHMS, ENVIRONMENTS, Discrete, Environment, World
from rlx.control.collection import Actors, Replay, collect, play_episodes
from rlx.control.deep.a2c import A2C, A3C
from rlx.control.deep.dqn import DQN
from rlx.control.deep.ppo import PPO
from rlx.control.deep.reinforce import Reinforce
from rlx.control.deep.trpo import TRPO
from rlx.control.learner import ControlLearner
from rlx.control.scaling import RewardScale
from rlx.control.world import Transition
from rlx.parallel import devices

KEY = jax.random.PRNGKey(0)
needs_gymnax = pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="needs the control extra")


class Counter(Environment):
    """Counts from 2, and pays 1 a step. Action 1 ends the episode."""

    def start(self, key):
        return 2.0

    def move(self, key, state, action):
        return state + 1, 1.0, action == 1, {}

    def observe(self, state):
        return state


COUNTER = World.of(Counter(Discrete(2), horizon=2))


def linear(slopes, offsets):
    return [{"kernel": np.float32([slopes]), "bias": np.float32(offsets)}]


# A uniform policy, and a critic whose value is the count.
PARAMS = {"policy": {"layers": linear([0, 0], [0, 0])}, "critic": linear([1], [0])}


def two_steps(terminated):
    last, seen = np.array([[False, True]]), np.float32([[[2], [3]]])
    return Transition(seen, np.array([[0, 1]]), np.ones((1, 2)), seen + 1, last & terminated, last & (not terminated))


def trained(algorithm, env, steps, seeds=(0,)):
    learner = ControlLearner.of(algorithm, World.of(ENVIRONMENTS[env]()), seeds)
    frozen, state = learner.init(None)
    state, _ = learner.advance(frozen, state, steps, [])
    return [x.results["return"] for x in learner.evaluate(frozen, state, range(len(seeds)), None)]


def test_a_time_limit_keeps_the_last_observation_and_is_no_ending():
    _, rollout, metrics = collect(COUNTER, Actors.start(COUNTER, 1, KEY), lambda *_: 0, KEY, 3)
    assert (rollout.observation.ravel().tolist(), rollout.next_observation.ravel().tolist()) == ([2, 3, 2], [3, 4, 3])
    assert (rollout.truncated.tolist(), rollout.terminated.any()) == ([[False, True, False]], False)
    assert metrics == {"return": 2, "env_steps": 3}


@needs_gymnax
def test_gymnaxs_time_limit_is_no_ending():
    env, params = ENVIRONMENTS["CartPole-v1"]()
    world = World.of(env, params.replace(max_steps_in_episode=2))
    _, rollout, _ = collect(world, Actors.start(world, 1, KEY), lambda *_: 1, KEY, 3)
    assert (rollout.truncated.tolist(), rollout.terminated.any()) == ([[False, True, False]], False)
    # Two pushes give the cart a speed of about 0.39, and a new episode's is within 0.05.
    assert rollout.next_observation[0, 1, 1] > 0.3 > rollout.observation[0, 2, 1]


def test_an_evaluation_waits_for_long_episodes():
    play = devices.compile_step(
        lambda key: play_episodes(COUNTER, lambda _, key: COUNTER.random_action(key), key, 2000)
    )
    played = play(KEY[None])
    assert played["return"].mean() == pytest.approx(1.5, abs=0.04)


@pytest.mark.parametrize(("terminated", "expected"), [(False, [2.852, 1.6]), (True, [0.26, -2])])
def test_advantages_bootstrap_through_a_time_limit(terminated, expected):
    advantages, _ = PPO(gamma=0.9).advantages(PARAMS, two_steps(terminated), lam=0.8)
    assert advantages[0].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("double", "terminated", "last"), [(False, False, 3.5), (True, False, 3), (False, True, 1)])
def test_dqns_target(double, terminated, last):
    """At the last state the target network gives (4, 5), and the trained one prefers the first action."""
    networks = linear([0, 0], [1, 0]), linear([1, 0], [0, 5])
    assert DQN(gamma=0.5, double=double).targets(*networks, two_steps(terminated))[0, 1] == last


@pytest.mark.parametrize(
    ("estimator", "weights"), [("whole-return", (1.5, 1.5)), ("reward-to-go", (1.5, 1)), ("baseline", (-0.5, -2))]
)
def test_reinforces_gradient(estimator, weights):
    """For the first logit, grad log pi is 1/2 at the first step and -1/2 at the second."""
    loss = jax.grad(Reinforce(gamma=0.5, estimator=estimator).loss, has_aux=True)
    gradient, _ = loss(PARAMS, two_steps(terminated=True), np.ones((1, 2), bool))
    assert gradient["policy"]["layers"][0]["bias"][0] == pytest.approx((weights[1] - weights[0]) / 2)


def test_a2cs_loss():
    """The n-step returns are 1 + 0.5 + 0.25 x 4 and 1 + 0.5 x 4, so the advantages are 0.5 and 0."""
    loss, _ = A2C(gamma=0.5, value_coef=2, entropy_coef=0.1).loss(PARAMS, two_steps(terminated=False))
    assert loss == pytest.approx(0.25 * math.log(2) + 0.125 - 0.1 * math.log(2))


def test_a3cs_workers_keep_the_weights_of_their_own_turn():
    a3c = A3C(envs=3, hidden=(), rollouts_per_step=1)
    state, _ = jax.jit(lambda: a3c.step(COUNTER, a3c.init(COUNTER, KEY), KEY))()
    copies, shared = (state[name]["critic"][0]["bias"].ravel().tolist() for name in ("copies", "params"))
    assert (len(set(copies)), copies[-1:]) == (3, shared)


def test_ppo_has_no_gradient_beyond_the_clip():
    seen, actions, advantages = np.zeros((2, 1), np.float32), np.array([0, 1]), np.float32([1, -1])

    def slope(ratios):
        minibatch = (seen, actions, np.log(0.5 / ratios), advantages, np.zeros(2))
        gradient, _ = jax.grad(PPO().loss, has_aux=True)(PARAMS, *minibatch)
        return gradient["policy"]["layers"][0]["bias"][0]

    assert slope(np.float32([1.3, 0.7])) == 0
    assert slope(np.float32([0.7, 1.3])) == pytest.approx(-(0.7 + 1.3) / 4, rel=1e-4)


def test_trpos_step_is_the_natural_gradients():
    fisher, gradient = np.float32([[2, 1], [1, 3]]), np.float32([1, -2])
    step = TRPO(damping=0).natural_step(lambda w: w @ gradient, lambda w: w @ fisher @ w / 2, jnp.zeros(2))
    direction = np.linalg.solve(fisher, gradient)
    assert np.asarray(step) == pytest.approx(direction * math.sqrt(2 * 0.01 / (gradient @ direction)), rel=1e-4)


@pytest.mark.parametrize(("step", "taken"), [(0.05, 0.05), (0.3, 0.075), (-0.05, 0), (math.nan, 0)])
def test_trpos_line_search_needs_a_gain_within_the_region(step, taken):
    weights, _ = TRPO().line_search(jnp.sum, lambda w: w @ w, jnp.zeros(1), jnp.array([step]))
    assert weights[0] == pytest.approx(taken)


@needs_gymnax
def test_trpo_fills_its_trust_region_with_seeds_side_by_side():
    """Without rlx.parallel.xla_flags some releases of JAX miscompile this, and the step's KL is below 0.001."""
    learner = ControlLearner.of(TRPO(max_kl=0.01), World.of(*ENVIRONMENTS["CartPole-v1"]()), seeds=[0, 1])
    _, metrics = learner.advance(*learner.init(None), 1, [])
    assert metrics["kl"].ravel().tolist() == pytest.approx([0.0075, 0.0075], abs=0.0025)


def test_rewards_are_scaled_by_the_spread_of_all_discounted_sums():
    rollout = two_steps(terminated=True)
    scale = RewardScale.start(1).add(rollout, 0.5).add(rollout._replace(reward=3 * rollout.reward), 0.5)
    assert scale.apply(rollout).reward[0, 0] == pytest.approx(1 / np.std([1, 1.5, 3, 4.5]))


def test_a_replay_buffer_draws_only_its_latest_rows():
    replay = Replay.empty(jnp.int32(0), 3).add(jnp.array([1, 2]))
    assert set(replay.sample(KEY, 50).tolist()) == {1, 2}
    assert set(replay.add(jnp.array([3, 4])).sample(KEY, 50).tolist()) == {2, 3, 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "dqn", "env": "point"}, "needs discrete actions"),
        ({"algorithm": "dqn", "replay_transitions": 3}, "--replay-transitions must hold"),
        ({"algorithm": "trpo", "minibatches": 7}, "--minibatches 7 must divide"),
        ({"algorithm": "a2c", "env": "cartpole-v1"}, "CartPole-v1"),
        ({"algorithm": "a2c", "env": object()}, "gymnax's interface"),
        ({"algorithm": "a2c", "model": "tiny"}, "model"),
    ],
)
def test_a_mistake_is_named(options, message, tmp_path):
    with pytest.raises(rlx.UserError, match=message):
        rlx.train(**options, out=tmp_path / "run", quiet=True)
    assert not (tmp_path / "run").exists()


def test_without_gymnax_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(rlx.UserError, match=r"\.\[control\]"):
        ENVIRONMENTS["CartPole-v1"]()


@pytest.mark.learning
@pytest.mark.parametrize("name", ["dqn", "control-reinforce", "a2c", "a3c", "trpo", "control-ppo"])
def test_the_default_run_finds_a_shortest_path(name, tmp_path):
    """Five steps at 0.04, and then the goal."""
    assert rlx.train(name, out=tmp_path, quiet=True).summary["final"]["return"] == pytest.approx(0.8)


@pytest.mark.learning
@pytest.mark.parametrize("name", ["control-reinforce", "a2c", "a3c", "trpo", "control-ppo"])
def test_continuous_actions_are_learned(name):
    """Standing still earns about -15, and going straight at full speed about -2."""
    assert trained(ALGORITHMS[name](gamma=0.9), "point", ALGORITHMS[name].default_steps)[0] > -4


@pytest.mark.learning
@pytest.mark.parametrize("name", rlx.control.ALGORITHMS)
def test_every_algorithm_resumes_to_the_same_bits(name, tmp_path):
    options = {"eval_every": 0, "eval_episodes": 4, "quiet": True}
    whole = rlx.train(name, steps=3, out=tmp_path / "whole", **options)
    rlx.train(name, steps=1, out=tmp_path / "cut", **options)
    cut = rlx.train(name, steps=3, out=tmp_path / "cut", resume=True, quiet=True)
    assert rlx.results(cut)["loss"].equals(rlx.results(whole)["loss"])
    assert cut.summary["final"] == whole.summary["final"]


@pytest.mark.learning
@needs_gymnax
@pytest.mark.parametrize(("env", "mark"), [("CartPole-v1", 475), ("Acrobot-v1", -100)])
def test_the_classic_problems_are_solved(env, mark, tmp_path):
    sweep = rlx.sweep(["dqn", "a2c", "trpo", "control-ppo"], env=env, seeds=5, seed=200, out=tmp_path, quiet=True)
    medians = sweep.results.groupby("arm")["return"].median()
    assert (medians >= mark).all(), medians
    dqn = sweep.results.query("arm == 'dqn'")["return"]
    assert env != "CartPole-v1" or (dqn >= mark).sum() >= 4, dqn
