from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx.control import options
from rlx.control.algorithm import Metrics, State
from rlx.control.collection import Actors, Replay, as_rows, collect, require_room
from rlx.control.networks import policy_init
from rlx.control.offline.base import Fitted, cloning_loss
from rlx.control.offline.experts import NO_EXPERT, check_expert, find_expert
from rlx.control.world import World
from rlx.errors import UserError


class DAgger(Fitted):
    """DAgger (arXiv:1011.0686): the learner drives, and an expert labels every state that it reaches.

    A step is a round. In round i, from 0, the expert takes each action with probability expert_decay^i.

    L = -mean log pi(expert(s) | s),   over the states of all rounds so far
    """

    default_env = "slippery-corridor"
    default_steps = 20
    takes_gymnasium = False

    lr: options.LearningRate = 3e-3
    updates_per_step: options.UpdatesPerStep = 200
    expert_decay: Annotated[
        float, Field(ge=0, le=1, description="0 lets the expert drive the first round only. 1 is cloning.")
    ] = 0.0
    envs: options.Envs = 1
    rollout_steps: options.RolloutSteps = 80
    replay_transitions: options.ReplayTransitions = 20_000

    def check(self, world: World) -> None:
        if find_expert(world) is None:
            raise UserError(f"dagger {NO_EXPERT}")
        check_expert(world)
        require_room(self.replay_transitions, self.envs * self.rollout_steps)

    def init(self, world: World, key: jax.Array) -> State:
        policy_key, actors_key = jax.random.split(key)
        labels = Replay.empty((world.reset(key).observation, world.random_action(key)), self.replay_transitions)
        state = self.untrained(policy=policy_init(policy_key, world, self.hidden))
        return state | {"labels": labels, "actors": Actors.start(world, self.envs, actors_key)}

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        expert, (rollout_key, updates_key) = find_expert(world), jax.random.split(key)
        assert expert is not None
        expert_share = jnp.power(self.expert_decay, state["step"])

        def drive(observation: jax.Array, key: jax.Array) -> jax.Array:
            own = self.act(world, state, observation, key)
            return jnp.where(jax.random.bernoulli(key, expert_share), expert(observation), own)

        actors, rollout, metrics = collect(world, state["actors"], drive, rollout_key, self.rollout_steps)
        visited = as_rows(rollout.observation)
        labels = state["labels"].add((visited, jax.vmap(expert)(visited)))
        state, fitted = self.fit(state, "policy", cloning_loss, labels, updates_key)
        metrics |= fitted | {"labels": labels.added, "expert_share": expert_share}
        return state | {"labels": labels, "actors": actors}, metrics
