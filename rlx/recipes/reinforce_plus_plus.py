from typing import Annotated, Any

import jax.numpy as jnp
from flax import struct

from rlx.kernels import token_ratio
from rlx.online.parts import Estimate, Estimator, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import SEVERAL_UPDATES, ClipHigh, ClipLow, KLCoef, published
from rlx.recipes.parts import Clipped, KLReward, reward_to_go, whiten
from rlx.rollout.rollout import Rollout


@published("reinforce++")
def reinforce_plus_plus(
    kl_coef: KLCoef = 0.001,
    clip_low: ClipLow = 0.2,
    clip_high: ClipHigh = 0.2,
    group_baseline: Annotated[bool, "Subtract the group's mean reward before the z-score."] = False,
) -> Recipe:
    """REINFORCE++ (arXiv:2501.03262): PPO's clip with no critic, on returns z-scored over the whole batch.

        A_it = z over the batch's tokens of (r_i - kl_coef sum_{u >= t} k1_iu)
        J = mean_i mean_t min(rho_it A_it, clip(rho_it, 1 - clip_low, 1 + clip_high) A_it)

    With `group_baseline` this is REINFORCE++-baseline, but the KL stays in the reward.
    """
    return Recipe(
        shaping=(KLReward(kl_coef),) if kl_coef else (),
        advantages=BatchZScore(group_baseline),
        surrogate=Clipped(token_ratio, clip_low, clip_high),
        weighting="sequence",
        defaults=SEVERAL_UPDATES,
    )


class BatchZScore(Estimator):
    group_baseline: bool = struct.field(pytree_node=False)

    @property
    def smallest_group(self) -> int:
        return 2 if self.group_baseline else 1

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        returns = reward_to_go(rollout.rewards_by_token)
        if self.group_baseline:
            returns -= jnp.nanmean(rollout.total_reward, -1)[:, None, None]
        return Estimate(whiten(returns, rollout.scored_mask))
