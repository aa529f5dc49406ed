from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import PositiveFloat

from rlx.kernels import token_ratio
from rlx.online.parts import LossTerm, Metrics, Tokens
from rlx.online.recipe import Recipe
from rlx.recipes.declare import ONE_UPDATE, SEVERAL_UPDATES, Ddof, published
from rlx.recipes.parts import GroupZScore


@published("sapo")
def sapo(
    tau_pos: Annotated[PositiveFloat, "The gate's steepness for a positive advantage.", ONE_UPDATE] = 1.0,
    tau_neg: Annotated[PositiveFloat, "The gate's steepness for any other advantage.", ONE_UPDATE] = 1.05,
    ddof: Ddof = 0,
) -> Recipe:
    """SAPO (arXiv:2511.20347): a smooth gate in place of the clip, under which the gradient fades as the ratio moves.

        J = mean_i mean_t (4 / tau) sigmoid(tau (rho_it - 1)) A_i,   A_i = z(r)_i

    tau is `tau_pos` where A_i is positive, and otherwise `tau_neg`.
    """
    return Recipe(GroupZScore(ddof), SoftGate(tau_pos, tau_neg), weighting="sequence", defaults=SEVERAL_UPDATES)


class SoftGate(LossTerm):
    tau_pos: float
    tau_neg: float

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        ratio = token_ratio(tokens.logp, tokens.old_logp, tokens.mask)
        tau = jnp.where(tokens.advantages > 0, self.tau_pos, self.tau_neg)
        return -4 / tau * jax.nn.sigmoid(tau * (ratio - 1)) * tokens.advantages, {}
