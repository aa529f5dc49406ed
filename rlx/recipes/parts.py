"""The estimators, shaping and loss terms that several papers share."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from rlx import kernels
from rlx.online.advice import RecentSteps, ResolvedRun
from rlx.online.parts import Estimate, Estimator, LossTerm, Metrics, Models, Shaped, Shaping, Tokens
from rlx.rollout.rollout import Rollout, masked_mean

_LOW_LAMBDA = 0.1
# A rollout's first update is never clipped, nor is a token with no advantage, so the share stays well below 1.
_MAX_CLIPPED = 0.6


class WithinGroups(Estimator):
    """The base of estimators that compare a prompt's completions with each other, and so need groups of 2 or more."""

    smallest_group = 2


class GroupZScore(WithinGroups):
    """The estimator that gives each completion its reward less its group's mean.

    Attributes:
        ddof: a group's variance divides by its size less this.
        scale: whether to divide by the group's standard deviation too.
    """

    ddof: int = struct.field(pytree_node=False, default=0)
    scale: bool = struct.field(pytree_node=False, default=True)

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        return Estimate(kernels.group_normalize(rollout.total_reward, ddof=self.ddof, scale=self.scale)[..., None])

    def option_warnings(self, run: ResolvedRun) -> Iterator[str]:
        if type(self) is GroupZScore and self.scale:
            yield from lone_weight_warnings(run, "z-scored")


class GAE(Estimator):
    """Generalised advantage estimation over tokens, from a critic's values.

    Attributes:
        gamma: the discount for each later token.
        lam: lambda. At 0 an advantage rests on the critic, and at 1 on the whole return.
        alpha: if given, a completion of n tokens takes 1 - 1 / (alpha n), but at least 0, in place of `lam`.
        critic_lam: if given, the critic's targets take this lambda, and not the policy's.
        whiten: whether to z-score the advantages over the rollout. The critic's targets are formed before that.
    """

    gamma: float = 1.0
    lam: float = 0.95
    alpha: float | None = None
    critic_lam: float | None = None
    whiten: bool = struct.field(pytree_node=False, default=True)

    needs = {"values"}

    def __call__(self, rollout: Rollout, state: Any, models: Models) -> Estimate:
        assert rollout.values is not None
        inputs = (rollout.rewards_by_token, rollout.values, rollout.scored_mask)
        lam = self.lam if self.alpha is None else jnp.maximum(1 - 1 / (self.alpha * rollout.lengths), 0)
        advantages, returns = kernels.gae(*inputs, gamma=self.gamma, lam=lam)
        if self.critic_lam is not None:
            _, returns = kernels.gae(*inputs, gamma=self.gamma, lam=self.critic_lam)
        advantages = whiten(advantages, rollout.scored_mask) if self.whiten else advantages
        metrics = {} if self.alpha is None else {"gae/lambda": masked_mean(jnp.asarray(lam), rollout.lengths > 0)}
        return Estimate(advantages, metrics=metrics, returns=returns)

    def option_warnings(self, run: ResolvedRun) -> Iterator[str]:
        limit = run["max_new_tokens"]
        if self.alpha is None or self.alpha * limit > 1:
            return
        if "lam_alpha" in run.options:  # It misleads at its default too.
            yield (
                f"--lam-alpha does nothing on completions of {limit} tokens or fewer, which all get a lambda of 0. "
                f"Give --lam-alpha {20 / limit:.3g} for 0.95 at that length, or --lam-alpha 0 for the fixed --lam"
            )
        else:
            yield f"every completion is so short that its lambda is 0: GAE(alpha={20 / limit:.3g}) gives up to 0.95"

    def metric_warnings(self, run: ResolvedRun, recent: RecentSteps) -> Iterator[str]:
        has_warned = any(self.option_warnings(run))
        if recent.always("gae/lambda", high=_LOW_LAMBDA) and "lam_alpha" in run.options and not has_warned:
            alpha = 20 / max(recent.mean("completions/mean_length"), 1)
            yield recent.warning(
                "the completions are so short that their lambda is 0 or nearly so, and advantages rest on the critic "
                "alone",
                f"--lam-alpha {alpha:.2f} for 0.95 at their mean length, or --lam-alpha 0 for the fixed --lam",
            )


