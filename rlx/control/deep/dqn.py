from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from rlx.config.schema import Size
from rlx.config.tunable import added_later
from rlx.control import options, scaling
from rlx.control.algorithm import GYMNASIUM, Algorithm, Metrics, State
from rlx.control.collection import Actors, Replay, as_rows, collect, require_room
from rlx.control.networks import ACTIVATIONS, Params, mlp, mlp_init, pick
from rlx.control.updates import adam, gradient_step, repeat_updates, trainable
from rlx.control.world import Transition, World

# Values come near 100, and the rare error that large is the one that tells of a fall, so the loss stays quadratic.
_LONG_EPISODES: dict[str, Any] = {"double": True, "huber_delta": 1000.0}
_CARTPOLE: dict[str, Any] = {
    "steps": 160,
    "activation": "swish",  # With ReLUs, many more runs end in a dip.
    "max_grad_norm": 1e4,  # Clipping, like Huber's loss, would shrink the few updates that tell of a fall.
    "lr": 6e-3,
    "lr_half_life": 35.0,
    "updates_per_step": 128,
    "batch_transitions": 64,
}


class DQN(Algorithm):
    """DQN (Mnih et al., 2015): Q-learning with a network, on replayed transitions, towards an older copy of itself.

    L = mean Huber(Q(s, a) - y),   y = r + gamma (1 - terminated) Q_target(s', a')
    a' = argmax Q_target(s', .),   or with `double` (arXiv:1509.06461), argmax Q(s', .)
    """

    default_env = "gridworld-traps"
    default_steps = 50
    suited_to = {
        "CartPole-v1": _CARTPOLE | _LONG_EPISODES,
        "Acrobot-v1": {"steps": 240, "lr_half_life": 100.0} | _LONG_EPISODES,
        GYMNASIUM: {"steps": 240, "lr_half_life": 100.0} | _LONG_EPISODES,
    }

    lr: options.LearningRate = 1e-3
    lr_half_life: Annotated[float, Field(gt=0, description="Steps in which the learning rate halves.")] = 50.0
    gamma: options.Discount = 0.99
    double: Annotated[bool, Field(description="Use double DQN: the trained network picks the next action.")] = False
    target_every: Annotated[Size, Field(description="Updates between copies to the target network.")] = 64
    epsilon: Annotated[float, Field(ge=0, le=1, description="The final probability of a random action.")] = 0.1
    exploration_steps: Annotated[float, Field(gt=0, description="Steps over which epsilon falls from 1.")] = 20.0
    huber_delta: Annotated[float, Field(gt=0, description="The error beyond which Huber's loss is linear.")] = 1.0
    max_grad_norm: options.MaxGradNorm = 10.0
    hidden: options.Hidden = (64, 64)
    activation: options.Activation = "relu"
    normalize_observations: options.NormalizeObservations = added_later(False)
    normalize_rewards: options.NormalizeRewards = added_later(False)
    envs: options.Envs = 16
    rollout_steps: options.RolloutSteps = 32
    updates_per_step: options.UpdatesPerStep = 64
    batch_transitions: options.BatchTransitions = 128
    replay_transitions: options.ReplayTransitions = 100_000

    def check(self, world: World) -> None:
        require_room(self.replay_transitions, self.envs * self.rollout_steps)

    def init(self, world: World, key: jax.Array) -> State:
        params_key, actors_key = jax.random.split(key)
        params = mlp_init(params_key, [world.observation_size, *self.hidden, world.action_size])
        return trainable(adam(self.lr, self.max_grad_norm), params) | {
            **scaling.first_scales(world, self.envs, self.normalize_observations, self.normalize_rewards),
            "target": params,
            "actors": Actors.start(world, self.envs, actors_key),
            "replay": Replay.empty(world.step_shapes()[1], self.replay_transitions),
        }

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        rollout_key, updates_key = jax.random.split(key)
        epsilon = jnp.maximum(1 - (1 - self.epsilon) * state["step"] / self.exploration_steps, self.epsilon)

        def explore(observation: jax.Array, key: jax.Array) -> jax.Array:
            greedy = jax.nn.one_hot(self.act(world, state, observation, key), world.action_size)
            return jax.random.choice(key, world.action_size, p=(1 - epsilon) * greedy + epsilon / world.action_size)

        actors, rollout, played = collect(world, state["actors"], explore, rollout_key, self.rollout_steps)
        # The buffer holds raw transitions, so that old ones are scaled as new ones are.
        replay, scales = state["replay"].add(as_rows(rollout)), scaling.updated_scales(state, rollout, self.gamma)
        optimizer = adam(self.lr * 0.5 ** (state["step"] / self.lr_half_life), self.max_grad_norm)

        def update(learned: State, inputs: tuple[Transition, jax.Array]) -> tuple[State, Metrics]:
            target, (batch, count) = learned["target"], inputs
            new, metrics = gradient_step(optimizer, lambda params: self.loss(params, target, batch), learned)
            return new | {"target": optax.periodic_update(new["params"], target, count, self.target_every)}, metrics

        keys = jax.random.split(updates_key, self.updates_per_step)
        batches = jax.vmap(lambda key: replay.sample(key, self.batch_transitions))(keys)
        counts = state["step"] * self.updates_per_step + jnp.arange(1, self.updates_per_step + 1)
        start = {name: state[name] for name in ("params", "moments", "target")}
        learned, metrics = repeat_updates(update, start, (scaling.scaled(scales, batches), counts))
        return learned | scales | {"actors": actors, "replay": replay}, played | metrics | {"epsilon": epsilon}

    def q(self, params: Params, observation: jax.Array) -> jax.Array:
        return mlp(params, observation, ACTIVATIONS[self.activation])

    def targets(self, params: Params, target: Params, rollout: Transition) -> jax.Array:
        best = self.q(params if self.double else target, rollout.next_observation).argmax(-1)
        next_value = pick(self.q(target, rollout.next_observation), best)
        return rollout.reward + self.gamma * jnp.where(rollout.terminated, 0, next_value)

    def loss(self, params: Params, target: Params, batch: Transition) -> tuple[jax.Array, Metrics]:
        values = pick(self.q(params, batch.observation), batch.action)
        losses = optax.huber_loss(values, self.targets(params, target, batch), delta=self.huber_delta)
        return losses.mean(), {"q": values.mean()}

    def act(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        return self.q(state["params"], scaling.scaled_observation(state, observation)).argmax()
