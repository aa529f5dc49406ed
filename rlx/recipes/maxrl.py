from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from rlx.kernels import group_normalize, token_ratio
from rlx.online.advice import ResolvedRun
from rlx.online.parts import Estimate, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import ClipHigh, ClipLow, published
from rlx.recipes.parts import Clipped, WithinGroups, lone_weight_warnings
from rlx.rollout.rollout import Rollout


@published("maxrl")
def maxrl(clip_low: ClipLow = 0.2, clip_high: ClipHigh = 0.2) -> Recipe:
    """MaxRL (arXiv:2602.02710): divides by a group's mean reward, so that the hardest prompts count the most.

        A_i = (r_i - mean r) / mean |r|, or 0 if every r is 0
        J = mean over all tokens of min(rho_it A_i, clip(rho_it, 1 - clip_low, 1 + clip_high) A_i)

    With rewards of 0 or 1 in groups of G, these advantages estimate the gradient of the sum of pass@k / k over k < G.
    That tends to the log of the pass rate, which is maximum likelihood. The paper's rewards are never negative, and it
    divides by mean r. The absolute value is rlx's, and keeps other rewards' advantages bounded and of the right sign.
    The clip, the mean over tokens and the single update with no KL term are those of the authors' Qwen3 runs.
    """
    return Recipe(RelativeToMean(), Clipped(token_ratio, clip_low, clip_high), weighting="token")


class RelativeToMean(WithinGroups):
    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        size = jnp.nanmean(jnp.abs(rollout.total_reward), -1, keepdims=True)
        return Estimate((group_normalize(rollout.total_reward, scale=False) / jnp.where(size > 0, size, 1))[..., None])

    def option_warnings(self, run: ResolvedRun) -> Iterable[str]:
        return lone_weight_warnings(run, "divided by its mean")
