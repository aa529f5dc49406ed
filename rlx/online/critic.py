"""The critic's weights, its values and its loss."""

import jax
import jax.numpy as jnp

from rlx import kernels
from rlx.models.base import LanguageModel
from rlx.models.logprobs import Head, init_scalar_head, scalar_head
from rlx.models.network import Network, Params
from rlx.online.parts import Metrics
from rlx.online.recipe import Critic
from rlx.rollout.rollout import Rollout, masked_mean
from rlx.training.optimizer import Optimizer
from rlx.training.update import TrainState


def first_state(network: Network, policy: Params, optimizer: Optimizer) -> TrainState:
    params = jax.tree.map(jnp.array, {"trunk": policy, "head": init_scalar_head(network.architecture.width)})
    return TrainState(params, optimizer.init(params))


def bind(network: Network, params: Params) -> tuple[LanguageModel, Head]:
    """Make the critic, whose head gives the value of the state in which each token was chosen."""
    return network.bind(params["trunk"]), scalar_head(params["head"])


def loss(critic: Critic, minibatch: Rollout, returns: jax.Array, values: jax.Array) -> tuple[jax.Array, Metrics]:
    assert minibatch.values is not None
    errors = kernels.value_loss(values, minibatch.values, returns, clip=jnp.inf if critic.clip is None else critic.clip)
    return jnp.sum(kernels.token_weights(minibatch.scored_mask, "token") * errors), {}


def explained_variance(values: jax.Array, returns: jax.Array, mask: jax.Array) -> jax.Array:
    """Return 1 for a critic that is off by a constant at most, and 0 for one that says the same everywhere."""

    def variance(x: jax.Array) -> jax.Array:
        return masked_mean((x - masked_mean(x, mask)) ** 2, mask)

    return jnp.where(variance(returns) > 1e-12, 1 - variance(returns - values) / variance(returns), 0)
