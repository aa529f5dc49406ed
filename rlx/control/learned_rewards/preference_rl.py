"""RL from preferences: a labeller of segments, an ensemble of rewards that fits its answers, and PPO on those."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from rlx import kernels
from rlx.config.schema import Size
from rlx.control import options
from rlx.control.algorithm import Metrics, State
from rlx.control.collection import Replay, as_rows, collect
from rlx.control.deep.ppo import PPO
from rlx.control.networks import Params, mlp_init, value
from rlx.control.updates import adam, gradient_step, repeat_updates, trainable
from rlx.control.world import Transition, World, fixed_horizon
from rlx.errors import UserError

_FIRST_L2, _L2_RANGE, _L2_FACTOR = 1e-3, (1e-6, 1e-1), 1.5
_LOSS_RATIOS = (1.1, 1.5)


class Comparison(NamedTuple):
    segments: jax.Array  # [2, steps, features]
    label: jax.Array  # 1 if the first is better, 0 if the second is, and 0.5 for a tie.


def features(world: World, rollout: Transition) -> jax.Array:
    """Return all that a learned reward sees: the observation, and the action as it was carried out."""
    action = world.within_bounds(rollout.action)
    encoded = jax.nn.one_hot(action, world.action_size) if world.is_discrete else action
    return jnp.concatenate([rollout.observation, encoded], -1)


def draw_pairs(key: jax.Array, ended: jax.Array, pairs: int, steps: int) -> jax.Array:
    """Draw indices `[pairs, 2, steps]` into the flattened rollout `[envs, time]`. A segment stays in one episode."""
    envs, time = ended.shape
    starts = time * jnp.arange(envs)[:, None] + jnp.arange(time - steps + 1)
    windows = starts.reshape(-1, 1) + jnp.arange(steps)
    is_whole = ~ended.reshape(-1)[windows[:, :-1]].any(-1)
    return jax.random.choice(key, windows, (pairs, 2), p=is_whole / is_whole.sum())


def synthetic_labels(true_rewards: jax.Array) -> jax.Array:
    """Label pairs of segments by their true rewards `[..., 2, steps]`, with no mistakes."""
    first, second = jnp.unstack(true_rewards.sum(-1), axis=-1)
    return (1 + jnp.sign(first - second)) / 2


def bootstrap_counts(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draw Poisson counts with mean 1, as in a large bootstrap resample, so that the data can grow. 1 in e is 0."""
    # By inverting the distribution function, because `jax.random.poisson` compiles two rejection loops.
    below = np.cumsum([1 / (math.e * math.factorial(n)) for n in range(10)])
    return jnp.sum(jax.random.uniform(key, (*shape, 1)) > below, -1)


def rewards(member: Params, inputs: jax.Array) -> jax.Array:
    return value(member, inputs, jax.nn.leaky_relu)


def ensemble_rewards(members: Params, inputs: jax.Array) -> jax.Array:
    """Average the rewards of `[N, features]`, each member normalised, since comparisons fix no offset or scale."""
    return kernels.group_normalize(jax.vmap(rewards, (0, None))(members, inputs)).mean(0)


def answer_logprobs(member: Params, segments: jax.Array, error_rate: float) -> jax.Array:
    """Return the log-probabilities `[..., 2]` that each segment is preferred, if `error_rate` of answers are random."""
    sums = rewards(member, segments).sum(-1)
    attentive = -kernels.bradley_terry_loss(sums, sums[..., ::-1])
    return jnp.logaddexp(jnp.log(error_rate / 2), jnp.log1p(-error_rate) + attentive)


def cross_entropy(member: Params, compared: Comparison, error_rate: float) -> jax.Array:
    first, second = jnp.unstack(answer_logprobs(member, compared.segments, error_rate), axis=-1)
    return -compared.label * first - (1 - compared.label) * second


def disagreement(members: Params, segments: jax.Array, error_rate: float) -> jax.Array:
    """Return the variance over members of the probability that the first segment is preferred."""
    return jnp.exp(jax.vmap(answer_logprobs, (0, None, None))(members, segments, error_rate)[..., 0]).var(0)


def adjusted_l2(l2: jax.Array, training_loss: jax.Array, validation_loss: jax.Array) -> jax.Array:
    """Steer the validation loss towards 1.1 to 1.5 times the training loss. A NaN loss changes nothing."""
    ratio, (low, high) = validation_loss / training_loss, _LOSS_RATIOS
    return jnp.clip(l2 * jnp.select([ratio > high, ratio < low], [_L2_FACTOR, 1 / _L2_FACTOR], 1), *_L2_RANGE)


