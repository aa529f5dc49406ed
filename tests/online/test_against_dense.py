"""The loss, the gradient and every metric of each recipe's update are those of the dense computation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx import recipes
from rlx.recipes.declare import PUBLISHED
from tests import dense, dense_online

pytestmark = pytest.mark.slow

NETWORK = dense.small_network(layers=1)  # Deeper ones are in tests/models and tests/parallel, with fewer recipes.

# Options that switch on the rest of a recipe, its microbatches, and the members of its sweep. Of the 24 rows in groups
# of three, a block then holds all, whole groups, or parts of one.
SETTINGS = {
    "reinforce": ({"kl_coef": 0.1}, 5, 1),
    "rloo": ({}, 24, 1),
    "ppo": ({"entropy_coef": 0.1, "kl_horizon": 100.0}, 3, 1),
    "grpo": ({}, 4, 2),
    "dr-grpo": ({}, 12, 2),
    "dapo": ({}, 2, 2),
    "gspo": ({}, 3, 1),
    "vapo": ({}, 2, 1),
    "gdpo": ({}, 1, 2),
    "cispo": ({"max_weight": 1.02}, 6, 1),
    "clip-cov": ({"cov_share": 0.1, "cov_low": 0.1}, 3, 1),
    "kl-cov": ({"cov_share": 0.1}, 3, 1),
    "maxrl": ({}, 5, 1),
    "dppo": ({"delta": 0.002}, 2, 1),
    "score-centering": ({"min_weight": 0.98, "max_weight": 1.02, "mask_outside": False}, 3, 2),
    "distill": ({"reward_coef": 0.5}, 4, 1),
    "ppo-hsc": ({"library_prompts": 8, "library_size": 2}, 2, 1),
    "hcapo": ({}, 3, 1),
}


def compare(recipe, microbatches, members):
    updater = dense_online.updater_of(NETWORK, recipe, microbatches)
    cases = [dense_online.case_of(NETWORK, recipe, seed) for seed in range(members)]
    for case, found in zip(cases, dense_online.found(updater, cases), strict=True):
        expected = dense_online.expected(updater, case)
        assert all(np.abs(x).max() > 1e-4 for x in jax.tree.leaves(expected["descent"]))
        dense.assert_close(found, expected, 5e-4)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_recipe(name):
    options, microbatches, members = SETTINGS.get(name, ({}, 1, 1))
    compare(PUBLISHED[name](**options), microbatches, members)


class AboveTheMedian(recipes.LossTerm):
    def __call__(self, tokens):
        median = jnp.nanquantile(jnp.where(tokens.mask, tokens.logp, jnp.nan), 0.5)
        return jnp.maximum(tokens.logp - median, 0) ** 2, {"median": median}


WITH_A_QUANTILE = recipes.dr_grpo().replace(penalties=(AboveTheMedian(),))


@pytest.mark.parametrize("microbatches", [1, 8])
def test_a_loss_term_takes_a_quantile_over_the_whole_minibatch(microbatches):
    """The sampler's log-probabilities are a little off here, and must not stand in for those of other blocks."""
    compare(WITH_A_QUANTILE, microbatches, 1)


def test_a_single_update_with_a_critic_and_an_entropy_bonus():
    """Its loss's slope is taken at the rollout's own log-probabilities, entropies and values."""
    compare(recipes.ppo(entropy_coef=0.1).replace(defaults=None), 4, 2)


def test_process_supervision_whose_last_tokens_have_no_advantage():
    compare(recipes.grpo(kl_coef=0, supervision="process"), 8, 1)
