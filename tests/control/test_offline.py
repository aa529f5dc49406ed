import dataclasses
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rlx
from rlx.control import ALGORITHMS, ENVIRONMENTS, World
from rlx.control.collection import Replay
from rlx.control.environments.grids import make_grid
from rlx.control.learner import ControlLearner
from rlx.control.offline import recap
from rlx.control.offline.awac import AWAC, expected_q, sample_both
from rlx.control.offline.awr import AWR
from rlx.control.offline.base import exponential_weights
from rlx.control.offline.baselines import BC, NaiveQ
from rlx.control.offline.dagger import DAgger
from rlx.control.offline.datasets import lambda_returns
from rlx.control.offline.experts import find_expert
from rlx.control.offline.iql import IQL, expectile_loss
from rlx.control.offline.recap import Recap
from rlx.control.world import Transition

KEY = jax.random.PRNGKey(0)
LINE = World.of(make_grid(["S.G"], horizon=4, step=0, goal=1))
UP, DOWN, LEFT, RIGHT = range(4)


def transitions(rewards, terminated=(), truncated=(), seen=None, reached=None):
    rows = np.arange(len(rewards))
    seen, reached = (np.float32(rows if x is None else x)[:, None] for x in (seen, reached))
    flags = (np.isin(rows, x) for x in (terminated, truncated))
    return Transition(seen, np.zeros(len(rows), np.int32), np.float32(rewards), reached, *flags)


def constant(*outputs):
    """A network for LINE that ignores what it sees."""
    return [{"kernel": np.zeros((3, len(outputs)), np.float32), "bias": np.float32(outputs)}]


def trained(algorithm, env, steps=None, seeds=(0,)):
    learner = ControlLearner.of(algorithm, World.of(ENVIRONMENTS[env]()), seeds)
    frozen, state = learner.init(None)
    state, metrics = learner.advance(frozen, state, steps or algorithm.default_steps, [])
    return [x.results for x in learner.evaluate(frozen, state, range(len(seeds)), None)], metrics


@pytest.mark.parametrize("expectile", [0.5, 0.9])
def test_the_expectile_loss_is_least_at_the_expectile(expectile):
    values = np.float32([0, 1, 2, 10])
    slope = jax.jit(jax.grad(lambda guess: expectile_loss(values - guess, expectile)))
    assert slope(stats.expectile(values, expectile)) == pytest.approx(0, abs=1e-5)


def test_weights_are_capped_and_never_overflow():
    assert exponential_weights(np.float32([0, 1, 1e4]), 20) == pytest.approx([1, math.e, 20])


def test_awr_standardises_over_real_rows_and_divides_by_its_temperature():
    weights = jax.jit(AWR(temperature=2.0).weights)(np.float32([1, 5, 99]), np.array([True, True, False]))
    assert weights[:2] == pytest.approx([math.exp(-0.5), math.exp(0.5)], rel=1e-5)


def test_returns_lean_on_the_value_at_a_time_limit_and_not_at_an_ending():
    rows = transitions([1, 1, 1, 1, 7], terminated=[3], truncated=[1], seen=[2, 3, 2, 3, 7], reached=[3, 4, 3, 4, 7])
    advantages, _ = jax.jit(lambda data: lambda_returns(data, lambda seen: seen[:, 0], 0.9, 0.8))(Replay(rows, 4))
    assert advantages == pytest.approx([2.852, 1.6, 0.26, -2, 0], abs=1e-5)


def test_iqls_losses_by_hand():
    iql = IQL(lr=0.0, gamma=0.5, expectile=0.8, beta=2.0, polyak=0.25)
    critics, targets = [constant(1, 0, 0, 0), constant(3, 0, 0, 0)], [constant(5, 9, 9, 9), constant(2.5, 9, 9, 9)]
    state = iql.untrained(q=critics, value=constant(2), policy={"layers": constant(0, 0, 0, 0)}) | {"target": targets}
    batch = transitions([1, 1], terminated=[0], truncated=[1])
    batch = batch._replace(observation=np.eye(2, 3), next_observation=np.eye(2, 3))
    state, metrics = jax.jit(iql.update)(state, batch)
    assert metrics["value/loss"] == pytest.approx(0.8 * 0.5**2)
    assert metrics["loss"] == pytest.approx(math.exp(2 * 0.5) * math.log(4))
    assert metrics["critic/loss"] == pytest.approx((0 + 1) / 2 + (4 + 1) / 2)  # The targets are 1 and 1 + 0.5 x 2.
    assert state["target"][0][0]["bias"][0] == pytest.approx(0.75 * 5 + 0.25 * 1)


