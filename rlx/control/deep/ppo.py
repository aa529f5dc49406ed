from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx import kernels
from rlx.config.schema import Size
from rlx.config.tunable import added_later
from rlx.control import options
from rlx.control.algorithm import GYMNASIUM, Metrics, State
from rlx.control.collection import as_rows, collect
from rlx.control.deep.actor_critic import NORMALIZED, ActorCritic, require_minibatches
from rlx.control.networks import Params
from rlx.control.updates import adam, minibatch_epochs
from rlx.control.world import Transition, World
from rlx.errors import UserError

# The paper's settings for MuJoCo, and a million moves. Its 2,048 moves a step are split among copies, which is faster.
_MUJOCO: dict[str, Any] = {"steps": 488, "envs": 8, "rollout_steps": 256, "epochs": 10, "minibatches": 32, "lr": 3e-4}


class PPO(ActorCritic):
    """PPO (arXiv:1707.06347): several passes over each rollout, with a clipped ratio in place of a trust region.

    J = mean min(rho A, clip(rho, 1 - clip, 1 + clip) A),   A = z(GAE(r, V))
    """

    default_steps = 64
    suited_to = {
        "CartPole-v1": {"normalize_rewards": True},
        "Acrobot-v1": {"normalize_rewards": True},
        "Pendulum-v1": {"normalize_rewards": True, "gamma": 0.9, "steps": 150},
        GYMNASIUM: NORMALIZED | _MUJOCO | {"lr_schedule": "linear"},
    }

    lr: options.LearningRate = 1e-3
    lr_schedule: Annotated[
        Literal["constant", "linear"], Field(description="A linear learning rate reaches 0 at --schedule-steps.")
    ] = added_later("constant")
    schedule_steps: Annotated[
        Size | None,
        Field(description="The step at which a falling schedule ends. Default: --steps when the run began."),
    ] = added_later(None)
    lam: options.Lambda = 0.95
    clip: Annotated[float, Field(ge=0, description="The probability ratio is clipped to 1 plus or minus this.")] = 0.2
    entropy_coef: options.EntropyCoef = 0.0
    value_coef: options.ValueCoef = 0.5
    max_grad_norm: options.MaxGradNorm = 0.5
    normalize_rewards: options.NormalizeRewards = False
    envs: options.Envs = 16
    rollout_steps: options.RolloutSteps = 128
    epochs: Annotated[Size, Field(description="The passes over each rollout.")] = 4
    minibatches: options.Minibatches = 4

    def check(self, world: World) -> None:
        require_minibatches(self.minibatches, self.envs * self.rollout_steps)
        if self.lr_schedule == "constant":
            self.refuse_changes(["schedule_steps"], "with --lr-schedule constant")
        elif self.schedule_steps is None:
            raise UserError("a linear lr_schedule needs schedule_steps, the step at which it ends")

    def init(self, world: World, key: jax.Array) -> State:
        state = self.init_actors(world, key, self.envs, self.normalize_rewards)
        return state | {"moments": adam(self.lr, self.max_grad_norm).init(state["params"])}

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        rollout_key, update_key = jax.random.split(key)
        actors, rollout, metrics = collect(world, state["actors"], self.sampler(state), rollout_key, self.rollout_steps)
        learned, more = self.learn(state, rollout, update_key)
        return learned | {"actors": actors}, metrics | more | {"episodes": rollout.ended.sum()}

    def learn(self, state: State, rollout: Transition, key: jax.Array) -> tuple[State, Metrics]:
        rollout, scale = self.rescaled(state, rollout)
        old_logprobs = self.actions(state["params"], rollout.observation).logprob(rollout.action)
        advantages, returns = self.advantages(state["params"], rollout, self.lam)
        rows = as_rows((rollout.observation, rollout.action, old_logprobs, advantages, returns))
        optimizer = adam(self.learning_rate(state["step"]), self.max_grad_norm)
        learned, metrics = minibatch_epochs(optimizer, self.loss, state, rows, key, self.epochs, self.minibatches)
        return learned | scale, metrics

    def learning_rate(self, step: jax.Array) -> Any:
        if self.schedule_steps is None:  # `check` lets only a constant schedule have no end.
            return self.lr
        return self.lr * jnp.maximum(1 - step / self.schedule_steps, 0)

    def loss(self, params: Params, *minibatch: jax.Array) -> tuple[jax.Array, Metrics]:
        observations, actions, old_logprobs, advantages, returns = minibatch
        distribution = self.actions(params, observations)
        ratio = kernels.token_ratio(distribution.logprob(actions), old_logprobs, jnp.ones_like(returns, bool))
        surrogate = kernels.clipped_loss(ratio, kernels.group_normalize(advantages), low=self.clip, high=self.clip)
        critic_loss = self.critic_loss(params, observations, returns)
        entropy = distribution.entropy().mean()
        loss = surrogate.mean() + self.value_coef * critic_loss - self.entropy_coef * entropy
        return loss, {"critic/loss": critic_loss, "entropy": entropy}
