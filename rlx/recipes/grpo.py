from collections.abc import Iterable
from typing import Annotated, Any, Literal

from flax import struct

from rlx.config.schema import Count, Idle
from rlx.kernels import group_normalize, token_ratio
from rlx.online.advice import ResolvedRun
from rlx.online.parts import Estimate, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import ClipHigh, ClipLow, Ddof, KLCoef, published
from rlx.recipes.parts import Clipped, GroupZScore, KLPenalty, WithinGroups, reward_to_go
from rlx.rewards.options import COMPOSING
from rlx.rollout.rollout import Rollout

_ALWAYS_RESET = Idle(
    lambda run: run.is_on_policy and run["reset_reference_every"] == 1,
    "while the reference is the policy itself: give --reset-reference-every above 1",
)
_NEVER_RESET = Idle(lambda run: run["reset_reference_every"] >= run["steps"], "unless it is below --steps")


@published("grpo", audit=lambda totals, rewards, weights: group_normalize(totals))
def grpo(
    kl_coef: Annotated[KLCoef, _ALWAYS_RESET] = 0.04,
    clip_low: ClipLow = 0.2,
    clip_high: ClipHigh = 0.2,
    ddof: Ddof = 0,
    supervision: Annotated[Literal["outcome", "process"], "Reward a whole answer, or each of its steps."] = "outcome",
    reset_reference_every: Annotated[Count, "Steps between resets of the reference. 0 for never.", _NEVER_RESET] = 0,
) -> Recipe:
    """GRPO (arXiv:2402.03300): PPO whose baseline is the other answers to the same prompt.

        A_i = (r_i - mean r) / std r
        J = mean_i mean_t [min(rho_it A_i, clip(rho_it, 1 - clip_low, 1 + clip_high) A_i) - kl_coef k3_it]

    The paper states neither the clip range nor which standard deviation it takes. The clip acts only with several
    updates a rollout, since the first has every ratio at 1. Process supervision z-scores all of a group's step
    rewards together, and gives each token the sum of those still to come. A reset copies the policy into the
    reference, as the paper's iterative form does.
    """
    return Recipe(
        advantages=GroupZScore(ddof) if supervision == "outcome" else StepZScore(ddof),
        surrogate=Clipped(token_ratio, clip_low, clip_high),
        weighting="sequence",
        penalties=(KLPenalty(kl_coef),) if kl_coef else (),
        reset_reference_every=reset_reference_every or None,
    )


class StepZScore(WithinGroups):
    """The estimator of process supervision. The ordinary rewards are only logged."""

    ddof: int = struct.field(pytree_node=False, default=0)

    needs = {"step rewards"}

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        assert rollout.step_rewards is not None
        scores = group_normalize(rollout.step_rewards.reshape(len(rollout.mask), -1), ddof=self.ddof)
        return Estimate(reward_to_go(scores.reshape(rollout.mask.shape)))

    def option_warnings(self, run: ResolvedRun) -> Iterable[str]:
        reason = "to training unless --supervision is outcome"
        return run.idle_warnings(reason, *COMPOSING)
