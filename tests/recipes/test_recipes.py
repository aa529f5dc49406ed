"""Each recipe against its paper's formulas, other libraries' recorded results, and the other recipes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from rlx import recipes
from rlx.api.catalog import RECIPES
from rlx.config.schema import keyword_schema
from rlx.recipes import Tokens
from rlx.recipes.declare import PUBLISHED
from rlx.recipes.mix import mix

ORACLES = json.loads((Path(__file__).parents[1] / "kernels" / "oracles.json").read_text())
NAN = float("nan")


def estimate(recipe, rollout):
    for part in recipe.shaping:
        rollout = part(rollout, part.init()).rollout
    return rollout, recipe.advantages(rollout, (), None)


def advantages(recipe, rollout):
    return np.asarray(estimate(recipe, rollout)[1].advantages)


def loss_and_gradient(recipe, logp, old_logp, advantages, mask, rollout=None, ref_logp=None):
    logp, old_logp, advantages, mask = np.array(logp), np.array(old_logp), np.array(advantages), np.array(mask, bool)
    weights = [term.weights(rollout, recipe.token_weights(mask)) for term in recipe.terms]
    tokens = Tokens(logp, old_logp, ref_logp, advantages, mask, sampler_logp=old_logp, key=jax.random.PRNGKey(0))
    return jax.value_and_grad(lambda x: recipe.loss(tokens._replace(logp=x, entropy=x * x), weights)[0])(logp)


def recipes_for(surrogate, mode, low=None, high=None, **taus):
    clip = {"clip_low": low, "clip_high": high}
    return {
        ("token", "sequence"): lambda: [
            recipes.grpo(0, **clip),
            recipes.gdpo(kl_coef=0),
            recipes.reinforce_plus_plus(),
        ],
        ("token", "token"): lambda: [recipes.dapo(), recipes.vapo(positive_coef=0), recipes.ppo(**clip)],
        ("token", "constant"): lambda: [recipes.dr_grpo()],
        ("sequence", "sequence"): lambda: [recipes.gspo(**clip), recipes.gspo(**clip, token_form=True)],
        ("cispo", "token"): lambda: [recipes.cispo(1 + high)],
        ("sapo", "sequence"): lambda: [recipes.sapo(**taus)],
    }[surrogate, mode]()


@pytest.mark.parametrize("case", [case for case in ORACLES if case["kernel"] == "policy_loss"])
def test_losses_and_gradients_are_verls(case):
    arrays = {name: value for name, value in case["inputs"].items() if isinstance(value, list)}
    for recipe in recipes_for(**{name: value for name, value in case["inputs"].items() if name not in arrays}):
        for found, expected in zip(loss_and_gradient(recipe, **arrays), case["expected"].values(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5)


def test_gspo_weighs_completions_alike_whatever_their_length():
    logp, mask = [[0.1, 0, 0], [-0.1] * 3], [[1, 0, 0], [1, 1, 1]]
    loss, _ = loss_and_gradient(recipes.gspo(0.2, 0.2), logp, np.zeros((2, 3)), [[1.0], [-1.0]], mask)
    assert loss == pytest.approx(-0.100167, abs=1e-6)


def test_gspos_token_form_gives_each_token_its_own_advantage():
    _, gradient = loss_and_gradient(recipes.gspo(1, 9, token_form=True), [[0.3, -0.1]], [[0, 0]], [[1, -2]], [[1, 1]])
    np.testing.assert_allclose(gradient, -np.exp(0.1) * np.array([[1, -2]]) / 2, rtol=1e-5)


def test_reinforce_and_rloo_sum_over_tokens():
    for recipe in (recipes.reinforce(), recipes.rloo()):
        _, gradient = loss_and_gradient(recipe, -np.ones((2, 2)), np.zeros((2, 2)), [[3], [-1]], [[1, 1], [1, 0]])
        np.testing.assert_allclose(gradient, [[-1.5, -1.5], [0.5, 0]])


def test_reinforces_baseline_is_the_rest_of_the_batch(rollout_of):
    rollout = rollout_of([[1, 0], [3, NAN]])
    np.testing.assert_allclose(advantages(recipes.reinforce(False), rollout).ravel(), [1, 0, 3, 0])
    np.testing.assert_allclose(
        advantages(recipes.reinforce(), rollout).ravel(), [1 - 1.5, 0 - 2, 3 - 0.5, 0], atol=1e-6
    )


def test_dr_grpos_advantage_is_a_fixed_share_of_rloos(rollout_of):
    rollout = rollout_of(np.random.default_rng(0).random((3, 5)))
    np.testing.assert_allclose(
        advantages(recipes.dr_grpo(), rollout), 4 / 5 * advantages(recipes.rloo(0), rollout), atol=1e-6
    )


def test_rloo_takes_the_kl_from_the_reward(rollout_of):
    """k1 sums to 3 and to 1 over the unmasked tokens."""
    rollout = rollout_of([[1, 1]], [[2, 1]], ref_logprobs=[[[-1.0, -2], [-1, -9]]])
    np.testing.assert_allclose(advantages(recipes.rloo(0.1), rollout).ravel(), [-0.2, 0.2], atol=1e-6)


def test_reinforce_plus_plus_charges_a_token_for_the_kl_from_there_on(rollout_of):
    rollout = rollout_of([[1], [0]], [[2], [1]], ref_logprobs=[[[-1.0, -2]], [[-1, -9]]])
    returns = np.array([1 - 0.3, 1 - 0.2, -0.1])
    expected = [*(returns - returns.mean()) / returns.std(), 0]
    np.testing.assert_allclose(advantages(recipes.reinforce_plus_plus(0.1), rollout).ravel(), expected, atol=1e-5)


def test_ppos_targets_are_formed_before_whitening(rollout_of):
    rollout = rollout_of([[1]], 4, limit=5, values=[[[0.5, 0.6, 0.7, 0.9, 7]]])
    plain = np.array([0.43360, 0.36109, 0.28505, 0.1])
    _, found = estimate(recipes.ppo(kl_coef=0, gamma=0.99), rollout)
    np.testing.assert_allclose(found.returns.ravel(), [*plain + np.array([0.5, 0.6, 0.7, 0.9]), 0], atol=1e-5)
    np.testing.assert_allclose(found.advantages.ravel(), [*(plain - plain.mean()) / plain.std(), 0], atol=1e-4)


def test_an_environments_tokens_do_not_discount_credit(rollout_of):
    rollout = rollout_of([[1]], 4, mask=[[[True, False, False, True]]], values=[[[0.2, 5, 5, 0.6]]])
    found = advantages(recipes.ppo(kl_coef=0, gamma=0.9, lam=0.8, whiten=False), rollout)
    np.testing.assert_allclose(found.ravel(), [0.628, 0, 0, 0.4], atol=1e-6)


@pytest.mark.parametrize(("target", "factor"), [(1, 1 + 0.2 * 0.02), (2.5, 1 - 0.2 * 0.02), (1.9, 1 + 0.02 / 19)])
def test_the_kl_controller_follows_its_target(rollout_of, target, factor):
    """Two completions, whose KL is 2 on average, and a horizon of 100."""
    (part,) = recipes.ppo(0.5, target, 100).shaping
    shaped = part(rollout_of([[1, 1]], [[2, 1]], ref_logprobs=[[[-1.0, -2], [-1, -9]]]), part.init())
    assert shaped.state == pytest.approx(0.5 * factor, rel=1e-6)
    np.testing.assert_allclose(shaped.rollout.rewards_by_token[0], [[-0.5, 0], [0.5, 0]])


def test_vapos_lambda_follows_length_and_its_critic_gets_whole_returns(rollout_of):
    """With alpha 0.5, lambda is 0.5 at length 4, and -1 at length 1, which counts as 0."""
    recipe = recipes.vapo(lam_alpha=0.5)
    recipe = recipe.replace(advantages=recipe.advantages.replace(whiten=False))
    _, found = estimate(recipe, rollout_of([[1, 1]], [[4, 1]], values=np.zeros((1, 2, 4))))
    np.testing.assert_allclose(found.advantages[0], [[0.125, 0.25, 0.5, 1], [1, 0, 0, 0]])
    np.testing.assert_allclose(found.returns[0], [[1, 1, 1, 1], [1, 0, 0, 0]])
    assert found.metrics["gae/lambda"] == 0.25
    short = rollout_of([[1]], 2, values=np.zeros((1, 1, 2)))
    assert advantages(recipes.vapo(), short)[0, 0].tolist() == pytest.approx([-1, 1], abs=1e-5)  # 0 and 1, whitened.


@pytest.mark.parametrize(("rewards", "expected"), [([[1, 0]], 0.1 * 1.5), ([[0, 0]], 0)])
def test_vapo_imitates_right_answers_only(rollout_of, rewards, expected):
    rollout, logp = rollout_of(rewards, 2), [[[-1.0, -2], [-5, -5]]]
    loss, _ = loss_and_gradient(recipes.vapo(), logp, logp, np.zeros((1, 2, 1)), rollout.mask, rollout)
    assert loss == pytest.approx(expected)


def test_process_supervision_gives_a_token_the_steps_still_to_come(rollout_of):
    """The four step rewards z-score to 1, -1, 1 and -1."""
    rollout = rollout_of([[0, 0]], 4, step_rewards=[[[NAN, 1, NAN, 0], [1, NAN, 0, NAN]]])
    found = advantages(recipes.grpo(supervision="process"), rollout)
    np.testing.assert_allclose(found[0], [[0, 0, -1, -1], [0, -1, -1, 0]], atol=1e-5)


def test_dapo_keeps_groups_by_correctness_and_not_by_reward(rollout_of):
    rollout = rollout_of([[0] * 4, [1, 0, 0, 0], [1] * 4], [1, 8, 9, 10], limit=10)
    shaped, _ = estimate(recipes.dapo(), rollout)
    np.testing.assert_allclose(shaped.total_reward[0], [0, 0, -0.5, -1])
    assert recipes.dapo().keep(shaped).tolist() == [False, True, False]


def test_dapo_takes_the_loss_from_truncated_completions(rollout_of):
    """An episode in which only a turn was cut has a true reward, and keeps its loss."""
    shaped, _ = estimate(
        recipes.dapo(), rollout_of([[1, 0]], 3, truncated=[[False, True]], has_cut_turn=[[True, False]])
    )
    assert shaped.lengths.tolist() == [[3, 0]]


def test_dapo_with_every_technique_off_is_grpo_at_no_kl():
    off = recipes.dapo(0.2, 0.2, False, token_level_loss=False, soft_overlong=0, overlong_filtering=False)
    assert off.replace(defaults=None) == recipes.grpo(kl_coef=0)


@pytest.mark.parametrize("batch_step", [True, False])
def test_gdpo_ignores_the_scale_of_a_reward_and_grpo_does_not(rollout_of, batch_step):
    rewards = np.random.default_rng(0).random((3, 4, 2))
    both = rollout_of(rewards), rollout_of(rewards * [100, 1] + [0, 5])
    np.testing.assert_allclose(*(advantages(recipes.gdpo(batch_step), rollout) for rollout in both), atol=1e-4)
    assert not np.allclose(*(advantages(recipes.grpo(), rollout) for rollout in both), atol=0.1)


def test_gdpo_leaves_out_a_missing_component_and_weighs_after_normalising(rollout_of):
    rollout = rollout_of(np.transpose([[[1, 0, 0, 1], [1, NAN, 0, 0]]], (0, 2, 1)))
    found = advantages(recipes.gdpo(ddof=1), rollout).ravel()
    np.testing.assert_allclose(found, [1.322876, -0.566947, -0.944911, 0.188982], atol=1e-5)
    weighted = rollout_of([[[0, 100], [1, 0]]], reward_weights=[[1, 0.25]])
    np.testing.assert_allclose(advantages(recipes.gdpo(batch_step=False), weighted).ravel(), [-0.75, 0.75], atol=1e-5)


def test_parts_mix_by_name_as_they_do_in_python():
    gspo, gdpo, dapo = recipes.gspo(), recipes.gdpo(), recipes.dapo()
    by_name = mix(surrogate="gspo", advantages="gdpo", keep="dapo", penalties="gspo")
    assert by_name == gspo.replace(advantages=gdpo.advantages, keep=dapo.keep)


# An option's value, and what else must be set for it to act.
CHANGES = {"kl_coef": 0.5, "clip_low": 0.5, "clip_high": 0.5, "kl_target": 1e-3, "kl_horizon": 50, "gamma": 0.5}
CHANGES |= {"lam": 0.1, "entropy_coef": 0.5, "soft_overlong": 0.9, "lam_alpha": 0.9, "positive_coef": 0.9, "ddof": 1}
CHANGES |= {"max_weight": 1.0, "tau_pos": 5, "tau_neg": 5, "supervision": "process"}
CHANGES |= {"divergence": "kl", "delta": 0.5, "reward_coef": 1}
CHANGES |= {"cov_share": 0.5, "cov_low": 9, "cov_high": 0, "cov_coef": 5, "min_weight": 0.9}
CONTEXT = {("vapo", "lam"): {"lam_alpha": 0}, ("clip-cov", "cov_share"): {"cov_low": 0}}
# These act through the trainer, whose tests cover them.
OF_TRAINER = {
    "max_rounds": (7, lambda recipe: recipe.keep.max_rounds),
    "value_clip": (0.7, lambda recipe: recipe.critic.clip),
    "critic_lr_scale": (7, lambda recipe: recipe.critic.lr_scale),
    "value_pretrain_steps": (7, lambda recipe: recipe.critic.pretrain_steps),
    "reset_reference_every": (7, lambda recipe: recipe.reset_reference_every),
}
OF_ROLLOUT_ALONE = [name for name in PUBLISHED if name not in ("ppo-hsc", "hcapo")]  # These have files of their own.
OPTIONS = [(name, option) for name in OF_ROLLOUT_ALONE for option in keyword_schema(RECIPES[name], ()).model_fields]


def outcome(recipe, rollout, by_token):
    """Every number that the trainer gets from a recipe's parts."""
    states = [np.sum(part(rollout, part.init()).state) for part in recipe.shaping]
    shaped, found = estimate(recipe, rollout)
    inputs = (rollout.logprobs + by_token, rollout.logprobs, found.advantages + by_token, shaped.mask, shaped)
    _, gradient = loss_and_gradient(recipe, *inputs, rollout.ref_logprobs)
    kept = rollout.mask[:, 0, 0] if recipe.keep is None else recipe.keep(rollout)
    return np.concatenate(
        [np.ravel(x) for x in (gradient, kept, sum(states), 0 if found.returns is None else found.returns)]
    )


@pytest.mark.parametrize(("name", "option"), OPTIONS)
def test_an_option_changes_what_the_recipe_computes(rollout_of, name, option):
    make, context = RECIPES[name], CONTEXT.get((name, option), {})
    if option in OF_TRAINER:
        value, read = OF_TRAINER[option]
        assert read(make(**{option: value})) == value != read(make())
        return
    rng, shape = np.random.default_rng(0), (6, 3, 5)
    fields = {field: -rng.random(shape, np.float32) for field in ("ref_logprobs", "values", "step_rewards")}
    fields["teacher_logprobs"] = fields["ref_logprobs"]
    rollout = rollout_of(rng.integers(2, size=(6, 3, 2)), rng.integers(1, 6, (6, 3)), **fields)
    rollout, by_token = rollout.replace(truncated=rollout.lengths == 5), rng.normal(0, 0.5, shape).astype(np.float32)
    default = keyword_schema(make, ()).model_fields[option].default
    changed = make(**context, **{option: not default if isinstance(default, bool) else CHANGES[option]})
    assert np.abs(outcome(changed, rollout, by_token) - outcome(make(**context), rollout, by_token)).max() > 1e-5
