"""VICE, the examples that show it a task without a reward, and the soft Q-learning that it trains with."""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from rlx.config.schema import Size
from rlx.control import options
from rlx.control.algorithm import Algorithm, GivenData, Metrics, State
from rlx.control.collection import Actors, Replay, as_rows, collect, record_episodes
from rlx.control.networks import Categorical, Params, mlp, mlp_init, pick, value
from rlx.control.offline.experts import check_expert, find_expert
from rlx.control.offline.files import read_transitions
from rlx.control.updates import adam, gradient_step, repeat_updates, trainable
from rlx.control.world import Transition, World, fixed_horizon, flatten
from rlx.errors import UserError, blaming


class Move(NamedTuple):
    """A Transition without the true reward and the endings."""

    observation: jax.Array
    action: jax.Array
    next_observation: jax.Array


def as_moves(rollout: Transition) -> Move:
    return Move(rollout.observation, rollout.action, rollout.next_observation)


def goal_examples(world: World, key: jax.Array, count: int) -> jax.Array:
    with blaming("the environment's `goal_example(key)` must give one observation in JAX: it"):
        examples = jax.vmap(lambda key: flatten(world.env.goal_example(key)))(jax.random.split(key, count))
        return examples.reshape(count, world.observation_size)


def demonstrations(world: World, key: jax.Array, count: int) -> Transition:
    """Play whole episodes with the environment's expert, and return their rows."""
    if (expert := find_expert(world)) is None:
        raise UserError(
            "vice needs demonstrations from --data or from the environment's method `expert(observation)`. "
            "Without --positives demonstrations and --seed-replay, a method `goal_example(key)` is enough"
        )
    return as_rows(record_episodes(fixed_horizon(world), lambda obs, _: expert(obs), key, count)[0])


class SoftQ(Algorithm):
    """Soft Q-learning (arXiv:1702.08165) with discrete actions, for episodes that only a time limit stops.

    Q(s, a) <- r + gamma T log sum_a' exp(Q_target(s', a') / T),   pi = softmax(Q / T)
    """

    lr: options.LearningRate = 3e-3
    gamma: options.Discount = 0.9
    temperature: Annotated[float, Field(gt=0, description="The weight of the policy's entropy.")] = 0.3
    target_rate: Annotated[float, Field(gt=0, le=1, description="The target network's update rate.")] = 0.05
    hidden: options.Hidden = (64, 64)

    def init_q(self, world: World, key: jax.Array) -> State:
        params = mlp_init(key, [world.observation_size, *self.hidden, world.action_size], last_scale=0.01)
        return trainable(adam(self.lr), params) | {"target": params}

    def policy(self, params: Params, observation: jax.Array) -> Categorical:
        return Categorical(jax.nn.log_softmax(mlp(params, observation) / self.temperature))

    def update_q(self, state: State, *batch: jax.Array) -> tuple[State, Metrics]:
        observations, actions, next_observations, rewards = batch
        next_value = self.temperature * jax.nn.logsumexp(mlp(state["target"], next_observations) / self.temperature, -1)

        def loss(params: Params) -> Any:
            return jnp.mean((pick(mlp(params, observations), actions) - rewards - self.gamma * next_value) ** 2) / 2, {}

        learned, metrics = gradient_step(adam(self.lr), loss, state)
        target = optax.incremental_update(learned["params"], state["target"], self.target_rate)
        return learned | {"target": target}, metrics

    def act(self, world: World, state: State, observation: jax.Array, key: jax.Array) -> jax.Array:
        return self.policy(state["params"], observation).mode()


