from collections.abc import Iterator
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx.online.advice import ResolvedRun
from rlx.online.off_policy import Correction
from rlx.online.parts import LossTerm, Metrics, Tokens
from rlx.online.recipe import Recipe
from rlx.recipes.declare import ONE_UPDATE, SEVERAL_UPDATES, Ddof, Share, published
from rlx.recipes.parts import GroupZScore


@published("score-centering")
def score_centering(
    min_weight: Annotated[Share, "The smallest importance weight that is left as it is.", ONE_UPDATE] = 0.5,
    max_weight: Annotated[float, Field(ge=1), "The largest importance weight that is left as it is.", ONE_UPDATE] = 5.0,
    mask_outside: Annotated[bool, "Set any other weight to 0, rather than to the nearer bound.", ONE_UPDATE] = True,
    ddof: Ddof = 0,
) -> Recipe:
    """Score centering (arXiv:2609.20807): subtracts the score that the sampler expects, so that no drift is left.

        w(v) = pi(v) / pi_old(v), masked or clipped outside [min_weight, max_weight], with no gradient
        J = mean over all tokens of z(r)_i [w(y_it) log pi(y_it) - sum over v of pi_old(v) w(v) log pi(v)]

    Without the sum, an advantage that does not depend on the token still moves the policy, once a weight is masked or
    clipped. The sum is over the whole vocabulary, which is the authors' exact form. The defaults are those of TRL's
    `AsyncGRPOTrainer`, whose bounds are the authors' for masked weights.
    """
    surrogate = CenteredScore(Correction(min_weight, max_weight, mask_outside, by_sequence=False))
    return Recipe(GroupZScore(ddof), surrogate, weighting="token", defaults=SEVERAL_UPDATES)


class CenteredScore(LossTerm):
    weigh: Correction

    needs = {"vocabulary"}

    def over_vocabulary(self, logp: jax.Array, old_logp: jax.Array) -> jax.Array:
        is_possible = old_logp > -jnp.inf
        weights, _ = self.weigh(jax.lax.stop_gradient(logp), old_logp, is_possible)
        return jnp.exp(old_logp) * weights * jnp.where(is_possible, logp, 0)

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        weights, metrics = self.weigh(jax.lax.stop_gradient(tokens.logp), tokens.old_logp, tokens.mask)
        centered = weights * tokens.logp - tokens.vocabulary_sum
        return -tokens.advantages * centered, {"centering/outside_ratio": metrics["correction/outside_ratio"]}

    def option_warnings(self, run: ResolvedRun) -> Iterator[str]:
        if run["correction"] != "none":
            yield "score centering leaves the drift that --correction's own weights cause: give --correction none"
        if run["top_p"] < 1:
            yield "score centering sums over tokens that --top-p never draws, which leaves a drift: give --top-p 1"
