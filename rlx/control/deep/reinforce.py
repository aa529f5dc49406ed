from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx.config.schema import Size
from rlx.config.tunable import added_later
from rlx.control import options, scaling
from rlx.control.algorithm import GYMNASIUM, Metrics, State
from rlx.control.collection import record_episodes
from rlx.control.deep.actor_critic import NORMALIZED, ActorCritic
from rlx.control.networks import Params
from rlx.control.updates import adam, gradient_step, trainable
from rlx.control.world import Transition, World


class Reinforce(ActorCritic):
    """REINFORCE (Williams, 1992): play whole episodes, and make each action likelier in proportion to a return.

    g = mean over episodes of sum_t w_t grad log pi(a_t | s_t),   G_t = sum_{k >= t} gamma^(k - t) r_k
    w_t = G_0 (whole-return),   G_t (reward-to-go),   or G_t - V(s_t) (baseline)

    All three learn V, because it stands in for the rest of an episode that the time limit cuts.
    """

    default_steps = 200
    suited_to = {GYMNASIUM: NORMALIZED | {"episodes_per_step": 8}}

    estimator: Annotated[
        Literal["whole-return", "reward-to-go", "baseline"], Field(description="What weights each action's gradient.")
    ] = "baseline"
    lr: options.LearningRate = 3e-3
    entropy_coef: options.EntropyCoef = 0.0
    normalize_rewards: options.NormalizeRewards = added_later(False)
    episodes_per_step: Annotated[Size, Field(description="Episodes in an update.")] = 32

    def init(self, world: World, key: jax.Array) -> State:
        scales = scaling.first_scales(
            world, self.episodes_per_step, self.normalize_observations, self.normalize_rewards
        )
        return trainable(adam(self.lr), self.init_params(world, key)) | scales | {"env_steps": jnp.int32(0)}

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        rollout, mask = record_episodes(world, self.sampler(state), key, self.episodes_per_step)
        # The next step begins new episodes, to which no discounted sum may carry over.
        scaled, scales = self.rescaled(state, rollout._replace(truncated=rollout.truncated.at[:, -1].set(True)))
        learned, metrics = gradient_step(adam(self.lr), lambda params: self.loss(params, scaled, mask), state)
        counted = {"env_steps": state["env_steps"] + mask.sum()}
        metrics |= {"return": rollout.reward.sum(-1, where=mask).mean()}
        return learned | scales | counted, metrics | counted

    def loss(self, params: Params, rollout: Transition, mask: jax.Array) -> tuple[jax.Array, Metrics]:
        advantages, returns = jax.lax.stop_gradient(self.advantages(params, rollout, lam=1.0))
        weights = {"whole-return": returns[:, :1], "reward-to-go": returns, "baseline": advantages}[self.estimator]
        distribution = self.actions(params, rollout.observation)
        objective = weights * distribution.logprob(rollout.action) + self.entropy_coef * distribution.entropy()
        critic_loss = self.critic_loss(params, rollout.observation, returns, mask)
        loss = critic_loss - objective.sum(-1, where=mask).mean()
        return loss, {"critic/loss": critic_loss, "entropy": distribution.entropy().mean(where=mask)}
