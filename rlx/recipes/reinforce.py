from typing import Annotated, Any

import jax.numpy as jnp
from flax import struct

from rlx import kernels
from rlx.online.parts import Estimate, Estimator, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import KLCoef, published
from rlx.recipes.parts import KLReward, ScoreFunction
from rlx.rollout.rollout import Rollout


@published("reinforce")
def reinforce(
    baseline: Annotated[bool, "Subtract the baseline b. Without it, b is 0."] = True, kl_coef: KLCoef = 0.0
) -> Recipe:
    """REINFORCE (Williams, 1992): raise each completion's log-probability in proportion to its reward.

        R_i = r_i - kl_coef sum_t k1_it
        J = mean_i (R_i - b) sum_t log pi(y_it)

    The baseline b is the mean R of the batch's other completions, whatever their prompts. It lowers the
    variance and adds no bias. There is no ratio, so more than one update a rollout is biased.
    """
    return Recipe(
        shaping=(KLReward(kl_coef),) if kl_coef else (),
        advantages=WholeReturn(baseline),
        surrogate=ScoreFunction(),
        weighting="sum",
    )


class WholeReturn(Estimator):
    baseline: bool = struct.field(pytree_node=False)

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        rewards = rollout.total_reward.reshape(-1)
        advantages = kernels.leave_one_out(rewards) if self.baseline else jnp.nan_to_num(rewards)
        return Estimate(advantages.reshape(*rollout.total_reward.shape, 1))
