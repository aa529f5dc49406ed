"""The metrics of a mixture of experts. They are over the states in which the policy chose a token."""

import jax
import jax.numpy as jnp

from rlx.rollout.rollout import Rollout, masked_mean


def load_metrics(rollout: Rollout, experts: int) -> dict[str, jax.Array]:
    """Measure how evenly the sampler used each layer's experts."""
    assert rollout.experts is not None
    positions = rollout.prompts.shared_lengths[:, None] + jnp.arange(rollout.mask.shape[-1])
    chosen = jax.vmap(lambda group, at: group[:, at])(rollout.experts, positions)
    layers = jnp.arange(chosen.shape[-2])[:, None]
    loads = jnp.zeros((len(layers), experts)).at[layers, chosen].add(rollout.mask[..., None, None])
    return {
        "experts/max_load": jnp.mean(experts * loads.max(-1) / jnp.maximum(loads.sum(-1), 1)),
        "experts/idle_ratio": jnp.mean(loads == 0),
    }


def change_metrics(changed: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    """Sum up the share `[B, G, T]` of each token's experts that have `changed` since it was sampled."""
    return {
        "experts/changed_ratio": masked_mean(changed, mask),
        "experts/changed_token_ratio": masked_mean(changed > 0, mask),
    }
