from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from rlx import kernels
from rlx.control import options
from rlx.control.algorithm import Algorithm, Metrics, State
from rlx.control.environments.hallway import Navigation
from rlx.control.tabular.tables import ascend, softmax, table_row
from rlx.control.updates import repeat_updates
from rlx.control.world import World
from rlx.errors import UserError


class Turns(NamedTuple):
    """One player's part in a batch of episodes."""

    places: jax.Array  # [T, B]
    actions: jax.Array  # [T, B]
    mask: jax.Array  # [T, B]
    given: jax.Array  # [B]: the place that the player sees besides its own.
    last: jax.Array  # [B]
    stopped: jax.Array  # [B]

    @property
    def steps(self) -> jax.Array:
        return self.mask.sum(0)


class SelfPlay(Algorithm):
    """Asymmetric self-play (arXiv:1703.05407): a proposer sets a task by doing it, and a solver undoes or repeats it.

    R_solver = -c t_solver,   R_proposer = c max(0, t_solver - t_proposer)

    A solver that fails is charged all the time that it had, so the proposer does best with the shortest task that the
    solver cannot do. Both are tables over (place, start or goal), and learn by REINFORCE.
    """

    default_env = "hallway"
    default_steps = 100
    takes_gymnasium = False

    proposer: Annotated[
        Literal["learned", "random", "none"],
        Field(description="Who sets tasks: random walks until the time limit, and none leaves it to --env."),
    ] = "learned"
    mode: Annotated[
        Literal["reverse", "repeat"], Field(description="Whether the solver undoes the proposer's walk or repeats it.")
    ] = "reverse"
    shared_time: Annotated[
        bool, Field(description="The solver has only the time that a learned proposer left, not a limit of its own.")
    ] = False
    lr: options.LearningRate = 0.1
    reward_scale: Annotated[float, Field(ge=0, description="What a step is worth in self-play.")] = 0.033
    count_bonus: Annotated[
        float, Field(ge=0, description="With no proposer, a step earns this over the root of its place's visits.")
    ] = 0.0
    batch_episodes: Annotated[int, Field(ge=2, lt=2**31, description="Episodes in an update.")] = 16
    updates_per_step: options.UpdatesPerStep = 250

    def check(self, world: World) -> None:
        if not isinstance(world.env, Navigation):
            raise UserError("self-play needs an --env in which any place can be the goal, such as hallway")
        if self.count_bonus and self.proposer != "none":
            raise UserError("--count-bonus is the alternative to a proposer: add --proposer none")
        if self.mode == "repeat" and self.proposer == "none":
            raise UserError("--mode repeat needs a proposer, so it does not go with --proposer none")
        if self.proposer == "none":
            self.refuse_changes(["reward_scale"], "with --proposer none")
        if self.proposer != "learned":
            self.refuse_changes(["shared_time"], f"with --proposer {self.proposer}")

    def init(self, world: World, key: jax.Array) -> State:
        places, actions = world.env.moves.shape
        players = ("proposer", "solver") if self.proposer == "learned" else ("solver",)
        return {"params": {x: jnp.zeros((places, places, actions)) for x in players}, "visits": jnp.zeros(places)}

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        tables = {"params": state["params"], "visits": state["visits"]}
        keys = jax.random.split(key, self.updates_per_step)
        return repeat_updates(lambda tables, key: self.update(world.env, tables, key), tables, keys)

    def update(self, env: Navigation, tables: State, key: jax.Array) -> tuple[State, Metrics]:
        tasks_key, proposer_key, solver_key = jax.random.split(key, 3)
        params, visits = tables["params"], tables["visits"]
        start, goal = jax.random.randint(tasks_key, (2, self.batch_episodes), 0, len(env.moves))
        limit = jnp.full(self.batch_episodes, env.horizon)
        if self.proposer != "none":
            never_stopping = jnp.zeros_like(params["solver"]).at[..., -1].set(-jnp.inf)
            proposal = play(env, params.get("proposer", never_stopping), start, start, limit, proposer_key)
            start, goal = (proposal.last, start) if self.mode == "reverse" else (start, proposal.last)
            if self.proposer == "learned" and self.shared_time:
                limit -= proposal.steps

        attempt = play(env, params["solver"], start, goal, limit, solver_key)
        solved = attempt.stopped & (attempt.last == goal)
        charged = jnp.where(solved, attempt.steps, limit)
        rewards = returns = -charged * (1 / env.horizon if self.proposer == "none" else self.reward_scale)
        if self.proposer == "none":
            visits += jnp.zeros_like(visits).at[attempt.places].add(attempt.mask)
            bonuses = jnp.where(attempt.mask, self.count_bonus / jnp.sqrt(visits)[attempt.places], 0)
            returns += jax.lax.cumsum(bonuses, reverse=True)
        new = {"solver": self.reinforce(params["solver"], attempt, returns)}
        metrics = {"loss": -rewards, "return": rewards, "solver/success": solved, "solver/steps": attempt.steps}

        if self.proposer == "learned":
            rewards = self.reward_scale * jnp.maximum(0, charged - proposal.steps)
            new["proposer"] = self.reinforce(params["proposer"], proposal, rewards)
            metrics |= {"proposer/return": rewards, "proposer/steps": proposal.steps}
        return {"params": new, "visits": visits}, jax.tree.map(jnp.mean, metrics)

    def reinforce(self, logits: jax.Array, turns: Turns, returns: jax.Array) -> jax.Array:
        """Take a REINFORCE step on `returns` `[B]` or `[T, B]`. The baseline is the mean of the other episodes."""
        advantages = jnp.where(turns.mask, kernels.leave_one_out(returns), 0)
        credit = jnp.zeros_like(logits).at[turns.places, turns.given, turns.actions].add(advantages)
        return ascend(logits, credit, self.lr)

    def act(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        place, goal = table_row(observation.reshape(2, -1))
        return jax.random.categorical(key, state["params"]["solver"][place, goal])

    def expected_success(self, world: World, state: State) -> jax.Array:
        return world.env.success_rates(softmax(state["params"]["solver"])).mean()

    def evaluate(self, world: World, state: State, key: jax.Array, episodes: int) -> dict[str, jax.Array]:
        exact = {"expected_success": self.expected_success(world, state)}
        return super().evaluate(world, state, key, episodes) | exact


def play(
    env: Navigation, logits: jax.Array, start: jax.Array, given: jax.Array, limit: jax.Array, key: jax.Array
) -> Turns:
    """Play one player's turns from the table of moves, since they start at `start` and not where `reset` would."""
    moves, thresholds = jnp.asarray(env.moves), softmax(logits).cumsum(-1)
    thresholds = thresholds[..., :-1] / thresholds[..., -1:]  # So that rounding never picks an impossible stop.

    def one_step(carry: Any, inputs: Any) -> Any:
        (place, stopped), (time, chance) = carry, inputs
        action = (chance[:, None] >= thresholds[place, given]).sum(-1)
        live = ~stopped & (time < limit)
        stopped |= live & (action == moves.shape[1] - 1)
        return (jnp.where(live, moves[place, action], place), stopped), (place, action, live)

    inputs = jnp.arange(env.horizon), jax.random.uniform(key, (env.horizon, len(start)))
    (last, stopped), (places, actions, mask) = jax.lax.scan(one_step, (start, jnp.zeros(len(start), bool)), inputs)
    return Turns(places, actions, mask, given, last, stopped)
