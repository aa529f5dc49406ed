from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from pydantic import Field

from rlx import kernels
from rlx.config.schema import Size
from rlx.control import options
from rlx.control.algorithm import GYMNASIUM, Metrics, State
from rlx.control.collection import as_rows, collect
from rlx.control.deep.actor_critic import NORMALIZED, ActorCritic, require_minibatches
from rlx.control.networks import Params
from rlx.control.updates import adam, minibatch_epochs
from rlx.control.world import World

ScalarFn = Callable[[jax.Array], jax.Array]


class TRPO(ActorCritic):
    """TRPO (arXiv:1502.05477): the natural gradient's step, halved until it keeps within a trust region.

    maximise mean rho A   subject to   mean KL(pi_old || pi) <= max_kl,   A = z(GAE(r, V))
    """

    default_env = "gridworld"
    default_steps = 40
    suited_to = {
        "CartPole-v1": {"normalize_rewards": True},
        "Acrobot-v1": {"normalize_rewards": True, "steps": 50},
        "Pendulum-v1": {"normalize_rewards": True, "gamma": 0.9, "steps": 50},
        GYMNASIUM: NORMALIZED | {"steps": 488, "envs": 8, "rollout_steps": 256},
    }

    max_kl: Annotated[float, Field(gt=0, description="The largest mean KL between a policy and the next.")] = 0.01
    cg_steps: Annotated[Size, Field(description="Iterations of conjugate gradient.")] = 10
    damping: Annotated[float, Field(ge=0, description="Added to the Fisher matrix's diagonal.")] = 0.1
    backtracks: Annotated[int, Field(ge=0, le=100, description="The line search's limit on halvings.")] = 10
    lam: options.Lambda = 0.95
    lr: Annotated[float, Field(ge=0, description="The critic's learning rate.")] = 1e-3
    normalize_rewards: options.NormalizeRewards = False
    envs: options.Envs = 16
    rollout_steps: options.RolloutSteps = 128
    epochs: Annotated[Size, Field(description="The critic's passes over each rollout.")] = 4
    minibatches: options.Minibatches = 8

    def check(self, world: World) -> None:
        require_minibatches(self.minibatches, self.envs * self.rollout_steps)

    def init(self, world: World, key: jax.Array) -> State:
        state = self.init_actors(world, key, self.envs, self.normalize_rewards)
        return state | {"moments": adam(self.lr).init({"critic": state["params"]["critic"]})}

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        params, (rollout_key, critic_key) = state["params"], jax.random.split(key)
        actors, rollout, played = collect(world, state["actors"], self.sampler(state), rollout_key, self.rollout_steps)
        rollout, scale = self.rescaled(state, rollout)
        advantages, returns = as_rows(self.advantages(params, rollout, self.lam))
        observations, actions = as_rows((rollout.observation, rollout.action))
        policy, metrics = self.improve({"policy": params["policy"]}, observations, actions, advantages)

        def loss_fn(critic: Params, *minibatch: jax.Array) -> tuple[jax.Array, Metrics]:
            return self.critic_loss(critic, *minibatch), {}

        critic, rows = state | {"params": {"critic": params["critic"]}}, (observations, returns)
        critic, fit = minibatch_epochs(adam(self.lr), loss_fn, critic, rows, critic_key, self.epochs, self.minibatches)
        changed = {"params": policy | critic["params"], "moments": critic["moments"], "actors": actors} | scale
        return changed, played | metrics | {"critic/loss": fit["loss"]}

    def improve(self, params: Params, obs: jax.Array, taken: jax.Array, advantages: jax.Array) -> tuple[Any, Metrics]:
        old, (weights, as_params) = self.actions(params, obs), ravel_pytree(params)
        advantages = kernels.group_normalize(advantages)

        def surrogate(weights: jax.Array) -> jax.Array:
            logprobs = self.actions(as_params(weights), obs).logprob(taken)
            return jnp.mean(advantages * kernels.token_ratio(logprobs, old.logprob(taken), jnp.ones(len(obs), bool)))

        def kl(weights: jax.Array) -> jax.Array:
            return old.kl(self.actions(as_params(weights), obs)).mean()

        weights, metrics = self.line_search(surrogate, kl, weights, self.natural_step(surrogate, kl, weights))
        return as_params(weights), metrics | {"entropy": old.entropy().mean()}

    def natural_step(self, surrogate: ScalarFn, kl: ScalarFn, weights: jax.Array) -> jax.Array:
        """Return sqrt(2 max_kl / v F v) v, where F v = g. The Fisher matrix F, the KL's Hessian, is never formed."""
        _, hessian_times = jax.linearize(jax.grad(kl), weights)

        def fisher_times(vector: jax.Array) -> jax.Array:
            return hessian_times(vector) + self.damping * vector

        direction, _ = jax.scipy.sparse.linalg.cg(fisher_times, jax.grad(surrogate)(weights), maxiter=self.cg_steps)
        return jnp.sqrt(2 * self.max_kl / (direction @ fisher_times(direction))) * direction

    def line_search(self, surrogate: ScalarFn, kl: ScalarFn, old: jax.Array, step: jax.Array) -> tuple[Any, Metrics]:
        """Halve `step` until it gains within the trust region. If it never does, or is NaN, keep the old weights."""
        before = surrogate(old)

        def attempt(last: Any) -> Any:
            share = last[0] / 2
            gain, moved = surrogate(old + share * step) - before, kl(old + share * step)
            return share, gain, moved, (gain > 0) & (moved <= self.max_kl)

        share, gain, moved, accepted = jax.lax.while_loop(
            lambda last: ~last[3] & (last[0] > 0.5**self.backtracks), attempt, (2.0, 0.0, 0.0, False)
        )
        metrics = {"loss": -gain, "kl": moved, "step_share": share}
        return jnp.where(accepted, old + share * step, old), {k: jnp.where(accepted, x, 0) for k, x in metrics.items()}
