"""The record of experts, its metrics and its replay, against a Qwen3-MoE that is written out in float64 NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit, log_softmax, softmax

from rlx import recipes
from rlx.api.setup import set_up
from rlx.generation import engine
from rlx.generation.cache import DenseCache, PagedCache
from rlx.generation.decoding import Decoding
from rlx.generation.stopping import STOPPED, Stopping
from rlx.io.console import Display
from rlx.models.architecture import built_in
from rlx.models.base import extents
from rlx.online import off_policy
from rlx.online.routing import load_metrics
from rlx.online.update import Settings, State, Updater
from rlx.parallel import devices
from rlx.parallel.overlap import Underway
from rlx.rollout.rollout import Rollout
from rlx.runs.saved import open_model
from rlx.training.optimizer import Optimizer
from tests import dense, dense_online

pytestmark = pytest.mark.slow

EXPERTS, ACTIVE, GROUP, LIMIT = 6, 2, 3, 9
NETWORK = dense.small_network(experts=EXPERTS, active_experts=ACTIVE, normalised_routing=True, qk_norm=True)
RNG = np.random.default_rng(0)
STALE = NETWORK.init(0)
NOW = jax.tree.map(lambda x: x + 0.03 * RNG.standard_normal(x.shape, np.float32), STALE)
DECODING = Decoding(1.0, None, GROUP, LIMIT)


def read(a, params, tokens, forced=None):
    """Return one sequence's log-probabilities `[T, V]` and its routers' choices `[T, layers, K]`."""

    def norm(x, weights):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + a.norm_eps) * weights["scale"]

    def rotate(x):
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles[:, None])
        return np.concatenate([turned.real, turned.imag], -1)

    table, half, choices = np.float64(params["embed"]["embedding"]), a.head_size // 2, []
    x, angles = table[tokens], np.outer(np.arange(len(tokens)), a.rope_theta ** (-np.arange(half) / half))
    for layer in range(a.layers):
        w = {name: {leaf: y[layer] for leaf, y in module.items()} for name, module in params["blocks"].items()}
        heads = (norm(x, w["attention_norm"]) @ w["qkv"]["kernel"]).reshape(len(x), -1, a.head_size)
        q, k, v = np.split(heads, [a.heads, a.heads + a.kv_heads], 1)
        k, v = (y.repeat(a.heads // a.kv_heads, 1) for y in (rotate(norm(k, w["key_norm"])), v))
        scores = np.einsum("qhd,khd->hqk", rotate(norm(q, w["query_norm"])), k) / a.head_size**0.5
        attention = softmax(np.where(np.tri(len(x), dtype=bool), scores, -np.inf), -1)
        x = x + np.einsum("hqk,khd->qhd", attention, v).reshape(len(x), -1) @ w["attention_out"]["kernel"]

        normed = norm(x, w["mlp_norm"])
        shares = softmax(normed @ w["router"]["kernel"], -1)
        choices.append(np.argsort(-shares)[:, : a.active_experts])
        shares *= np.eye(a.experts)[choices[-1] if forced is None else forced[:, layer]].sum(1)
        gate, up = np.split(normed @ w["mlp_in"]["kernel"], 2, -1)
        every = (gate * expit(gate) * up) @ w["mlp_out"]["kernel"]
        x = x + np.einsum("te,etw->tw", shares / shares.sum(-1, keepdims=True), every)
    return log_softmax(norm(x, params["final_norm"]) @ table.T, -1), np.stack(choices, 1)


def rows_of(rollout):
    """Yield each row's index, the tokens that it read, and the positions at which it then chose one."""
    for at in np.ndindex(rollout.mask.shape[:2]):
        prompt = rollout.prompts.tokens[at[0]][rollout.prompts.mask[at[0]]]
        inputs = np.concatenate([prompt, rollout.tokens[at][: extents(rollout.mask[at]) - 1]])
        yield at, inputs, len(prompt) - 1 + np.flatnonzero(rollout.mask[at])


def sample():
    """Token 0 ends a completion."""
    prompts = dense.ragged_prompts(lengths=(4, 35, 1, 9), width=35)
    stopping = Stopping(np.where(np.arange(dense.VOCABULARY) == 0, STOPPED, 0)[None], ())
    draw = jax.jit(lambda x: engine.generate(NETWORK.bind(x), prompts, jax.random.PRNGKey(0), DECODING, stopping))
    with jax.default_matmul_precision("float32"):
        drawn = jax.device_get(draw(STALE))
    rewards = np.random.default_rng(1).random((4, GROUP), np.float32)
    scores = {"correct": rewards > 0.5, "rewards": rewards[..., None], "total_reward": rewards}
    return Rollout(np.arange(4), prompts, **drawn._asdict(), **scores, reward_weights=np.ones((4, 1), np.float32))


@pytest.fixture(scope="module")
def rollout():
    return sample()


def assert_recorded(a, params, rollout):
    for at, inputs, _ in rows_of(rollout):
        np.testing.assert_array_equal(rollout.experts[at][: len(inputs)], read(a, params, inputs)[1])


@pytest.mark.parametrize("layout", [PagedCache, DenseCache])
def test_the_sampler_records_the_experts_of_prompts_and_completions(layout, monkeypatch):
    monkeypatch.setattr(engine, "cache_layout", lambda _: layout)
    monkeypatch.setattr(engine, "_FIRST_ROOM", 4)  # So that the pool of pages grows.
    rollout = sample()
    assert rollout.lengths.min() < 4 < rollout.lengths.max()
    assert_recorded(NETWORK.architecture, STALE, rollout)


