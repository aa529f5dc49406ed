"""What the offline methods share: a policy fitted by weighted likelihood, a data set to fit it on, and critics."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from rlx.config.schema import Size
from rlx.control import options
from rlx.control.algorithm import Algorithm, GivenData, Metrics, State
from rlx.control.collection import Replay, record_episodes
from rlx.control.networks import Categorical, Gaussian, Params, mlp, mlp_init, pick, policy, value
from rlx.control.offline.datasets import partly_random
from rlx.control.offline.experts import best_linear_policy, check_expert, find_expert
from rlx.control.offline.files import read_transitions
from rlx.control.updates import Update, adam, gradient_step, repeat_updates
from rlx.control.world import Transition, World

BatchLoss = Callable[..., jax.Array]

_MIN_LOG_STD = -5.0  # The likelihood of an expert who never varies has no maximum.


def actor(params: Params, observation: jax.Array) -> Categorical | Gaussian:
    floored = {"log_std": jnp.maximum(params["log_std"], _MIN_LOG_STD)} if "log_std" in params else {}
    return policy(params | floored, observation)


def cloning_loss(params: Params, observations: jax.Array, actions: jax.Array, weights: Any = 1.0) -> jax.Array:
    return -jnp.mean(weights * actor(params, observations).logprob(actions))


def exponential_weights(exponents: jax.Array, max_weight: float) -> jax.Array:
    return jnp.exp(jnp.minimum(exponents, jnp.log(max_weight)))


class Fitted(Algorithm):
    """A method whose networks each have an Adam of their own. An evaluation takes the likeliest action."""

    takes_continuous_actions = True

    lr: options.LearningRate = 1e-3
    hidden: options.Hidden = (64, 64)
    batch_transitions: options.BatchTransitions = 128
    updates_per_step: options.UpdatesPerStep = 100

    def act(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        return actor(state["params"]["policy"], observation).mode()

    def untrained(self, **params: Params) -> State:
        return {"params": params, "moments": {name: adam(self.lr).init(x) for name, x in params.items()}}

    def improve(self, state: State, name: str, loss_fn: Callable[[Params], jax.Array]) -> tuple[State, jax.Array]:
        """Update the network `name` once, and return the state and the loss."""
        network = {part: state[part][name] for part in ("params", "moments")}
        network, metrics = gradient_step(adam(self.lr), lambda params: (loss_fn(params), {}), network)
        return state | {part: state[part] | {name: new} for part, new in network.items()}, metrics["loss"]

    def repeat(self, update: Update, state: State, key: jax.Array, count: int | None = None) -> tuple[State, Metrics]:
        """Apply `update` `count` times, by default `updates_per_step`, and average the metrics."""
        return repeat_updates(update, state, jax.random.split(key, count or self.updates_per_step))

    def fit(
        self, state: State, name: str, loss_fn: BatchLoss, examples: Replay, key: jax.Array, count: int | None = None
    ) -> tuple[State, Metrics]:
        """Update the network `name` on `count` batches of `examples`, with the loss `loss_fn(params, *batch)`."""

        def update(state: State, key: jax.Array) -> tuple[State, Metrics]:
            batch = examples.sample(key, self.batch_transitions)
            state, loss = self.improve(state, name, lambda params: loss_fn(params, *batch))
            return state, {"loss" if name == "policy" else f"{name}/loss": loss}

        return self.repeat(update, state, key, count)


class Offline(Fitted):
    """A method with a data set. No shape of its state and no evaluation depends on that, so a run outlives its file."""

    default_env = "u-maze"
    default_steps = 30
    suited_to = {name: {"gamma": 0.9} for name in ("u-maze", "point", "windy-point")}

    data: options.DataFile = None
    data_episodes: Annotated[Size, Field(description="Without --data: the episodes to generate.")] = 100
    random_share: Annotated[
        float, Field(ge=0, le=1, description="Without --data: the share of episodes that are random, not expert.")
    ] = 0.7

    def check(self, world: World) -> None:
        check_expert(world)
        if self.data:
            self.refuse_changes(["data_episodes", "random_share"], "with --data")

    def read_data(self, world: World) -> GivenData | None:
        return read_transitions(self.data, world) if self.data else None

    def fixed_data(self, world: World, key: jax.Array) -> Replay:
        if self.data:
            return world.data
        expert_key, episodes_key = jax.random.split(key)
        expert = find_expert(world) or best_linear_policy(world, expert_key)
        return partly_random(world, lambda obs, _: expert(obs), self.random_share, self.data_episodes, episodes_key)


def value_init(key: jax.Array, inputs: int, hidden: tuple[int, ...], outputs: int = 1) -> Params:
    return mlp_init(key, [inputs, *hidden, outputs], last_scale=0.1)


def q_by_action(critics: Params, observation: jax.Array) -> jax.Array:
    """Return the values `[critics, ..., actions]` of all discrete actions."""
    return jnp.stack([mlp(critic, observation) for critic in critics])


def q(critics: Params, observation: jax.Array, action: jax.Array) -> jax.Array:
    """Return the values `[critics, ...]` of the given actions."""
    if jnp.issubdtype(action.dtype, jnp.integer):
        return pick(q_by_action(critics, observation), action)
    return jnp.stack([value(critic, jnp.concatenate([observation, action], -1)) for critic in critics])


class WithCritics(Offline):
    """A method with critics under `state["params"]["q"]`, and their target networks under `state["target"]`."""

    gamma: options.Discount = 0.99
    polyak: Annotated[float, Field(gt=0, le=1, description="The update rate of the target critics.")] = 0.05

    def estimate(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        """Return the discounted return that the method expects from this observation."""
        raise NotImplementedError

    def with_critics(self, world: World, key: jax.Array, count: int, **others: Params) -> State:
        inputs, outputs = (0, world.action_size) if world.is_discrete else (world.action_size, 1)
        keys = jax.random.split(key, count)
        critics = [value_init(key, world.observation_size + inputs, self.hidden, outputs) for key in keys]
        return self.untrained(q=critics, **others) | {"target": critics}

    def improve_critics(self, state: State, batch: Transition, next_value: jax.Array) -> tuple[State, Metrics]:
        """Update the critics and their targets once, given the value of each next observation."""
        returns = batch.reward + self.gamma * jnp.where(batch.terminated, 0, next_value)

        def loss_fn(critics: Params) -> jax.Array:
            return jnp.mean((q(critics, batch.observation, batch.action) - returns) ** 2, -1).sum()

        state, loss = self.improve(state, "q", loss_fn)
        target = optax.incremental_update(state["params"]["q"], state["target"], self.polyak)
        return state | {"target": target}, {"critic/loss": loss, "critic/target": returns.mean()}

    def evaluate(self, world: World, state: State, key: jax.Array, episodes: int) -> dict[str, jax.Array]:
        """Add what the critic expects at the start, and what the policy then earns."""
        rollout, mask = record_episodes(world, lambda *inputs: self.act(world, state, *inputs), key, episodes)
        return super().evaluate(world, state, key, episodes) | {
            "estimated_return": self.estimate(world, state, rollout.observation[:, 0], key),
            "discounted_return": jnp.sum(rollout.reward * self.gamma ** jnp.arange(world.horizon), -1, where=mask),
        }
