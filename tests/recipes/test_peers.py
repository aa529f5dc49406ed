"""DPPO, Clip-Cov, KL-Cov and MaxRL, against their formulas and what verl and SkyRL gave in float64 (peers.json)."""

import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from rlx import recipes
from rlx.online.off_policy import Correction
from rlx.recipes import Tokens
from rlx.recipes.declare import PUBLISHED

PEERS = json.loads(Path(__file__).with_name("peers.json").read_text())
INPUTS = {name: np.array(x, bool if name == "mask" else np.float32) for name, x in PEERS["inputs"].items()}
TOKENS = Tokens(**INPUTS, ref_logp=None, sampler_logp=INPUTS["old_logp"], key=jax.random.PRNGKey(0))
NAN = float("nan")


def evaluate(recipe, tokens=TOKENS, importance=1):
    """The loss, its gradient and the metrics of each token."""
    weights = [recipe.token_weights(tokens.mask) * importance]
    with_gradient = jax.value_and_grad(lambda x: recipe.loss(tokens._replace(logp=x), weights), has_aux=True)
    (loss, metrics), gradient = with_gradient(tokens.logp)
    return loss, np.asarray(gradient), jax.device_get(metrics)


@pytest.mark.parametrize("case", PEERS["losses"], ids=lambda case: f"{case['recipe']}-{'-'.join(case['options'])}")
def test_losses_and_gradients_are_verls(case):
    """Clip-Cov draws every eligible token here. For DPPO, verl gives the same gradient to a loss of another value."""
    loss, gradient, _ = evaluate(PUBLISHED[case["recipe"]](**case["options"]))
    np.testing.assert_allclose(gradient, case["gradient"], rtol=1e-4, atol=1e-7)
    assert loss == pytest.approx(case.get("loss", np.sum(case["gradient"])), rel=1e-4)  # A ratio is its own slope.


@pytest.mark.parametrize("name", ["dppo", "clip-cov", "kl-cov"])
def test_masked_tokens_change_nothing_and_an_empty_minibatch_gives_zeros(name):
    recipe = PUBLISHED[name]()
    junk = {field: np.where(TOKENS.mask, getattr(TOKENS, field), -40) for field in ("logp", "advantages")}
    np.testing.assert_allclose(evaluate(recipe, TOKENS._replace(**junk))[1], evaluate(recipe)[1], rtol=1e-6)
    for idle in ({"mask": TOKENS.mask & False}, {"advantages": TOKENS.advantages * 0, "logp": TOKENS.old_logp}):
        loss, gradient, _ = evaluate(recipe, TOKENS._replace(**idle))
        assert loss == 0 and not gradient.any()


def test_dppo_frees_a_rare_token_and_holds_a_likely_one_where_ppo_does_the_opposite():
    """From 1e-5 to 1e-3 the ratio is 100, and from 0.99 to 0.8 it is 0.81. Either may always move back."""
    old, new = np.log([[1e-5], [0.99], [0.99]]), np.log([[1e-3], [0.8], [0.8]])
    tokens = Tokens(new, old, None, np.array([[1.0], [-1], [1]]), old < 0, sampler_logp=old)
    _, gradient, metrics = evaluate(recipes.dppo(), tokens)
    np.testing.assert_allclose(3 * gradient.ravel(), [-100, 0, -0.8 / 0.99], rtol=1e-5)
    assert metrics["clip_ratio/low_mean"].ravel().tolist() == [False, True, False]
    assert (evaluate(recipes.dr_grpo(), tokens)[1] == 0).ravel().tolist() == [True, False, False]


def test_dppo_keeps_its_anchor_and_is_not_corrected_twice_under_a_correction():
    halfway = (TOKENS.logp + TOKENS.sampler_logp) / 2
    importance, _ = Correction(0, 1e9, False, False)(halfway, TOKENS.sampler_logp, TOKENS.mask)
    _, gradient, _ = evaluate(recipes.dppo(), TOKENS._replace(old_logp=halfway), importance)
    np.testing.assert_allclose(gradient, PEERS["losses"][0]["gradient"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("share", "count"), [(2e-4, 1), (0.1, 3)])
def test_clip_cov_draws_its_share_evenly_from_the_tokens_in_its_range(share, count):
    """There are 36 tokens."""
    logp, advantages = (np.broadcast_to(x, (8, 6))[TOKENS.mask].astype(float) for x in (TOKENS.logp, TOKENS.advantages))
    cov = (logp - logp.mean()) * (advantages - advantages.mean())
    term, eligible = recipes.clip_cov(share, 0.2, 5, clip_high=1e9).surrogate, (cov > 0.2) & (cov < 5)
    losses, metrics = jax.vmap(lambda key: term(TOKENS._replace(key=key)))(jax.random.split(TOKENS.key, 2000))
    picked = np.asarray(metrics["cov/picked_ratio"])
    assert (picked.sum((1, 2)) == count).all() and not np.asarray(losses)[picked].any()
    np.testing.assert_allclose(picked.mean(0)[TOKENS.mask], eligible * count / eligible.sum(), rtol=0.3)
    np.testing.assert_allclose(metrics["cov/mean"][0][TOKENS.mask], cov, atol=1e-5)


def test_kl_cov_picks_no_more_than_its_share_of_tied_tokens():
    tied = TOKENS._replace(advantages=TOKENS.advantages * 0)
    assert evaluate(recipes.kl_cov(0.1), tied)[2]["cov/picked_ratio"].sum() == 3


@pytest.mark.parametrize("rounding", [0, 1e-6, -1e-6])
def test_kl_cov_does_not_push_a_token_that_has_not_moved(rounding):
    _, gradient, _ = evaluate(recipes.kl_cov(1), TOKENS._replace(old_logp=TOKENS.logp + rounding))
    np.testing.assert_allclose(gradient, -TOKENS.advantages * TOKENS.mask / 36, rtol=1e-4)


def maxrls_advantages(rollout):
    return np.asarray(recipes.maxrl().advantages(rollout, (), None).advantages)[..., 0]


def test_maxrls_advantages_are_skyrls(rollout_of):
    found = maxrls_advantages(rollout_of(PEERS["maxrl"]["rewards"]))
    np.testing.assert_allclose(found, PEERS["maxrl"]["advantages"], rtol=1e-5)


def test_maxrl_leaves_out_unscored_completions_and_takes_negative_rewards(rollout_of):
    found = maxrls_advantages(rollout_of([[1, 0, NAN], [NAN] * 3, [NAN, 1, NAN], [-1, -3, NAN], [-1, 1, 0]]))
    np.testing.assert_allclose(found, [[1, -1, 0], [0] * 3, [0] * 3, [0.5, -0.5, 0], [-1.5, 1.5, 0]], atol=1e-6)


@pytest.mark.parametrize("rate", [0.05, 0.6])
def test_maxrl_is_unbiased_for_the_harmonic_sum_of_pass_at_k(rollout_of, rate):
    """Over every group of 5 from a coin. The slope of pass@k / k in the pass rate is (1 - rate)^(k - 1)."""
    groups = np.array(list(itertools.product([0, 1], repeat=5)))
    chances, scores = np.where(groups, rate, 1 - rate).prod(-1), np.where(groups, 1 / rate, -1 / (1 - rate))
    expectation = chances @ (maxrls_advantages(rollout_of(groups)) * scores).mean(-1)
    assert expectation == pytest.approx(sum((1 - rate) ** (k - 1) for k in range(1, 5)), rel=1e-5)
