from typing import Any

from rlx import kernels
from rlx.online.parts import Estimate, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import KLCoef, published
from rlx.recipes.parts import KLReward, ScoreFunction, WithinGroups
from rlx.rollout.rollout import Rollout


@published("rloo")
def rloo(kl_coef: KLCoef = 0.03) -> Recipe:
    """RLOO (arXiv:2402.14740): REINFORCE whose baseline is the other answers to the same prompt.

        R_i = r_i - kl_coef sum_t k1_it
        J = mean_i (R_i - mean_{j != i} R_j) sum_t log pi(y_it)

    The default `kl_coef` is the paper's for summaries. There is no ratio, so more than one update a rollout is biased.
    """
    return Recipe(
        shaping=(KLReward(kl_coef),) if kl_coef else (),
        advantages=LeaveOneOut(),
        surrogate=ScoreFunction(),
        weighting="sum",
    )


class LeaveOneOut(WithinGroups):
    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        return Estimate(kernels.leave_one_out(rollout.total_reward)[..., None])
