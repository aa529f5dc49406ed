from collections.abc import Iterator
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx.kernels import token_ratio
from rlx.online.advice import ResolvedRun
from rlx.online.parts import Metrics, Tokens
from rlx.online.recipe import Recipe
from rlx.recipes.declare import SEVERAL_UPDATES, ClipHigh, ClipLow, Ddof, published
from rlx.recipes.parts import Clipped, GroupZScore
from rlx.rollout.rollout import masked_mean

CovShare = Annotated[
    float, Field(gt=0, le=1), "The share of a minibatch's tokens to pick, rounded down but at least 1."
]


@published("clip-cov")
def clip_cov(
    cov_share: CovShare = 2e-4,
    cov_low: Annotated[float, "Only a token whose covariance is above this can be picked."] = 1.0,
    cov_high: Annotated[float, "Only a token whose covariance is below this can be picked."] = 5.0,
    clip_low: ClipLow = 1.0,
    clip_high: ClipHigh = 1.0,
    ddof: Ddof = 0,
) -> Recipe:
    """Clip-Cov (arXiv:2505.22617): keeps the entropy up by dropping a few of the tokens that would lower it the most.

        cov_it = (A_i - mean A) (log pi(y_it) - mean log pi),   A_i = z(r)_i
        J = mean over all tokens of M_it min(rho_it A_i, clip(rho_it, 1 - clip_low, 1 + clip_high) A_i)

    The means in cov are over the minibatch's tokens. M is 0 for `cov_share` of those tokens, which are drawn at random
    from the unclipped ones with cov_low < cov_it < cov_high. The defaults are those of verl's recipe for Qwen2.5-7B.
    """
    surrogate = DropCovariant(token_ratio, clip_low, clip_high, cov_share, cov_low, cov_high)
    return Recipe(GroupZScore(ddof), surrogate, weighting="token", defaults=SEVERAL_UPDATES)


class DropCovariant(Clipped):
    share: float
    cov_low: float
    cov_high: float

    compares_completions = True

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        (loss, clipped), cov = super().__call__(tokens), covariances(tokens)
        eligible = tokens.mask & ~clipped["clip_ratio/region_mean"] & (self.cov_low < cov) & (cov < self.cov_high)
        picked = pick_highest(jax.random.uniform(tokens.key, cov.shape), eligible, self.share * tokens.mask.sum())
        return jnp.where(picked, 0, loss), {**clipped, "cov/mean": cov, "cov/picked_ratio": picked}

    def option_warnings(self, run: ResolvedRun) -> Iterator[str]:
        if self.cov_low >= self.cov_high:
            yield "no token can be dropped unless --cov-low is below --cov-high"


def covariances(tokens: Tokens) -> jax.Array:
    """Return each token's term `[B, G, T]` in the minibatch's covariance of advantages and log-probabilities."""
    advantages, logp, mask = tokens.advantages, jax.lax.stop_gradient(tokens.logp), tokens.mask
    return (advantages - masked_mean(advantages, mask)) * (logp - masked_mean(logp, mask))


def pick_highest(scores: jax.Array, eligible: jax.Array, count: jax.Array) -> jax.Array:
    """Mark the eligible tokens with the highest scores: `count` rounded down, but at least 1. Ties go to the first."""
    order = jnp.argsort(jnp.where(eligible, -scores, jnp.inf), axis=None)
    is_early = jnp.arange(1, scores.size + 1) <= jnp.maximum(count, 1)
    return eligible & jnp.zeros_like(is_early).at[order].set(is_early).reshape(scores.shape)
