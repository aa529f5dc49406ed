"""What the policy-gradient methods share: a policy, a critic, scaled rewards, and advantages from a rollout."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx import kernels
from rlx.config.tunable import added_later
from rlx.control import options, scaling
from rlx.control.algorithm import Algorithm, State
from rlx.control.collection import Act, Actors
from rlx.control.networks import ACTIVATIONS, Categorical, Gaussian, Params, mlp_init, policy, policy_init, value
from rlx.control.world import Transition, World
from rlx.errors import UserError

NORMALIZED: dict[str, Any] = {"normalize_observations": True, "normalize_rewards": True}


class ActorCritic(Algorithm):
    default_env = "gridworld-traps"
    takes_continuous_actions = True

    gamma: options.Discount = 0.99
    hidden: options.Hidden = (64, 64)
    activation: options.Activation = "tanh"
    normalize_observations: options.NormalizeObservations = added_later(False)
    greedy_evaluation: Annotated[bool, Field(description="Evaluate the likeliest action, and not a sample.")] = True

    def init_params(self, world: World, key: jax.Array) -> Params:
        policy_key, critic_key = jax.random.split(key)
        critic = mlp_init(critic_key, [world.observation_size, *self.hidden, 1])
        return {"policy": policy_init(policy_key, world, self.hidden), "critic": critic}

    def init_actors(self, world: World, key: jax.Array, envs: int, normalize_rewards: bool) -> State:
        """Return the first state of a method that collects rollouts, without its optimizer's part."""
        params_key, actors_key = jax.random.split(key)
        state = {"params": self.init_params(world, params_key), "actors": Actors.start(world, envs, actors_key)}
        return state | scaling.first_scales(world, envs, self.normalize_observations, normalize_rewards)

    def actions(self, params: Params, observation: jax.Array) -> Categorical | Gaussian:
        return policy(params["policy"], observation, ACTIVATIONS[self.activation])

    def value(self, params: Params, observation: jax.Array) -> jax.Array:
        return value(params["critic"], observation, ACTIVATIONS[self.activation])

    def critic_loss(self, params: Params, observations: jax.Array, returns: jax.Array, mask: Any = None) -> jax.Array:
        return jnp.mean((self.value(params, observations) - returns) ** 2, where=mask) / 2

    def sampler(self, state: State) -> Act:
        """Return the policy that explores, with the state's weights and its scale of the observations."""
        return lambda obs, key: self.actions(state["params"], scaling.scaled_observation(state, obs)).sample(key)

    def advantages(self, params: Params, rollout: Transition, lam: float) -> tuple[jax.Array, jax.Array]:
        """Compute GAE and the critic's targets for transitions `[envs, steps]`, bootstrapping through time limits."""
        return kernels.gae(
            rollout.reward,
            self.value(params, rollout.observation),
            jnp.ones_like(rollout.terminated),
            gamma=self.gamma,
            lam=lam,
            next_values=self.value(params, rollout.next_observation),
            terminated=rollout.terminated,
            truncated=rollout.truncated,
        )

    def rescaled(self, state: State, rollout: Transition) -> tuple[Transition, State]:
        """Add a rollout to the running statistics. Return it normalised by them, and the state's changed entries."""
        scales = scaling.updated_scales(state, rollout, self.gamma)
        return scaling.scaled(scales, rollout), scales

    def act(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        actions = self.actions(state["params"], scaling.scaled_observation(state, observation))
        return actions.mode() if self.greedy_evaluation else actions.sample(key)


def require_minibatches(minibatches: int, transitions: int) -> None:
    if transitions % minibatches:
        raise UserError(f"--minibatches {minibatches} must divide --envs x --rollout-steps, which is {transitions}")
    if transitions < 2 * minibatches:
        raise UserError("normalising advantages needs 2 or more transitions in each of the --minibatches")