def test_awacs_losses_by_hand():
    awac, policy = AWAC(lr=0.0, gamma=0.5, temperature=2.0), {"layers": constant(*np.log([0.5, 0.3, 0.1, 0.1]))}
    critics, targets = [constant(4, 0, 0, 0), constant(6, 0, 0, 0)], [constant(2, 9, 0, 0), constant(8, 0, 0, 0)]
    batch = transitions([1], truncated=[0])._replace(observation=np.eye(1, 3), next_observation=np.eye(1, 3))
    state = awac.untrained(q=critics, policy=policy) | {"target": targets}
    _, metrics = jax.jit(lambda state: awac.update(LINE, state, batch, KEY))(state)
    assert metrics["critic/target"] == pytest.approx(1 + 0.5 * (0.5 * 2))
    assert metrics["loss"] == pytest.approx(math.exp((4 - 0.5 * 4) / 2) * math.log(2), rel=1e-5)


def test_a_critic_is_never_asked_about_an_action_out_of_bounds():
    critic = [{"kernel": np.float32([[0], [0], [1], [1]]), "bias": np.zeros(1)}]  # The sum of the action.
    policy = {"layers": [{"kernel": np.zeros((2, 2)), "bias": np.full(2, 50.0)}], "log_std": np.zeros(2)}
    world = World.of(ENVIRONMENTS["point"]())
    assert jax.jit(lambda key: expected_q(world, [critic], policy, np.zeros(2), key))(KEY) == 2


def test_awac_draws_evenly_from_the_data_and_from_what_it_gathered():
    first, second = Replay(np.array([0, 1, 2, 9]), 3), Replay(np.array([3, 9]), 1)
    drawn = jax.jit(lambda *both: sample_both(*both, KEY, 4000))(first, second)
    assert np.bincount(drawn) / 4000 == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize("steps", [1, 2, 3, 2**31 - 1])
def test_recaps_advantage_is_the_n_step_sum(steps):
    values, gamma = np.random.default_rng(0).normal(size=9), 0.9
    rows = transitions(
        [1, 2, 3, 4, 5, 6, 7], [3], [6], seen=values[[0, 1, 2, 3, 5, 6, 7]], reached=np.delete(values, [0, 5])
    )
    expected = []
    for row, end in enumerate([3, 3, 3, 3, 6, 6, 6]):
        last = min(row + steps - 1, end)
        next_value = 0 if last == 3 else gamma ** (last + 1 - row) * rows.next_observation[last, 0]
        expected.append(sum(gamma ** (n - row) * rows.reward[n] for n in range(row, last + 1)) + next_value)
    whole, _ = lambda_returns(Replay(rows, 7), lambda seen: seen[:, 0], gamma, 1.0)
    found = recap.cut_short(whole, jnp.asarray(rows.ended), jnp.int32(steps), gamma)
    assert found == pytest.approx(np.array(expected) - rows.observation[:, 0], abs=1e-4)


def test_the_papers_reward_counts_steps_and_failures():
    rows = recap.as_outcomes(transitions([0, 10, 0, -1, 0, 0], terminated=[1, 3], truncated=[5]), horizon=4)
    assert rows.reward.tolist() == [-0.25, 0, -0.25, -1, -0.25, -1]
    assert np.flatnonzero(rows.terminated).tolist() == [1, 3, 5]


def test_the_bins_span_every_possible_return():
    rows = transitions([-1, 0, 10], terminated=[2])
    assert np.array(recap.return_range(rows, 0.9, 40)) == pytest.approx([-10, 10])
    assert np.array(recap.return_range(rows, 1.0, 40)) == pytest.approx([-40, 10])
    assert recap.nearest_bin(np.float32([-9, -1, -0.3, 0, 9]), -1, 0, 5).tolist() == [0, 0, 3, 4, 4]


def conditioned(plain, good):
    kernel = np.zeros((5, 4), np.float32)
    kernel[-1] = np.log(good) - np.log(plain)
    return {"params": {"policy": {"layers": [{"kernel": kernel, "bias": np.log(np.float32(plain))}]}}}


@pytest.mark.parametrize("guidance", [0.0, 1.0, 2.0])
def test_guidance_raises_the_ratio_of_the_two_policies_to_a_power(guidance):
    plain, good = np.array([0.4, 0.3, 0.2, 0.1]), np.array([0.1, 0.2, 0.3, 0.4])
    expected = plain * (good / plain) ** guidance
    found = jax.jit(Recap.guided)(Recap(guidance=guidance), conditioned(plain, good), np.zeros(3))
    assert np.exp(found.logprobs) == pytest.approx(expected / expected.sum(), rel=1e-5)


def test_the_expert_corrects_only_the_episodes_that_it_watches():
    state = conditioned([0.25] * 4, [1, 1e-9, 1e-9, 1e-9])  # It walks into the wall.
    rollout, corrected, mask = jax.jit(lambda: Recap(round_episodes=2, watched_episodes=1).play(LINE, state, KEY))()
    assert rollout.action[mask].tolist() == [RIGHT] * 2 + [UP] * 4
    assert corrected[mask].tolist() == [True] * 2 + [False] * 4


def test_packing_keeps_the_order():
    data = jax.jit(Replay.holding)(np.arange(1, 6), np.array([True, False, True, True, False]))
    assert (data.rows.tolist(), data.size) == ([1, 3, 4, 0, 0], 3)


