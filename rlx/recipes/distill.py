from collections.abc import Iterable
from typing import Annotated, Any

import jax.numpy as jnp
from pydantic import NonNegativeFloat

from rlx.kernels import kl_estimate, token_ratio
from rlx.online.advice import ResolvedRun
from rlx.online.parts import Estimate, Estimator, Models
from rlx.online.recipe import Recipe
from rlx.recipes.declare import ClipHigh, ClipLow, published
from rlx.recipes.parts import Clipped, GroupZScore
from rlx.rewards.options import COMPOSING
from rlx.rollout.rollout import Rollout, masked_mean


@published("distill")
def distill(
    reward_coef: Annotated[NonNegativeFloat, "The weight of the reward's z-score. At 0 rewards are only logged."] = 0.0,
    clip_low: ClipLow = 0.2,
    clip_high: ClipHigh = 0.2,
) -> Recipe:
    """On-policy distillation (arXiv:2306.13649): the student samples, and a teacher grades every token.

        A_it = log pi_teacher(y_it) - log pi_old(y_it) + reward_coef z(r)_i
        J = mean over all tokens of min(rho_it A_it, clip(rho_it, 1 - clip_low, 1 + clip_high) A_it)

    With no reward, the gradient is in expectation that of KL(student || teacher) at each place that the student has
    reached. A token is not charged for the places to which it leads. Both models are read at the sampling temperature.
    """
    advantages = TeacherGap(GroupZScore() if reward_coef else None, reward_coef)
    return Recipe(advantages, Clipped(token_ratio, clip_low, clip_high), weighting="token")


class TeacherGap(Estimator):
    """The estimator of distillation, to which `reward_coef` times the advantages of `rewarded` are added."""

    rewarded: GroupZScore | None
    reward_coef: float

    needs = {"teacher"}

    @property
    def smallest_group(self) -> int:
        return 1 if self.rewarded is None else 2

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        assert rollout.teacher_logprobs is not None
        kl = jnp.where(rollout.mask, kl_estimate(rollout.logprobs, rollout.teacher_logprobs, "k1"), 0)
        earned = 0 if self.rewarded is None else self.rewarded(rollout, state, models).advantages
        return Estimate(self.reward_coef * earned - kl, metrics={"teacher_kl": masked_mean(kl, rollout.mask)})

    def option_warnings(self, run: ResolvedRun) -> Iterable[str]:
        unused = COMPOSING if self.rewarded is None else ()
        return run.idle_warnings("to training unless --reward-coef is above 0", *unused)