class KLReward(Shaping):
    """The KL penalty as a part of the reward: each token pays beta (log pi - log pi_ref).

    Attributes:
        coefficient: the first value of beta.
        target: a KL divergence, in nats a completion. If given, each rollout multiplies beta by
            1 + clip(KL / target - 1, -0.2, 0.2) * completions / horizon (arXiv:1909.08593).
        horizon: the completions over which beta changes by a fifth at most.
    """

    coefficient: float
    target: float | None = None
    horizon: float = 10_000

    needs = {"reference"}

    def init(self) -> jax.Array:
        return jnp.float32(self.coefficient)

    def __call__(self, rollout: Rollout, beta: jax.Array) -> Shaped:
        assert rollout.ref_logprobs is not None
        kl = jnp.where(rollout.mask, kernels.kl_estimate(rollout.logprobs, rollout.ref_logprobs, "k1"), 0)
        shaped = rollout.with_token_rewards(-beta * kl)
        metrics = {"kl": masked_mean(kl, rollout.mask), "kl_coef": beta}
        if self.target is not None:
            sampled = rollout.mask.any(-1)
            error = jnp.clip(masked_mean(kl.sum(-1), sampled) / self.target - 1, -0.2, 0.2)
            beta *= 1 + error * jnp.minimum(sampled.sum() / self.horizon, 1)
        return Shaped(shaped, beta, metrics)


class ScoreFunction(LossTerm):
    """The plain policy gradient, -A log pi. With no ratio, it is unbiased only for the first update from a rollout."""

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        return -tokens.advantages * tokens.logp, {}


class Clipped(LossTerm):
    """The clipped surrogate, -min(ratio A, clip(ratio, 1 - low, 1 + high) A).

    Attributes:
        ratio: `kernels.token_ratio`, `kernels.sequence_ratio`, or another function of `(logp, old_logp, mask)`.
        low: the ratio is clipped below at 1 minus this.
        high: the ratio is clipped above at 1 plus this.
    """

    ratio: Callable[..., jax.Array] = struct.field(pytree_node=False)
    low: float
    high: float

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        ratio = self.ratio(tokens.logp, tokens.old_logp, tokens.mask).reshape(*tokens.mask.shape[:-1], -1)
        below = (ratio < 1 - self.low) & (tokens.advantages < 0)
        above = (ratio > 1 + self.high) & (tokens.advantages > 0)
        return kernels.clipped_loss(ratio, tokens.advantages, low=self.low, high=self.high), clip_metrics(below, above)

    def metric_warnings(self, run: ResolvedRun, recent: RecentSteps) -> Iterator[str]:
        if recent.always("clip_ratio/region_mean", low=_MAX_CLIPPED):
            yield recent.warning(
                "most tokens are clipped, and give no gradient",
                recent.lower_learning_rate,
                clip_high="a wider --clip-low and --clip-high",
                minibatches="fewer --minibatches",
                epochs="fewer --epochs",
            )


class KLPenalty(LossTerm):
    """The KL penalty as a part of the loss: `coefficient` times each token's k3 estimate of KL(policy || reference)."""

    coefficient: float

    needs = {"reference"}

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        assert tokens.ref_logp is not None
        kl = kernels.kl_estimate(tokens.logp, tokens.ref_logp, "k3")
        return self.coefficient * kl, {"kl": kl}


class EntropyBonus(LossTerm):
    """A loss term that rewards exploration: minus `coefficient` times the policy's entropy at each token."""

    coefficient: float

    needs = {"entropy"}

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, Metrics]:
        assert tokens.entropy is not None
        return -self.coefficient * tokens.entropy, {}


def clip_metrics(below: jax.Array, above: jax.Array) -> Metrics:
    """Name the tokens that have lost their gradient on either side of a trust region."""
    return {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below | above}


def lone_weight_warnings(run: ResolvedRun, scaling: str) -> Iterator[str]:
    """Warn of a weight on a run's only reward, which an estimator's `scaling` undoes."""
    is_alone = not (run["gate"] or any(part.adds_reward for part in run.recipe.shaping))
    first, *others = run["reward_weights"]
    if is_alone and not others and 0 < first != 1:
        reason = f"to training with a single reward, which is {scaling}: it weighs several rewards against each other"
        yield from run.idle_warnings(reason, "reward_weights")


def whiten(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the z-scores over all the unmasked entries, and 0 elsewhere."""
    return kernels.group_normalize(jnp.where(mask, values, jnp.nan).reshape(-1)).reshape(values.shape)


def reward_to_go(rewards: jax.Array) -> jax.Array:
    """Return the sum of each token's reward and of all later ones."""
    return jax.lax.cumsum(rewards, axis=rewards.ndim - 1, reverse=True)