class VICE(SoftQ):
    """VICE (arXiv:1805.11686): the reward comes from telling examples of success from the states the policy visits.

    vice:             D = exp f(s) / (exp f(s) + pi(a|s)),  a ~ pi;   r = f(s')
    goal-classifier:  D = sigmoid f(s);                               r = log(D(s') + 1e-10)
    """

    default_env = "wall-maze"
    default_steps = 60
    takes_gymnasium = False

    discriminator: Annotated[
        Literal["vice", "goal-classifier"], Field(description="VICE's own, or the plain classifier of MEDAL++.")
    ] = "vice"
    positives: Annotated[
        Literal["goals", "demonstrations"], Field(description="Goal examples, or every state of each demonstration.")
    ] = "goals"
    data: Annotated[options.DataFile, Field(description="An .npz file of demonstrations, with D4RL's keys.")] = None
    goal_examples: Annotated[Size, Field(description="Goal examples that the environment is asked for.")] = 50
    demonstrations: Annotated[Size, Field(description="Episodes that the environment's expert plays.")] = 10
    seed_replay: Annotated[bool, Field(description="Start the replay buffer with the demonstrations.")] = False
    frozen: Annotated[bool, Field(description="Train the classifier in the first step only.")] = False
    mixup: Annotated[bool, Field(description="Train the classifier on blends of two states and their labels.")] = True
    classifier_lr: Annotated[float, Field(ge=0, description="The classifier's learning rate.")] = 3e-3
    first_classifier_updates: Annotated[Size, Field(description="The classifier's updates in the first step.")] = 200
    classifier_updates: Annotated[Size, Field(description="The classifier's updates in each later step.")] = 10
    envs: options.Envs = 8
    rollout_steps: options.RolloutSteps = 30
    updates_per_step: options.UpdatesPerStep = 50
    batch_transitions: options.BatchTransitions = 128
    replay_transitions: options.ReplayTransitions = 20_000

    def check(self, world: World) -> None:
        asks_for_goals = self.positives == "goals" and hasattr(world.env, "goal_example") and not self.data
        if not asks_for_goals:
            self.refuse_changes(["goal_examples"], "where the positives come from demonstrations")
        if self.data or (asks_for_goals and not self.seed_replay):
            self.refuse_changes(["demonstrations"], "with --data, or where the environment gives goal examples")
        if self.frozen:
            self.refuse_changes(["classifier_updates"], "with --frozen")
        if not self.data:
            check_expert(world)
            shown = jax.eval_shape(lambda: self.fixed_data(world, jax.random.PRNGKey(0)))["seeds"]
            self._require_room(len(shown.action) if self.seed_replay else 0)

    def read_data(self, world: World) -> GivenData | None:
        in_order_for = "--positives goals" if self.positives == "goals" else None
        given = read_transitions(self.data, world, in_order_for) if self.data else None
        self._require_room(given.facts["rows"] if given and self.seed_replay else 0)
        return given

    def fixed_data(self, world: World, key: jax.Array) -> Any:
        def shown() -> Transition:
            return world.data.rows if self.data else demonstrations(world, key, self.demonstrations)

        if self.positives == "demonstrations":
            positives = Replay.holding(shown().next_observation)
        elif hasattr(world.env, "goal_example") and not self.data:
            positives = Replay.holding(goal_examples(world, key, self.goal_examples))
        else:
            positives = Replay.holding(shown().next_observation, keep=shown().ended)
        return {"positives": positives, "seeds": as_moves(shown()) if self.seed_replay else None}

    def init(self, world: World, key: jax.Array) -> State:
        q_key, classifier_key, actors_key = jax.random.split(key, 3)
        classifier = mlp_init(classifier_key, [world.observation_size, *self.hidden, 1])
        obs = jnp.zeros(world.observation_size)
        replay = Replay.empty(Move(obs, jnp.int32(0), obs), self.replay_transitions)
        return self.init_q(world, q_key) | {
            "classifier": (classifier, adam(self.classifier_lr).init(classifier)),
            "actors": Actors.start(fixed_horizon(world), self.envs, actors_key),
            "replay": replay.add(world.data["seeds"]) if self.seed_replay else replay,
            "negatives": Replay.empty(obs, self.replay_transitions),  # Apart, so that no demonstration is one.
        }

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        rollout_key, fit_key, updates_key = jax.random.split(key, 3)

        def explore(observation: jax.Array, key: jax.Array) -> jax.Array:
            return self.policy(state["params"], observation).sample(key)

        held = fixed_horizon(world)
        actors, rollout, metrics = collect(held, state["actors"], explore, rollout_key, self.rollout_steps)
        moves, positives = as_rows(as_moves(rollout)), world.data["positives"]
        state = state | {
            "actors": actors,
            "replay": state["replay"].add(moves),
            "negatives": state["negatives"].add(moves.next_observation),
        }
        state["classifier"], metrics["classifier/loss"] = self.fit_classifier(state, positives, fit_key)

        def update(learned: State, batch: Move) -> tuple[State, Metrics]:
            return self.update_q(learned, *batch, self.reward(state, batch.next_observation))

        rows = state["replay"].sample(updates_key, self.updates_per_step * self.batch_transitions)
        batches = jax.tree.map(lambda x: x.reshape(self.updates_per_step, -1, *x.shape[1:]), rows)
        start = {name: state[name] for name in ("params", "target", "moments")}
        learned, losses = repeat_updates(update, start, batches)
        return state | learned, metrics | {
            "loss": losses["loss"],
            "entropy": self.policy(state["params"], moves.observation).entropy().mean(),
            "learned_reward": self.reward(state, moves.next_observation).mean(),
            "learned_reward/positives": self.reward(state, positives.sample(fit_key, self.batch_transitions)).mean(),
        }

    def reward(self, state: State, observation: jax.Array) -> jax.Array:
        score = value(state["classifier"][0], observation)
        return score if self.discriminator == "vice" else jnp.log(jax.nn.sigmoid(score) + 1e-10)

    def fit_classifier(self, state: State, positives: Replay, key: jax.Array) -> tuple[Any, jax.Array]:
        """Train the classifier, and return it with its optimizer's state, and its last loss."""

        def update(index: jax.Array, carry: Any) -> Any:
            batch_key, actions_key = jax.random.split(jax.random.fold_in(key, index))
            observations, labels = self.balanced_batch(positives, state["negatives"], batch_key)
            policy = self.policy(state["params"], observations)
            offset = policy.logprob(policy.sample(actions_key)) if self.discriminator == "vice" else 0

            def loss(params: Params) -> Any:
                return optax.sigmoid_binary_cross_entropy(value(params, observations) - offset, labels).mean(), {}

            (params, moments), _ = carry
            new, metrics = gradient_step(adam(self.classifier_lr), loss, {"params": params, "moments": moments})
            return (new["params"], new["moments"]), metrics["loss"]

        later = 0 if self.frozen else self.classifier_updates
        updates = jnp.where(state["step"] == 0, self.first_classifier_updates, later)
        return jax.lax.fori_loop(0, updates, update, (state["classifier"], jnp.nan))

    def balanced_batch(self, positives: Replay, negatives: Replay, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        positives_key, negatives_key, partners_key, shares_key = jax.random.split(key, 4)
        half = -(-self.batch_transitions // 2)
        drawn = [positives.sample(positives_key, half), negatives.sample(negatives_key, half)]
        rows = jnp.column_stack([jnp.concatenate(drawn), jnp.arange(2 * half) < half])
        if self.mixup:
            share = jax.random.uniform(shares_key, (2 * half, 1))  # Beta(1, 1)
            rows = share * rows + (1 - share) * jax.random.choice(partners_key, rows, (2 * half,))
        return rows[:, :-1], rows[:, -1]

    def _require_room(self, demonstrated: int) -> None:
        if self.replay_transitions < (needed := self.envs * self.rollout_steps + demonstrated):
            raise UserError(f"--replay-transitions must hold a rollout and what seeds it: {needed} or more")
