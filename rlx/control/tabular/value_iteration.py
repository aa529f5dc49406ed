from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx.config.schema import Size
from rlx.control import options
from rlx.control.algorithm import Algorithm, Metrics, State
from rlx.control.environments.base import FiniteMDP
from rlx.control.world import World
from rlx.errors import UserError


class ValueIteration(Algorithm):
    """Value iteration and policy evaluation (Sutton and Barto, chapter 4): sweeps over a known model.

    Q(s, a) = sum_s' P(s'|s, a) (R(s, a, s') + gamma V(s'))
    V(s) <- max_a Q(s, a),   or sum_a pi(a|s) Q(s, a) for a given policy
    """

    default_env = "gridworld"
    default_steps = 100
    takes_gymnasium = False

    policy: Annotated[
        Literal["optimal", "uniform"], Field(description="Whose values to find: uniform is policy evaluation.")
    ] = "optimal"
    gamma: options.Discount = 0.99
    tolerance: Annotated[float, Field(ge=0, description="The sweeps stop once no value moves by this much.")] = 1e-6
    sweeps_per_step: Annotated[Size, Field(description="Sweeps over all states in a step.")] = 10

    def check(self, world: World) -> None:
        if not isinstance(world.env, FiniteMDP):
            raise UserError("value-iteration needs an --env that is a table of transitions, such as gridworld")
        if not world.env.is_fully_observed:
            raise UserError("value-iteration acts on the state, and some states of this --env look alike")

    def init(self, world: World, key: jax.Array) -> State:
        return {"params": jnp.zeros(len(world.env.first)), "change": jnp.float32(0), "sweeps": jnp.int32(0)}

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        def sweep(carry: Any) -> Any:
            values, _, sweeps = carry
            q = world.env.backup(values, self.gamma)
            new = q.max(-1) if self.policy == "optimal" else q.mean(-1)
            return new, jnp.abs(new - values).max(), sweeps + 1

        def unsettled(carry: Any) -> jax.Array:
            _, change, sweeps = carry
            return ((sweeps == 0) | (change >= self.tolerance)) & (sweeps - state["sweeps"] < self.sweeps_per_step)

        values, change, sweeps = jax.lax.while_loop(
            unsettled, sweep, (state["params"], state["change"], state["sweeps"])
        )
        return {"params": values, "change": change, "sweeps": sweeps}, {"loss": change, "sweeps": sweeps}

    def act(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        if self.policy == "uniform":
            return world.random_action(key)
        here = (observation == world.env.observations).all(-1).argmax()
        return world.env.backup(state["params"], self.gamma)[here].argmax()

    def evaluate(self, world: World, state: State, key: jax.Array, episodes: int) -> dict[str, jax.Array]:
        return super().evaluate(world, state, key, episodes) | {"start_value": state["params"] @ world.env.first}