def test_a_tables_expert_takes_the_way_round_a_trap():
    grid = make_grid(["SXG", "..."], horizon=9, step=-0.1, goal=1)
    assert jax.jit(jax.vmap(find_expert(World.of(grid))))(grid.observations[[0, 3, 4, 5]]).tolist() == [
        DOWN,
        RIGHT,
        RIGHT,
        UP,
    ]
    assert find_expert(World.of(dataclasses.replace(grid, observations=np.zeros((6, 1), np.float32)))) is None


@pytest.mark.parametrize(("decay", "visited"), [(0.0, [0, 0, 0, 0]), (1.0, [0, 1, 0, 1])])
def test_dagger_labels_the_states_that_the_learner_reaches(decay, visited):
    dagger = DAgger(hidden=(), rollout_steps=4, updates_per_step=1, replay_transitions=4, expert_decay=decay)
    seen, labels = second_round(dagger)["labels"].rows
    assert (seen.argmax(-1).tolist(), labels.tolist()) == (visited, [RIGHT] * 4)


@jax.jit
def second_round(dagger):
    state = dagger.init(LINE, KEY) | dagger.untrained(policy={"layers": constant(9, 0, 0, 0)})
    return dagger.step(LINE, state | {"step": 1}, KEY)[0]


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("dagger", {"env": "point"}, "dagger needs an expert"),
        ("dagger", {"replay_transitions": 5}, "--replay-transitions must hold --envs x --rollout-steps"),
        ("recap", {"env": "point", "watched_episodes": 1}, "--watched-episodes needs an expert"),
        ("recap", {"watched_episodes": 33}, "more than --round-episodes"),
        ("awac", {"replay_transitions": 5}, "--replay-transitions must hold --envs x --rollout-steps"),
        ("naive-q", {"env": "point"}, "needs discrete actions"),
        ("iql", {"data": Path("any.npz"), "random_share": 0.5}, "--random-share has no effect with --data"),
    ],
)
def test_options_that_do_not_fit_are_named(algorithm, options, message, tmp_path):
    with pytest.raises(rlx.UserError, match=message):
        rlx.train(algorithm, out=tmp_path, **options)


@pytest.mark.learning
@pytest.mark.parametrize("name", ["bc", "awr", "awac", "iql", "naive-q", "recap", "dagger"])
def test_the_default_run_learns(name, tmp_path):
    summary = rlx.train(name, out=tmp_path, quiet=True).summary
    assert summary["start"]["success"] < 0.2 < 0.9 < summary["final"]["success"]
    rows = rlx.results(tmp_path).set_index("step")
    if name == "awac":
        assert rows["env_steps"][[30, 31, 50]].tolist() == [0, 256, 20 * 256]
    if name == "recap":
        assert rows["positive_share"][1] == pytest.approx(0.3, abs=0.02)
        assert rows["corrections"][1] == 0 < rows["transitions"].diff()[2:].min()


@pytest.mark.learning
@pytest.mark.parametrize("name", ["bc", "awr", "awac", "iql", "recap", "dagger"])
def test_continuous_actions_are_learned(name):
    # Standing still earns about -15, and flying straight to the centre with no wind about -2.2.
    # Cloning does no better than its data, so it gets the expert's alone.
    options = {"dagger": {}, "bc": {"random_share": 0.0}}.get(name, {"gamma": 0.9})
    (results,), _ = trained(ALGORITHMS[name](**options), "windy-point")
    assert results["return"] > -4.5


@pytest.mark.learning
def test_without_an_expert_a_linear_policy_makes_the_data():
    (results,), metrics = trained(BC(random_share=0.0), "point", steps=5)
    assert min(metrics["data/return"][0, 0], results["return"]) > -8


@pytest.mark.learning
def test_a_high_expectile_nears_the_optimal_value_and_a_half_gives_the_datas():
    maze, found = ENVIRONMENTS["u-maze"](), {}
    best = random = np.zeros(len(maze.first))
    for _ in range(200):
        best, random = maze.backup(best, 0.9).max(-1), maze.backup(random, 0.9).mean(-1)
    for expectile in (0.5, 0.95):
        (results,), _ = trained(
            IQL(gamma=0.9, random_share=0.99, data_episodes=1000, expectile=expectile), "u-maze", 60
        )
        found[expectile] = results["estimated_return"]
    assert found[0.5] == pytest.approx(float(random[0]), abs=0.1)
    assert found[0.95] == pytest.approx(float(best[0]), rel=0.25)


@pytest.mark.learning
def test_q_learning_overestimates_on_narrow_data():
    (results,), _ = trained(NaiveQ(gamma=0.9, random_share=0.0), "u-maze")
    assert results["estimated_return"] > 10 * 0.9**11  # The goal is 12 moves away.


@pytest.mark.learning
def test_recap_learns_from_the_papers_reward_and_from_corrections():
    (results,), metrics = trained(Recap(outcomes=True, gamma=1.0, random_share=0.99), "u-maze")
    assert results["success"] > 0.9
    assert metrics["corrections"][0, 1] > 0
