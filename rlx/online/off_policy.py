"""Learning from rollouts that other weights sampled: the stale weights, the importance weights, and the gap."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from pydantic import Field

from rlx.config.schema import Count, Idle, Options
from rlx.kernels import kl_estimate, token_ratio
from rlx.models.network import Params
from rlx.rollout.rollout import masked_mean

_UNCORRECTED = Idle(lambda run: run["correction"] == "none", "without --correction truncate or mask")


class OffPolicyOptions(Options):
    staleness: Count = 0
    """How many rollouts old the sampler's weights are. From 1, slow rewards and tools overlap the device's work."""
    correction: Literal["none", "truncate", "mask"] = "none"
    """Weigh the surrogate by the trainer's probability over the sampler's. A weight above --correction-cap is cut
    to it (truncate), or set to 0 (mask)."""
    correction_level: Annotated[Literal["token", "sequence"], _UNCORRECTED] = "token"
    """Give each token its own importance weight, or the product of its completion's."""
    correction_cap: Annotated[float, Field(ge=1), _UNCORRECTED] = 3.0
    """The largest importance weight that is left as it is."""
    correction_floor: Annotated[float, Field(ge=0, le=1), _UNCORRECTED] = 0.0
    """The smallest importance weight that is left as it is."""
    routing_replay: bool = False
    """In a mixture of experts, train each token through the experts that the sampler chose for it."""

    def build_correction(self) -> "Correction | None":
        masks, by_sequence = self.correction == "mask", self.correction_level == "sequence"
        correction = Correction(self.correction_floor, self.correction_cap, masks, by_sequence)
        return None if self.correction == "none" else correction


class Correction(struct.PyTreeNode):
    """Importance weights from the sampler to the trainer, which are cut to `[floor, cap]` or masked outside it."""

    floor: float
    cap: float
    masks: bool = struct.field(pytree_node=False)
    by_sequence: bool = struct.field(pytree_node=False)

    def __call__(self, logp: Any, sampler_logp: Any, mask: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Return each token's weight `[B, G, T]`, and metrics of each token."""
        log_ratio = _total(logp - sampler_logp, mask)[..., None] if self.by_sequence else logp - sampler_logp
        ratio = token_ratio(jnp.broadcast_to(log_ratio, mask.shape), jnp.zeros(mask.shape), mask)
        is_outside = (ratio < self.floor) | (ratio > self.cap)
        weights = jnp.where(is_outside, 0, ratio) if self.masks else jnp.clip(ratio, self.floor, self.cap)
        return weights, {"correction/mean_weight": weights, "correction/outside_ratio": is_outside}


def gap_metrics(logp: jax.Array, sampler_logp: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    """Measure how far the trainer's log-probabilities are from the sampler's."""
    gap, has_tokens = jnp.where(mask, jnp.abs(logp - sampler_logp), 0), mask.any(-1)
    shares = jax.nn.softmax(_total(logp - sampler_logp, mask), axis=None, where=has_tokens)
    return {
        "sampling/sampling_logp_difference/mean": masked_mean(gap, mask),
        "sampling/sampling_logp_difference/max": gap.max(),
        "sampling/kl": masked_mean(kl_estimate(sampler_logp, logp, "k3"), mask),
        "sampling/effective_sample_ratio": jnp.where(mask.any(), 1 / (has_tokens.sum() * (shares**2).sum()), 1),
    }


def _total(values: Any, mask: Any) -> jax.Array:
    return jnp.where(mask, values, 0).sum(-1)


# A run with a staleness of K keeps the weights with which each of its last K steps began. They lie in a ring, those of
# step s at s % K, so that a step writes one copy and moves none.


def first_ring(params: Params, staleness: int) -> Params | None:
    """Fill the ring with the first weights, which also sample the first K + 1 rollouts."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (staleness, *x.shape)), params) if staleness else None


def stale_weights(params: Params, ring: Params | None, step: Any, ahead: Any = 0) -> Params:
    """Return the weights that sample for the step `step + ahead`, where `ahead` is at most K."""
    if ring is None:
        return params
    return jax.tree.map(lambda now, x: jnp.where(ahead == len(x), now, x[(step + ahead) % len(x)]), params, ring)


def with_weights(ring: Params | None, step: Any, params: Params) -> Params | None:
    """Put in the weights with which `step` began, in place of those that sampled for it."""
    return ring and jax.tree.map(lambda x, now: x.at[step % len(x)].set(now), ring, params)