def test_the_record_of_an_episode_covers_every_turn_and_reply():
    model = dataclasses.replace(open_model("tiny-moe"), architecture=built_in(2, 16, 2, experts=4))
    options = {"task": "key-door", "warm_start_steps": 0, "prompts_per_step": 2, "group_size": 2, "dtype": "float32"}
    learner = set_up("grpo", options | {"max_turns": 3}, model, Display(quiet=True)).learner
    frozen, state = learner.init(lambda *_: None)
    pool = Underway(learner.collector.rollout(frozen, state, None, [0])).result().pool
    rollout, params = devices.member((pool.rollout, state.params), 0)
    assert rollout.turns.max() == 3 and (rollout.extents > rollout.lengths).any()
    assert_recorded(model.architecture, params, rollout)


def test_the_load_is_counted_where_the_policy_chose_a_token(rollout):
    rollout = rollout.replace(mask=rollout.mask & (np.arange(LIMIT) < 2) & (np.arange(4) < 2)[:, None, None])
    chosen = np.concatenate([rollout.experts[at][own] for at, _, own in rows_of(rollout)])
    loads = np.array([np.bincount(chosen[:, layer].ravel(), minlength=EXPERTS) for layer in range(2)])
    even = len(chosen) * ACTIVE / EXPERTS
    assert (loads == 0).any()
    expected = {"experts/max_load": loads.max(-1).mean() / even, "experts/idle_ratio": (loads == 0).mean()}
    dense.assert_close(load_metrics(rollout, EXPERTS), expected)


def trained(recipe, rollout, rate, correction=None, **sizes):
    """Return the change in the weights NOW and the metrics, after a step on the rollout of the weights STALE."""
    optimizer = Optimizer(0.0, 0, 0, 0.0, None, "constant", custom=optax.sgd(rate))
    state = State(NOW, optimizer.init(NOW), (), np.uint32([0, 0]), 0, 0, past=off_policy.first_ring(STALE, 1))
    settings = Settings(recipe.replace(defaults=None), optimizer, DECODING, None, correction=correction)
    step = dense_online.one_step(Updater(staleness=1, **sizes))
    state, metrics = devices.member(step(*devices.stack_members([(settings, None, state, rollout)])), 0)
    return jax.tree.map(np.subtract, state.params, NOW), metrics


def log_ratios(rollout, params, replays):
    """For each row, its tokens' log-probabilities less the sampler's, and the shares of their experts that changed."""
    for at, inputs, own in rows_of(rollout):
        sampled = rollout.experts[at][: len(inputs)]
        logp, chosen = read(NETWORK.architecture, params, inputs, sampled if replays else None)
        kept = [[len({*old} & {*new}) for old, new in zip(sampled[t], chosen[t], strict=True)] for t in own]
        mask = rollout.mask[at]
        yield logp[own, rollout.tokens[at][mask]] - rollout.logprobs[at][mask], 1 - np.mean(kept, -1) / ACTIVE


@pytest.mark.parametrize(("replays", "microbatches", "recomputes"), [(True, 3, True), (False, 1, False)])
def test_the_gradient_is_through_the_sampled_experts_only_under_replay(rollout, replays, microbatches, recomputes):
    rewards = np.float64(rollout.total_reward)
    advantages = ((rewards - rewards.mean(-1, keepdims=True)) / rewards.std(-1, keepdims=True)).ravel()

    def slope(path, replays):
        """Of GRPO's objective with no clip, along a random change of one tensor, by central differences."""

        def objective(size):
            moved = jax.tree.map_with_path(lambda at, x, d: x + size * d * (at == path), NOW, directions)
            return np.mean(advantages * [np.exp(x).mean() for x, _ in log_ratios(rollout, moved, replays)])

        return (objective(1e-7) - objective(-1e-7)) / 2e-7

    directions = jax.tree.map(lambda x: np.random.default_rng(x.size).standard_normal(x.shape), NOW)
    network = dataclasses.replace(NETWORK, gradient_checkpointing=recomputes)
    unclipped = recipes.grpo(kl_coef=0, clip_low=1.0, clip_high=1e3)
    sizes = {"network": network, "microbatches": microbatches, "replays_routing": replays}
    change, metrics = trained(unclipped, rollout, 1.0, **sizes)
    for path, found in jax.tree.leaves_with_path(jax.tree.map(np.vdot, change, directions)):
        assert found == pytest.approx(slope(path, replays), rel=2e-3, abs=2e-5), path
        if path[-2].key == "router":
            assert found != pytest.approx(slope(path, not replays), rel=0.05) and abs(found) > 1e-3

    changed = np.concatenate([shares for _, shares in log_ratios(rollout, NOW, replays)])
    assert 0 < changed.mean() < (changed > 0).mean() < 1
    assert metrics["experts/changed_ratio"] == pytest.approx(changed.mean())
    assert metrics["experts/changed_token_ratio"] == pytest.approx((changed > 0).mean())


def test_the_old_policy_replays_too_in_every_minibatch(rollout):
    """The weights do not move, so every ratio is 1. `score-centering` runs the old policy again, beside the new."""
    correction = off_policy.Correction(0.0, 3.0, masks=False, by_sequence=False)
    step = functools.partial(trained, network=NETWORK, minibatches=4, replays_routing=True)
    _, metrics = step(recipes.score_centering(), rollout, 0.0, correction)
    gaps = [np.abs(x) for x, _ in log_ratios(rollout, NOW, True)]
    by_group = [np.concatenate(gaps[first : first + GROUP]).mean() for first in range(0, len(gaps), GROUP)]
    assert metrics["sampling/sampling_logp_difference/mean"] == pytest.approx(np.mean(by_group), rel=1e-3)
    assert metrics["ratio/token_spread"] < 1e-5
