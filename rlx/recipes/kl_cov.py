from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import NonNegativeFloat

from rlx.kernels import token_ratio
from rlx.online.parts import LossTerm, Metrics, Tokens
from rlx.online.recipe import Recipe
from rlx.recipes.clip_cov import CovShare, covariances, pick_highest
from rlx.recipes.declare import ONE_UPDATE, SEVERAL_UPDATES, Ddof, idle_at_zero, published
from rlx.recipes.parts import GroupZScore

# The penalty's slope jumps at 0. Before a token has moved, float32 rounding would decide which way it pushes.
_ROUNDING = 1e-4


@published("kl-cov")
def kl_cov(
    cov_share: Annotated[CovShare, ONE_UPDATE, idle_at_zero("cov_coef")] = 2e-3,
    cov_coef: Annotated[NonNegativeFloat, "The weight of the penalty on the picked tokens.", ONE_UPDATE] = 1.0,
    ddof: Ddof = 0,
) -> Recipe:
    """KL-Cov (arXiv:2505.22617): keeps the entropy up by holding back the few tokens that would lower it the most.

        cov_it = (A_i - mean A) (log pi(y_it) - mean log pi),   A_i = z(r)_i
        J = mean over all tokens of rho_it A_i - cov_coef M_it |log rho_it|

    The means in cov are over the minibatch's tokens, and M is 1 for the `cov_share` of them with the highest cov.
    Nothing is clipped, and no reference is kept. The defaults are those of verl's recipe for Qwen2.5-7B.
    """
    return Recipe(GroupZScore(ddof), HoldCovariant(cov_share, cov_coef), weighting="token", defaults=SEVERAL_UPDATES)


class HoldCovariant(LossTerm):
    share: float
    coefficient: float

    compares_completions = True

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        cov, moved = covariances(tokens), jnp.abs(tokens.logp - tokens.old_logp)
        picked = pick_highest(cov, tokens.mask, self.share * tokens.mask.sum())
        penalty = self.coefficient * jnp.where(picked & (moved > _ROUNDING), moved, 0)
        ratio = token_ratio(tokens.logp, tokens.old_logp, tokens.mask)
        return penalty - ratio * tokens.advantages, {"cov/mean": cov, "cov/picked_ratio": picked}
