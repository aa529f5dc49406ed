"""Parts that several papers share."""

from collections.abc import Callable
from typing import Any

import jax
from flax import struct

from rlx import kernels
from rlx.online.recipe import Estimate, Estimator, LossTerm, Metrics, Models, Tokens
from rlx.online.rollout import Rollout


class GroupZScore(Estimator):
    """A completion's reward, less its group's mean, over its group's standard deviation."""

    ddof: int = struct.field(pytree_node=False, default=0)

    @property
    def smallest_group(self) -> int:
        return 2

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        return Estimate(kernels.group_normalize(rollout.total_reward, ddof=self.ddof)[..., None])


class Clipped(LossTerm):
    """PPO's pessimistic surrogate, on `kernels.token_ratio` or `kernels.sequence_ratio`."""

    ratio: Callable[..., jax.Array] = struct.field(pytree_node=False)
    low: float
    high: float

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        ratio = self.ratio(tokens.logp, tokens.old_logp, tokens.mask).reshape(*tokens.mask.shape[:-1], -1)
        below = (ratio < 1 - self.low) & (tokens.advantages < 0)
        above = (ratio > 1 + self.high) & (tokens.advantages > 0)
        clipped = {
            "clip_ratio/low_mean": below,
            "clip_ratio/high_mean": above,
            "clip_ratio/region_mean": below | above,
        }
        return kernels.clipped_loss(ratio, tokens.advantages, low=self.low, high=self.high), clipped


class KLPenalty(LossTerm):
    """`coefficient` times an estimate of the KL divergence from the reference, at each token."""

    coefficient: float
    kind: str = struct.field(pytree_node=False, default="k3")

    @property
    def needs_reference(self) -> bool:
        return True

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        assert tokens.ref_logp is not None
        kl = kernels.kl_estimate(tokens.logp, tokens.ref_logp, self.kind)
        return self.coefficient * kl, {"kl": kl}
