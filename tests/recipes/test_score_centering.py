"""Score centering, against its gradient in the logits worked by hand, and through the trainer under a stale sampler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from rlx import recipes
from rlx.models import logprobs
from rlx.models.base import Uncached
from rlx.online.update import Updater
from rlx.recipes import Tokens
from tests import dense, dense_online

# The options, and the authors' weight as a function of the ratio.
VARIANTS = {
    "masked": ({}, lambda r: r * ((r >= 0.5) & (r <= 5))),
    "truncated": ({"min_weight": 0, "max_weight": 2, "mask_outside": False}, lambda r: np.minimum(r, 2)),
    "plain": ({"min_weight": 1, "max_weight": 1, "mask_outside": False}, np.ones_like),
}


def loss_and_gradient(recipe, logits, old, ids, advantages, mask):
    def loss(logits):
        logp = jax.nn.log_softmax(logits)
        chosen = (mask * jnp.take_along_axis(x, ids[..., None], -1)[..., 0] for x in (logp, old))
        tokens = Tokens(*chosen, None, advantages, mask)
        return recipe.loss(tokens, [recipe.token_weights(mask)], recipe.vocabulary_sums(logp, old))[0]

    return jax.value_and_grad(loss)(logits)


@pytest.mark.parametrize("lengths", [[4, 1, 0, 3], [0] * 4], ids=["ragged", "empty"])
@pytest.mark.parametrize(("options", "weight"), VARIANTS.values(), ids=VARIANTS)
def test_the_loss_and_its_gradient_follow_the_formula(options, weight, lengths):
    """The gradient of log p(v) in the logits is v's unit vector less p."""
    rng, mask = np.random.default_rng(0), np.arange(4) < np.array(lengths)[:, None]
    logp, old = log_softmax(rng.normal(0, 1.2, (2, 4, 4, 7)), -1)
    ids, advantages = rng.integers(7, size=(4, 4)), np.array([[1.5], [-0.5], [2], [-1]])
    coefficients = (np.eye(7)[ids] - np.exp(old)) * weight(np.exp(logp - old))
    coefficients *= (-advantages * mask / max(mask.sum(), 1))[..., None]
    loss, gradient = loss_and_gradient(recipes.score_centering(**options), logp, old, ids, advantages, mask)
    assert loss == pytest.approx((coefficients * logp).sum(), rel=1e-4)
    np.testing.assert_allclose(gradient, coefficients - np.exp(logp) * coefficients.sum(-1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_constant_advantage_moves_nothing_on_average(variant):
    """The ten tokens are in the sampler's own proportions. The last word is one that neither policy can write."""
    logits, old = (np.tile([*np.log(x), -np.inf], (1, 10, 1)) for x in ([0.65, 0.25, 0.1], [0.1, 0.7, 0.2]))
    recipe, ids = recipes.score_centering(**VARIANTS[variant][0]), np.repeat([[0, 1, 2]], [1, 7, 2], -1)
    loss, gradient = loss_and_gradient(recipe, logits, old, ids, np.ones((1, 1)), ids >= 0)
    assert np.abs(gradient).max() > 1e-3 and np.abs(gradient.sum(1)).max() < 1e-6 and abs(loss) < 1e-6


def test_the_trainer_centres_on_the_stale_sampler(monkeypatch):
    """With weights of 1, the loss is -A (log p(y) - sum of q log p). Here the logits come in several chunks."""
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", 2000)
    network, recipe = dense.small_network(layers=1), recipes.score_centering(**VARIANTS["plain"][0])
    case, stale = dense_online.case_of(network, recipe), network.init(7)
    batch, temperature = case.rollout.sequences, dense_online.TEMPERATURE
    rollout = case.rollout.replace(logprobs=dense.scores(network, stale, batch, temperature)[0])
    case = case._replace(state=case.state._replace(past=jax.tree.map(lambda x: x[None], stale)), rollout=rollout)
    advantages = recipe.advantages(rollout, (), None).advantages

    def loss(params):
        logp, old = (dense.distributions(network.bind(x), *batch[:2], temperature) for x in (params, stale))
        scores = ((np.eye(dense.VOCABULARY)[batch.tokens] - jnp.exp(old)) * logp).sum(-1)
        return -(advantages * scores * batch.mask).sum() / batch.mask.sum()

    (found,) = dense_online.found(Updater(network, microbatches=2, staleness=1), [case])
    dense.assert_close(
        (found["metrics"]["loss"], found["descent"][0]), jax.jit(jax.value_and_grad(loss))(case.state.params)
    )


def test_a_model_with_no_cache_runs_beside_its_old_self():
    """Each is a table of bigrams."""
    tables, batch = np.random.default_rng(0).normal(size=(2, 13, 13)).astype(np.float32), dense.ragged_batch()
    model, old = (Uncached(lambda tokens, table=table: jnp.asarray(table)[tokens]) for table in tables)
    both = logprobs.with_old_policy(model, old, 0.5, lambda logp, old_logp: (jnp.exp(old_logp) * logp).sum(-1))
    *_, found = jax.jit(lambda batch: logprobs.token_outputs(*both, batch))(batch)
    logp, old_logp = log_softmax(tables / 0.5, -1)
    expected = (np.exp(old_logp) * logp).sum(-1)[batch.tokens[..., :-1]] * batch.mask[..., 1:]
    np.testing.assert_allclose(found[..., 1:], expected, rtol=1e-5)
