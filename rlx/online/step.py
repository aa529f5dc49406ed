"""The compiled pieces of an online step. Each is written for one member, and shared by all who have its shapes."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.generation.engine import Completions, generate
from rlx.models.architecture import Architecture
from rlx.models.base import Prompts
from rlx.models.network import Params
from rlx.online import critic, off_policy
from rlx.online.parts import Estimate, Keep, Metrics, Sizes
from rlx.online.routing import load_metrics
from rlx.online.update import Estimated, Settings, State, Updater
from rlx.parallel import devices
from rlx.parallel.members import largest_of_members, repeat
from rlx.rollout.episodes import sample_turn
from rlx.rollout.grading import Grader, Scores
from rlx.rollout.rollout import Rollout, rollout_metrics
from rlx.supervised.learner import Frozen

_MAX_STEPS_PER_CALL = 32
_MAX_TOKENS_PER_CALL = 2**19  # A call returns every step's rollout.


class Round(NamedTuple):
    """A batch of prompts, sampled and scored. A step takes one, unless its recipe drops groups."""

    ids: Any
    prompts: Prompts
    completions: Completions
    scores: Scores
    hindsight: Prompts | None = None
    columns: dict[str, Any] | None = None


class Pool(NamedTuple):
    """A batch of fixed shape, filled round by round with the groups that a recipe keeps."""

    rollout: Rollout  # The kept groups come first.
    kept: jax.Array  # [B]
    rewards: jax.Array  # [B, G, K], as the functions gave them.
    origins: jax.Array  # [B]: each group's number among all that the step has sampled.
    rounds: jax.Array
    metrics: Metrics  # Of the first round, which no filter has touched, but with the tokens of every round.

    def wants_more(self, keep: Keep) -> jax.Array:
        return ~self.kept.all(-1) & (self.rounds < keep.max_rounds)

    def joined(self, new: "Pool", keep: Keep) -> "Pool":
        """Add a round. A full pool stays as it is, since other members of a sweep may need more rounds than it."""
        # Before its first round, a compiled loop's pool holds only zeros.
        ranks = jnp.concatenate([jnp.where(self.rounds == 0, 2, ~self.kept), ~new.kept])
        order = jnp.argsort(ranks, stable=True)[: len(self.kept)]
        new = new._replace(origins=new.origins + self.rounds * len(self.kept))
        groups = jax.tree.map(lambda *both: jnp.concatenate(both)[order], self[:4], new[:4])
        metrics = jax.tree.map(lambda old, now: jnp.where(self.rounds == 0, now, old), self.metrics, new.metrics)
        metrics = {**metrics, "sampled_tokens": self.metrics["sampled_tokens"] + new.metrics["sampled_tokens"]}
        fuller = Pool._make((*groups, self.rounds + 1, metrics))
        return jax.tree.map(lambda now, old: jnp.where(self.wants_more(keep), now, old), fuller, self)

    def batch(self) -> Rollout:
        """Return the rollout. Where the rounds ran out, the groups that were not kept have no tokens or scores."""
        kept, rollout = self.kept[:, None], self.rollout
        return rollout.replace(
            mask=rollout.mask & kept[..., None],
            rewards=jnp.where(kept[..., None], rollout.rewards, jnp.nan),
            total_reward=jnp.where(kept, rollout.total_reward, jnp.nan),
        )


class Trained(NamedTuple):
    """What a step trained on."""

    pool: Pool
    advantages: jax.Array
    shaped_reward: jax.Array | None  # [B, G], where the recipe adds to the rewards.


class Step:
    """The compiled functions of a step, which take and return arrays with a member axis."""

    def __init__(self, updater: Updater, grader: Grader) -> None:
        self.updater, self.grader = updater, grader
        self.start: Callable[..., Any] = devices.compile_step(self._start, donate=1)
        self.sample: Callable[..., Any] = devices.compile_step(self._sample)
        self.sample_turn: Callable[..., Any] = devices.compile_step(self._sample_turn, donate=4)
        self.stale_weights: Callable[..., Any] = devices.compile_step(off_policy.stale_weights)
        self.collect: Callable[..., Any] = devices.compile_step(self._collect)
        self.learn: Callable[..., Any] = devices.compile_step(self._learn, donate=2)
        self.repeat: Callable[..., Any] = devices.compile_step(self._repeat, donate=2)
        self.explain: Callable[..., Any] = devices.compile_step(self._explain)
        self.cache: dict[Hashable, Any] = {}  # For a part's `before_training`, across the runs that share this step.

    def _start(self, settings: Settings, params: Params, key: jax.Array) -> State:
        recipe, optimizer = settings.recipe, settings.optimizer
        sizes = Sizes(self.updater.network.architecture.width, settings.decoding.max_new_tokens)
        parts = (recipe.advantages.init(sizes), tuple(part.init() for part in recipe.shaping))
        estimator, shaping = as_arrays(parts)
        state = State(params, optimizer.init(params), estimator, key, jnp.int32(0), jnp.int32(0), shaping)
        if recipe.critic is not None:
            state = state._replace(critic=critic.first_state(self.updater.network, params, optimizer))
        if recipe.reset_reference_every is not None:
            state = state._replace(reference=jax.tree.map(jnp.copy, params))
        return state._replace(past=off_policy.first_ring(params, self.updater.staleness))

    def state_shapes(self, settings: Settings, params: Params) -> State:
        return jax.eval_shape(self._start, settings, params, jax.random.PRNGKey(0))

    def _sample(
        self, settings: Settings, frozen: Frozen, state: State, prompts: Prompts, rounds_done: Any
    ) -> Completions:
        model, first = self.over(frozen).network.bind(state.params), rounds_done * len(prompts.tokens)
        return generate(model, prompts, _step_keys(state)[0], settings.decoding, self.grader.stopping, first)

    def _sample_turn(
        self, settings: Settings, frozen: Frozen, state: State, first: Any, context: Any, given: Any
    ) -> Any:
        assert self.grader.dialogue is not None
        model, key = self.over(frozen).network.bind(state.params), _step_keys(state)[0]
        return sample_turn(self.grader.dialogue, model, context, given, key, settings.decoding, first)

    def _collect(self, settings: Settings, pool: Pool | None, new: Round) -> tuple[Pool, Rollout]:
        """Add a round to the pool. Return that, and the round's own rollout."""
        rewards, raw, keep = self.grader.rewards, new.scores.rewards, settings.recipe.keep
        composed = settings.composition(raw)
        rollout = Rollout(
            prompt_ids=new.ids,
            prompts=new.prompts,
            **new.completions._asdict(),
            correct=rewards.passes(raw)[..., rewards.correct_index],
            rewards=composed.rewards,
            total_reward=composed.total,
            reward_weights=jnp.broadcast_to(settings.composition.weights, (len(raw), raw.shape[-1])),
            step_rewards=new.scores.step_rewards,
            hindsight=new.hindsight,
            columns=new.columns,
        )
        metrics = rollout_metrics(rollout) | settings.composition.metrics(raw, rewards.names)
        if isinstance(a := self.updater.network.architecture, Architecture) and a.experts:
            metrics |= load_metrics(rollout, a.experts)
        # What is not scored is not wrong.
        metrics["correct"] /= 1 - metrics[f"rewards/{rewards.correct_name}/unscored"]
        kept = keep(rollout) if keep else jnp.ones(len(raw), bool)
        alone = Pool(rollout, kept, raw, jnp.arange(len(raw)), jnp.int32(1), metrics)
        return alone if pool is None or keep is None else pool.joined(alone, keep), rollout

    def _learn(
        self, settings: Settings, frozen: Frozen, state: State, pool: Pool
    ) -> tuple[State, tuple[Metrics, Trained]]:
        """Take one step of online RL on a scored rollout."""
        updater, recipe, past = self.over(frozen), settings.recipe, state.past
        state, batch, estimate = self._estimate(settings, frozen, state, pool)
        past = off_policy.with_weights(past, state.step, state.params)
        state, metrics = updater.update_policy(settings, state._replace(past=None), batch, _step_keys(state)[1])
        if recipe.keep is not None:
            metrics = {**metrics, "sampling/rounds": pool.rounds, "sampling/batch_filled": pool.kept.mean()}
        # A stale rollout's prompts are chosen before the steps ahead of it have shown how many rounds they need.
        rounds = recipe.keep.max_rounds if recipe.keep and updater.staleness else pool.rounds
        state = state._replace(step=state.step + 1, prompts_drawn=state.prompts_drawn + rounds * len(pool.kept))
        shaped = batch.rollout.total_reward if any(part.adds_reward for part in recipe.shaping) else None
        trained = Trained(
            pool._replace(rollout=pool.rollout.replace(experts=None), metrics={}), estimate.advantages, shaped
        )
        return state._replace(past=past), ({**pool.metrics, **metrics, **estimate.metrics}, trained)

    def _estimate(
        self, settings: Settings, frozen: Frozen, state: State, pool: Pool
    ) -> tuple[State, Estimated, Estimate]:
        reference, teacher = frozen.get("reference"), frozen.get("teacher")
        return self.over(frozen).estimate_advantages(settings, reference, state, pool.batch(), teacher)

    def _explain(self, settings: Settings, frozen: Frozen, state: State, pool: Pool) -> dict[str, jax.Array]:
        """Return what a step would credit each token with, `[B, G, T]`."""
        _, batch, estimate = self._estimate(settings, frozen, state, pool)
        details = {name: x for name, x in estimate.details.items() if jnp.shape(x) == batch.rollout.mask.shape}
        return {**details, "advantage": jnp.where(batch.rollout.mask, estimate.advantages, 0)}

    def over(self, frozen: Frozen) -> Updater:
        """Return the updater, with any LoRA adapter laid over its base."""
        return dataclasses.replace(self.updater, network=self.updater.network.over(frozen.get("base")))

    def _repeat(
        self, settings: Settings, frozen: Frozen, state: State, table: Any, ids: jax.Array, count: jax.Array
    ) -> tuple[State, tuple[Metrics, Trained]]:
        """Take `count` whole steps, for rewards that are written in JAX. `ids` has each round's prompts."""
        first_drawn, keep = state.prompts_drawn, settings.recipe.keep

        @jax.jit  # These two are traced once, for their shapes and for their loops.
        def one_round(state: State, rounds_done: jax.Array) -> Round:
            chosen = ids[(state.prompts_drawn - first_drawn) // ids.shape[1] + rounds_done]
            prompts, prompt_bytes, columns = jax.tree.map(lambda x: x[chosen], table)
            completions = self._sample(settings, frozen, state, prompts, rounds_done)
            scores = self.grader.compiled(prompt_bytes, completions)
            return Round(chosen, prompts, completions, scores, columns=columns)

        def collect(state: State) -> Pool:
            state = state._replace(params=off_policy.stale_weights(state.params, state.past, state.step), past=None)

            def first_round() -> Pool:
                return self._collect(settings, None, one_round(state, jnp.int32(0)))[0]

            if keep is None:
                return first_round()
            return jax.lax.while_loop(
                lambda pool: largest_of_members(pool.wants_more(keep)),
                lambda pool: self._collect(settings, pool, one_round(state, pool.rounds))[0],
                jax.tree.map(jnp.zeros_like, jax.eval_shape(first_round)),
            )

        most = len(ids) // (keep.max_rounds if keep else 1)
        return repeat(lambda state: self._learn(settings, frozen, state, collect(state)), state, count, most)


def steps_per_call(tokens_per_step: int) -> int:
    """Return the most steps that one call of `Step.repeat` should take."""
    return max(1, min(_MAX_STEPS_PER_CALL, _MAX_TOKENS_PER_CALL // tokens_per_step))


def as_arrays(state: Any) -> Any:
    """Make every leaf of a part's state an array of a fixed dtype, as a compiled loop needs."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), state)


def _step_keys(state: State) -> jax.Array:
    """Return this step's keys: one to sample with, and one to shuffle minibatches."""
    return jax.random.split(jax.random.fold_in(state.key, state.step))
