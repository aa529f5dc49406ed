from typing import Annotated, Any

from flax import struct

from rlx.kernels import decoupled_normalize, group_normalize
from rlx.online.parts import Estimate, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import extends, published
from rlx.recipes.grpo import grpo
from rlx.recipes.parts import WithinGroups
from rlx.rollout.rollout import Rollout


@published("gdpo", task="route", audit=lambda totals, rewards, weights: decoupled_normalize(rewards, weights))
@extends(grpo, without=["supervision", "reset_reference_every"])
def gdpo(batch_step: Annotated[bool, "Z-score the summed advantages over the batch."] = True, **options: Any) -> Recipe:
    """GDPO (arXiv:2601.05242): GRPO for several rewards, each z-scored in its group before they are added.

        A = z over the batch of sum_k w_k z_group(r_k), in GRPO's objective

    Summing first would give different combinations of rewards one advantage. The weights are `--reward-weights`.
    The outer z-score, the batch step, keeps the size of A from growing with the number of rewards.
    """
    return grpo(**options).replace(advantages=Decoupled(batch_step, options["ddof"]))


class Decoupled(WithinGroups):
    batch_step: bool = struct.field(pytree_node=False, default=True)
    ddof: int = struct.field(pytree_node=False, default=0)

    scales_each_reward = True

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        weights = rollout.reward_weights[0]
        if self.batch_step:
            return Estimate(decoupled_normalize(rollout.rewards, weights, ddof=self.ddof)[..., None])
        return Estimate((weights @ group_normalize(rollout.rewards.swapaxes(1, 2), ddof=self.ddof))[..., None])
