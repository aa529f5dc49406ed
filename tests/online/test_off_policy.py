"""Stale rollouts, importance weights and distillation on a table of logits, where gradients can be derived by hand."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rlx.generation.decoding import Decoding
from rlx.kernels import token_ratio
from rlx.online import off_policy
from rlx.online.off_policy import OffPolicyOptions
from rlx.online.update import Settings, State, Updater
from rlx.parallel import devices
from rlx.recipes import Clipped, Estimate, Estimator, LossTerm, Recipe, distill, grpo
from rlx.training.optimizer import Optimizer
from tests.online.test_update import Table, random_rollout, rollout_of, softmax

NOW, STALE = np.float32([0.9, -0.4, 0.0]), np.float32([-0.3, 0.2, 0.4])


def step_of(recipe, rollout, sampler=NOW, teacher=None, step=0, epochs=1, microbatches=1, **options):
    """Take a step of plain gradient descent from NOW, on a rollout that `sampler` drew."""
    options, params = OffPolicyOptions(**options), {"logits": NOW}
    optimizer = Optimizer(0.0, 0, 0, 0.0, None, "constant", custom=optax.sgd(1.0))
    settings = Settings(recipe, optimizer, Decoding(1.0, None, 0, 0), np.ones(1), 1, options.build_correction())
    state = State(params, optimizer.init(params), (), jax.random.PRNGKey(0), step, 0)
    state = state._replace(past=off_policy.first_ring({"logits": sampler}, options.staleness))
    updater = Updater(Table(), epochs, 1, microbatches, options.staleness, None if teacher is None else Table())

    def one(settings, state, rollout, teacher):
        state, batch, estimate = updater.estimate_advantages(settings, None, state, rollout, teacher)
        state, metrics = updater.update_policy(settings, state, batch, state.key)
        return state.params["logits"] - NOW, {**metrics, **estimate.metrics}

    rollout = rollout.replace(logprobs=np.float32(rollout.mask * np.log(softmax(sampler))[rollout.tokens]))
    arguments = (settings, state, rollout, None if teacher is None else {"logits": teacher})
    return devices.member(devices.compile_step(one)(*devices.stack_members([arguments])), 0)


def grpo_gradient(rollout, coefficient):
    """Sum each token's score function times `coefficient(its ratio, its completion's ratio, the advantage)`."""
    total, ratios = np.zeros(3), softmax(NOW) / softmax(STALE)
    for tokens, mask, rewards in zip(rollout.tokens, rollout.mask, rollout.total_reward, strict=True):
        for row, kept, advantage in zip(tokens, mask, (rewards - rewards.mean()) / rewards.std(), strict=True):
            for token in row[kept]:
                scale = coefficient(ratios[token], ratios[row[kept]].prod(), advantage) / kept.sum()
                total += scale * (np.eye(3)[token] - softmax(NOW)) / rollout.total_reward.size
    return total


def test_with_no_correction_the_clip_acts_on_the_ratio_to_the_stale_sampler():
    def clipped(ratio, _, advantage):
        return 0 if (ratio > 1.2 and advantage > 0) or (ratio < 0.8 and advantage < 0) else ratio * advantage

    change, metrics = step_of(grpo(kl_coef=0), random_rollout(), STALE, staleness=2)
    np.testing.assert_allclose(change, grpo_gradient(random_rollout(), clipped), atol=1e-5)
    assert metrics["clip_ratio/region_mean"] > 0.3


@pytest.mark.parametrize(("correction", "level", "microbatches"), [
    ("truncate", "token", 1), ("truncate", "sequence", 3), ("mask", "token", 3), ("mask", "sequence", 1)
])  # fmt: skip
def test_a_correction_weighs_each_token_once(correction, level, microbatches):
    """The rules are those of TRL's four `vllm_importance_sampling_mode`s. The tokens' ratios are 2.7, 0.44 and 0.54."""

    def weighted(token_ratio, sequence_ratio, advantage):
        ratio = token_ratio if level == "token" else sequence_ratio
        return advantage * (np.clip(ratio, 0.5, 2) if correction == "truncate" else ratio * (0.5 <= ratio <= 2))

    options = {"correction": correction, "correction_level": level, "correction_cap": 2, "correction_floor": 0.5}
    change, metrics = step_of(
        grpo(kl_coef=0), random_rollout(), STALE, microbatches=microbatches, staleness=1, **options
    )
    np.testing.assert_allclose(change, grpo_gradient(random_rollout(), weighted), atol=1e-5)
    assert metrics["clip_ratio/region_mean"] == 0 < metrics["correction/outside_ratio"]


@pytest.mark.parametrize("correction", ["none", "truncate"])
def test_the_gap_is_between_the_trainer_and_the_sampler(correction):
    rollout = rollout_of([[[0, 1], [2, 0], [1, 1]]], [[2, 1, 0]], [[1, 0, 0]])
    ratios = softmax(NOW) / softmax(STALE)
    weights = np.array([ratios[0] * ratios[1], ratios[2]])
    _, metrics = step_of(grpo(kl_coef=0), rollout, STALE, staleness=1, correction=correction)
    expected = {
        "sampling_logp_difference/mean": np.abs(np.log(ratios)).mean(),
        "sampling_logp_difference/max": np.log(ratios[0]),
        "kl": (ratios - 1 - np.log(ratios)).mean(),
        "effective_sample_ratio": weights.sum() ** 2 / (weights**2).sum() / 2,
    }
    assert {name: metrics[f"sampling/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_tied_row_that_the_reference_itself_sampled_still_pays_the_kl():
    """At the sampler's log-probabilities it has no gradient, so they must not decide which rows are skipped."""
    rollout = rollout_of([[[0], [1]], [[2], [2]]], np.ones((2, 2)), np.ones((2, 2)))
    rollout = rollout.replace(ref_logprobs=np.log(softmax(STALE))[rollout.tokens])
    change, _ = step_of(grpo(kl_coef=1), rollout, STALE, microbatches=4, staleness=1)
    expected = np.mean(
        [(softmax(STALE) / softmax(NOW) - 1)[n] * (np.eye(3)[n] - softmax(NOW)) for n in (0, 1, 2, 2)], 0
    )
    np.testing.assert_allclose(change, expected, atol=1e-5)


def test_a_users_function_in_a_built_in_term_sees_the_whole_minibatch():
    def self_normalised(logp, old_logp, mask):
        ratio = token_ratio(logp, old_logp, mask)
        return ratio / jax.lax.stop_gradient((ratio * mask).sum() / mask.sum())

    recipe, rollout = grpo(kl_coef=0).replace(surrogate=Clipped(self_normalised, 9, 9)), random_rollout()
    mean = (softmax(NOW) / softmax(STALE))[rollout.tokens[rollout.mask]].mean()
    change, _ = step_of(recipe, rollout, STALE, microbatches=5, staleness=1)
    np.testing.assert_allclose(change, grpo_gradient(rollout, lambda ratio, _, a: ratio * a / mean), atol=1e-5)


@pytest.mark.parametrize("staleness", [1, 3])
def test_the_ring_gives_the_weights_of_so_many_steps_ago(staleness):
    """The weights with which step s begins are the number s."""
    ring = off_policy.first_ring({"w": jnp.int32(0)}, staleness)
    for step, ahead in itertools.product(range(8), (0, 1)):
        params = {"w": jnp.int32(step)}
        assert off_policy.stale_weights(params, ring, step, ahead)["w"] == max(step + ahead - staleness, 0)
        ring = off_policy.with_weights(ring, step, params) if ahead else ring


def test_distillation_descends_the_reverse_kl():
    """The rollout has each token in proportion to its probability, so the estimate is its own expectation."""
    counts, teacher = np.round(softmax(NOW) * 2000).astype(int), np.float32([-1, 1, 0])
    tokens = np.repeat(np.arange(3), counts)[None, :, None]
    change, metrics = step_of(distill(), rollout_of(tokens, np.ones(tokens.shape[:2]), tokens[..., 0]), teacher=teacher)

    def kl(logits):
        return jnp.sum(jax.nn.softmax(logits) * (jax.nn.log_softmax(logits) - jax.nn.log_softmax(teacher)))

    np.testing.assert_allclose(change, -jax.grad(kl)(NOW), atol=2e-3)
    assert metrics["teacher_kl"] == pytest.approx(float(kl(NOW)), abs=2e-3)


def test_a_reward_is_mixed_in_by_its_z_score():
    """The teacher is the student, so only the reward is left: 0.5 (e_0 - e_1) / 2."""
    change, _ = step_of(distill(reward_coef=0.5), rollout_of([[[0], [1]]], [[1, 1]], [[7, 3]]), teacher=NOW)
    np.testing.assert_allclose(change, [0.25, -0.25, 0], atol=1e-5)


class WithDetails(Estimator):
    def __call__(self, rollout, state, models):
        return Estimate(rollout.total_reward[..., None], details={"best": rollout.total_reward.max(-1)})


class Reporting(LossTerm):
    def __call__(self, tokens):
        by_prompt = (tokens.details["best"] * tokens.columns["weight"])[:, None, None]
        seen = {"ids": tokens.ids, "step": tokens.step, "sampler": tokens.sampler_logp, "product": by_prompt}
        noise = jax.random.uniform(tokens.key)
        return 0 * tokens.logp, seen | {f"noise {type(self).__name__}": noise, "noise squared": noise**2}


class AlsoReporting(Reporting):
    pass


def test_a_loss_sees_the_ids_the_step_the_sampler_details_columns_and_its_own_keys():
    rollout = rollout_of([[[2], [2]], [[1], [0]]], np.ones((2, 2)), [[1, 3], [5, 0]])
    rollout = rollout.replace(columns={"weight": np.float32([10, 100])})
    recipe = Recipe(WithDetails(), Reporting(), "token", penalties=(AlsoReporting(),))
    _, seen = step_of(recipe, rollout, STALE, step=7, epochs=3, staleness=1, correction="truncate")
    assert (seen["ids"], seen["step"], seen["product"]) == (1.25, 7, (30 + 500) / 2)
    assert seen["sampler"] == pytest.approx(np.log(softmax(STALE))[[2, 2, 1, 0]].mean())
    assert seen["noise Reporting"] != seen["noise AlsoReporting"]
    assert seen["noise squared"] - seen["noise AlsoReporting"] ** 2 > 1e-4  # Its variance over the three updates.
