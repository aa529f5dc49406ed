from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from rlx.config.schema import Size
from rlx.control import options
from rlx.control.algorithm import GYMNASIUM, Metrics, State
from rlx.control.collection import Act, Actors, collect, collect_each
from rlx.control.deep.actor_critic import NORMALIZED, ActorCritic
from rlx.control.networks import Params
from rlx.control.updates import gradient_step
from rlx.control.world import Transition, World


class A2C(ActorCritic):
    """Advantage actor-critic, the synchronous form of arXiv:1602.01783: one update after every few steps.

    L = mean -A log pi(a | s) + value_coef (R - V(s))^2 / 2 - entropy_coef H,   A = R - V(s)
    R = r_t + ... + gamma^(n - 1) r_(t + n - 1) + gamma^n V(s_(t + n)),   where n reaches to the rollout's end
    """

    default_steps = 100
    suited_to = {
        "CartPole-v1": {"normalize_rewards": True, "steps": 250},
        "Acrobot-v1": {"normalize_rewards": True, "steps": 250},
        GYMNASIUM: NORMALIZED | {"steps": 500},
    }

    lr: options.LearningRate = 7e-4
    entropy_coef: options.EntropyCoef = 0.0
    value_coef: options.ValueCoef = 0.5
    max_grad_norm: options.MaxGradNorm = 0.5
    normalize_rewards: options.NormalizeRewards = False
    envs: options.Envs = 16
    rollout_steps: options.RolloutSteps = 5
    rollouts_per_step: Annotated[Size, Field(description="The rollouts in a step of training.")] = 25

    @property
    def optimizer(self) -> optax.GradientTransformation:
        rmsprop = optax.rmsprop(self.lr, decay=0.99, eps=1e-5)
        return optax.flatten(optax.chain(optax.clip_by_global_norm(self.max_grad_norm), rmsprop))

    def init(self, world: World, key: jax.Array) -> State:
        state = self.init_actors(world, key, self.envs, self.normalize_rewards)
        return state | {"moments": self.optimizer.init(state["params"])}

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        def one_rollout(state: State, key: jax.Array) -> tuple[State, Any]:
            actors, rollout, played = self.play(world, state, key)
            scaled, scale = self.rescaled(state, rollout)
            learned, metrics = self.learn(state, scaled)
            return state | learned | scale | {"actors": actors}, (metrics, played["return"], rollout.ended.sum())

        keys = jax.random.split(key, self.rollouts_per_step)
        state, (metrics, returns, ended) = jax.lax.scan(one_rollout, state, keys)
        played = {"return": jnp.nansum(returns * ended) / ended.sum(), "env_steps": state["actors"].env_steps}
        return state, played | jax.tree.map(jnp.mean, metrics)

    def play(self, world: World, state: State, key: jax.Array) -> tuple[Actors, Transition, Metrics]:
        return collect(world, state["actors"], self.sampler(state), key, self.rollout_steps)

    def learn(self, state: State, rollout: Transition) -> tuple[State, Metrics]:
        return gradient_step(self.optimizer, lambda params: self.loss(params, rollout), state)

    def loss(self, params: Params, rollout: Transition) -> tuple[jax.Array, Metrics]:
        advantages, returns = jax.lax.stop_gradient(self.advantages(params, rollout, lam=1.0))
        distribution = self.actions(params, rollout.observation)
        critic_loss = self.critic_loss(params, rollout.observation, returns)
        entropy = distribution.entropy().mean()
        loss = -jnp.mean(advantages * distribution.logprob(rollout.action))
        loss += self.value_coef * critic_loss - self.entropy_coef * entropy
        return loss, {"critic/loss": critic_loss, "entropy": entropy}


class A3C(A2C):
    """A3C (arXiv:1602.01783) with simulated asynchrony: workers take turns, and nothing runs in threads.

    Each worker plays and takes A2C's gradient with its own copy of the weights. In its turn it applies that to the
    shared weights, by shared RMSprop, and copies them. So every gradient is `envs - 1` updates stale.
    """

    envs: Annotated[Size, Field(description="Simulated workers, each with its own environment.")] = 8
    entropy_coef: options.EntropyCoef = 0.01

    def init(self, world: World, key: jax.Array) -> State:
        state = super().init(world, key)
        return state | {"copies": jax.tree.map(lambda x: jnp.broadcast_to(x, (self.envs, *x.shape)), state["params"])}

    def play(self, world: World, state: State, key: jax.Array) -> tuple[Actors, Transition, Metrics]:
        def worker(params: Params) -> Act:
            return self.sampler(state | {"params": params})

        return collect_each(world, state["actors"], worker, state["copies"], key, self.rollout_steps)

    def learn(self, state: State, rollout: Transition) -> tuple[State, Metrics]:
        def take_turn(shared: tuple[Params, Any], gradient: Params) -> Any:
            updates, moments = self.optimizer.update(gradient, shared[1])
            params = optax.apply_updates(shared[0], updates)
            return (params, moments), params

        (loss, metrics), gradients = jax.vmap(jax.value_and_grad(self.loss, has_aux=True))(state["copies"], rollout)
        (params, moments), copies = jax.lax.scan(take_turn, (state["params"], state["moments"]), gradients)
        return {"params": params, "moments": moments, "copies": copies}, {"loss": loss, **metrics}
