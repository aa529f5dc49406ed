from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import PositiveFloat

from rlx.config.schema import Idle
from rlx.kernels import token_ratio
from rlx.online.parts import LossTerm, Metrics, Tokens
from rlx.online.recipe import Recipe
from rlx.recipes.declare import ONE_UPDATE, SEVERAL_UPDATES, Ddof, published
from rlx.recipes.parts import GroupZScore

_NEVER_CAPS = Idle(lambda run: run.is_on_policy and run["max_weight"] >= 1, ONE_UPDATE.reason)


@published("cispo")
def cispo(
    max_weight: Annotated[PositiveFloat, "The cap on a token's importance weight.", _NEVER_CAPS] = 5.0, ddof: Ddof = 0
) -> Recipe:
    """CISPO (arXiv:2506.13585): caps a token's importance weight, so that no token loses its gradient to a clip.

        J = mean over all tokens of stop_gradient(min(rho_it, max_weight)) z(r)_i log pi(y_it)

    The cap of 5, with no lower bound, is TRL's.
    """
    return Recipe(GroupZScore(ddof), CappedWeight(max_weight), weighting="token", defaults=SEVERAL_UPDATES)


class CappedWeight(LossTerm):
    cap: float

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        ratio = jax.lax.stop_gradient(token_ratio(tokens.logp, tokens.old_logp, tokens.mask))
        return -jnp.minimum(ratio, self.cap) * tokens.advantages * tokens.logp, {"cispo_clip_ratio": ratio > self.cap}