class PreferenceRL(PPO):
    """RL from preferences (arXiv:1706.03741): PPO on a reward that is fitted to comparisons of its own segments.

    P(1 is preferred) = 0.05 + 0.9 sigmoid(sum r_k(segment 1) - sum r_k(segment 2)),   r = mean over k of z(r_k)
    """

    default_env = "ring"
    default_steps = 60
    takes_gymnasium = False
    suited_to = {"ring": {"lr": 3e-3, "gamma": 0.7, "hidden": (32, 32), "rollout_steps": 64}}

    labels: Annotated[Size, Field(description="Comparisons that the labeller answers in all.")] = 768
    queries: Annotated[
        Literal["disagreement", "random", "at-start"],
        Field(description="How pairs are chosen in training. at-start labels random ones before it, and none later."),
    ] = "disagreement"
    labelling_steps: Annotated[Size, Field(description="Steps over which the later labels are spread.")] = 40
    candidates: Annotated[Size, Field(description="Pairs drawn for each query by disagreement.")] = 10
    segment_steps: Annotated[Size, Field(description="The length of a segment.")] = 4
    members: Annotated[Size, Field(description="Reward models in the ensemble.")] = 3
    error_rate: Annotated[float, Field(ge=0, lt=1, description="The assumed share of random answers.")] = 0.1
    reward_hidden: Annotated[options.Hidden, Field(description="The widths of a reward model's layers.")] = (32, 32)
    reward_lr: Annotated[float, Field(ge=0, description="The reward models' learning rate.")] = 3e-3
    reward_updates: Annotated[Size, Field(description="The reward models' updates in a step of training.")] = 16
    batch_pairs: Annotated[Size, Field(description="The comparisons in an update of a reward model.")] = 32

    def check(self, world: World) -> None:
        super().check(world)
        if self.segment_steps > (longest := min(world.horizon, (self.rollout_steps + 1) // 2)):
            raise UserError(f"--segment-steps must fit in an episode and in half of --rollout-steps: {longest} at most")
        if self.queries == "disagreement" and self.members < 2:
            raise UserError("one reward model cannot disagree: give --members 2 or more, or --queries random")
        if self.queries != "disagreement":
            self.refuse_changes(["candidates"], f"with --queries {self.queries}")
        if self.queries == "at-start":
            self.refuse_changes(["labelling_steps"], "with --queries at-start")

    def init(self, world: World, key: jax.Array) -> State:
        ppo_key, members_key, counts_key = jax.random.split(key, 3)
        width = world.observation_size + world.action_size

        def member(key: jax.Array) -> State:
            params = mlp_init(key, [width, *self.reward_hidden, 1])
            return trainable(adam(self.reward_lr), params) | {"l2": _FIRST_L2}

        return super().init(fixed_horizon(world), ppo_key) | {
            "ensemble": jax.vmap(member)(jax.random.split(members_key, self.members)),
            "labelled": Replay.empty(Comparison(jnp.zeros((2, self.segment_steps, width)), jnp.zeros(())), self.labels),
            "resamples": bootstrap_counts(counts_key, (self.members, self.labels)),
        }

    def step(self, world: World, state: State, key: jax.Array) -> tuple[State, Metrics]:
        rollout_key, pairs_key, fit_key, ppo_key = jax.random.split(key, 4)
        held, explore = fixed_horizon(world), self.sampler(state)
        actors, rollout, metrics = collect(held, state["actors"], explore, rollout_key, self.rollout_steps)
        inputs = as_rows(features(world, rollout))
        labelled = self.ask(state, inputs, rollout, pairs_key)
        ensemble, fit = jax.vmap(self.fit_member, (0, None, 0, 0))(
            state["ensemble"], labelled, state["resamples"], jax.random.split(fit_key, self.members)
        )
        reward = ensemble_rewards(ensemble["params"], inputs)
        learned, more = self.learn(state, rollout._replace(reward=reward.reshape(rollout.reward.shape)), ppo_key)
        correlation = jnp.corrcoef(reward, rollout.reward.ravel())[0, 1]
        metrics |= {"labels": labelled.size, "reward_model/correlation": correlation}
        changed = {"actors": actors, "labelled": labelled, "ensemble": ensemble}
        return learned | changed, metrics | more | jax.tree.map(jnp.nanmean, fit)

    def ask(self, state: State, inputs: jax.Array, rollout: Transition, key: jax.Array) -> Replay:
        """Add the comparisons that are due. The first step's are random, because no member has an opinion yet."""
        first = self.labels if self.queries == "at-start" else math.ceil(self.labels / 4)
        per_step = (self.labels - first) / self.labelling_steps
        due = jnp.minimum(first + jnp.round(per_step * state["step"]), self.labels) - state["labelled"].size
        max_due = max(first, math.ceil(per_step))
        drawn = max(max_due, self.candidates * math.ceil(per_step)) if self.queries == "disagreement" else max_due
        places = draw_pairs(key, rollout.ended, drawn, self.segment_steps)
        if self.queries == "disagreement":
            disputes = disagreement(state["ensemble"]["params"], inputs[places], self.error_rate)
            is_candidate = (state["step"] > 0) & (jnp.arange(drawn) < self.candidates * due)
            places = places[jax.lax.top_k(jnp.where(is_candidate, disputes, -1), max_due)[1]]
        answered = Comparison(inputs[places], synthetic_labels(rollout.reward.ravel()[places]))
        return state["labelled"].add(answered, keep=jnp.arange(max_due) < due)

    def fit_member(self, member: State, labelled: Replay, counts: jax.Array, key: jax.Array) -> tuple[State, Metrics]:
        is_labelled = jnp.arange(self.labels) < labelled.size
        weights = jnp.where(is_labelled, counts, 0.0)

        def update(fitted: State, places: jax.Array) -> tuple[State, Metrics]:
            batch = jax.tree.map(lambda x: x[places], labelled.rows)

            def loss(params: Params) -> Any:
                penalty = member["l2"] * optax.tree.norm(params, squared=True)
                return cross_entropy(params, batch, self.error_rate).mean() + penalty, {}

            return gradient_step(adam(self.reward_lr), loss, fitted)

        batches = jax.random.choice(key, self.labels, (self.reward_updates, self.batch_pairs), p=weights)
        fitted, _ = repeat_updates(update, {"params": member["params"], "moments": member["moments"]}, batches)
        losses = cross_entropy(fitted["params"], labelled.rows, self.error_rate)
        training, validation = losses @ weights / weights.sum(), losses.mean(where=is_labelled & (counts == 0))
        l2 = adjusted_l2(member["l2"], training, validation)
        metrics = {"reward_model/loss": training, "reward_model/validation_loss": validation, "reward_model/l2": l2}
        return fitted | {"l2": l2}, metrics
