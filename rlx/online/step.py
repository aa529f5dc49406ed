"""The compiled pieces of an online step. Each is written for one member, and shared by all who have its shapes."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.generation.engine import Completions, generate
from rlx.models.base import Prompts
from rlx.models.network import Params
from rlx.online import critic
from rlx.online.recipe import Keep, Metrics, Sizes
from rlx.online.update import Settings, State, Updater
from rlx.parallel import devices
from rlx.parallel.members import largest_of_members, repeat
from rlx.rollout.episodes import sample_turn
from rlx.rollout.grading import Grader, Scores
from rlx.rollout.rollout import Rollout, rollout_metrics
from rlx.supervised.learner import Frozen

MAX_STEPS_PER_CALL = 32


class Round(NamedTuple):
    """A batch of prompts, sampled and scored. A step takes one, unless its recipe drops groups."""

    ids: Any
    prompts: Prompts
    completions: Completions
    scores: Scores
    hindsight: Prompts | None = None


class Pool(NamedTuple):
    """A batch of fixed shape, filled round by round with the groups that a recipe keeps."""

    rollout: Rollout  # The kept groups come first.
    kept: jax.Array  # [B]
    rounds: jax.Array
    metrics: Metrics  # Of the first round, which no filter has touched, but with the tokens of every round.

    def wants_more(self, keep: Keep) -> jax.Array:
        return ~self.kept.all(-1) & (self.rounds < keep.max_rounds)

    def joined(self, new: "Pool", keep: Keep) -> "Pool":
        """Add a round. A full pool stays as it is, since other members of a sweep may need more rounds than it."""
        kept = jnp.concatenate([self.kept, new.kept])
        order = jnp.argsort(~kept, stable=True)[: len(self.kept)]
        rollout = jax.tree.map(lambda *both: jnp.concatenate(both)[order], self.rollout, new.rollout)
        metrics = jax.tree.map(lambda old, now: jnp.where(self.rounds == 0, now, old), self.metrics, new.metrics)
        metrics = {**metrics, "sampled_tokens": self.metrics["sampled_tokens"] + new.metrics["sampled_tokens"]}
        fuller = Pool(rollout, kept[order], self.rounds + 1, metrics)
        return jax.tree.map(lambda now, old: jnp.where(self.wants_more(keep), now, old), fuller, self)

    def batch(self) -> Rollout:
        """Return the rollout. Where the rounds ran out, the groups that were not kept have no tokens or scores."""
        kept, rollout = self.kept[:, None], self.rollout
        return rollout.replace(
            mask=rollout.mask & kept[..., None],
            rewards=jnp.where(kept[..., None], rollout.rewards, jnp.nan),
            total_reward=jnp.where(kept, rollout.total_reward, jnp.nan),
        )


class Step:
    """The compiled functions of a step, which take and return arrays with a member axis."""

    def __init__(self, updater: Updater, grader: Grader) -> None:
        self.updater, self.grader = updater, grader
        self.start: Callable[..., Any] = devices.compile_step(self._start, donate=1)
        self.sample: Callable[..., Any] = devices.compile_step(self._sample)
        self.sample_turn: Callable[..., Any] = devices.compile_step(self._sample_turn, donate=4)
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
        return state

    def state_shapes(self, settings: Settings) -> State:
        return jax.eval_shape(self._start, settings, self.updater.network.shapes, jax.random.PRNGKey(0))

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

    def _collect(self, settings: Settings, pool: Pool | None, new: Round) -> Pool:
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
        )
        metrics = rollout_metrics(rollout) | settings.composition.metrics(raw, rewards.names)
        # What is not scored is not wrong.
        metrics["correct"] /= 1 - metrics[f"rewards/{rewards.correct_name}/unscored"]
        alone = Pool(rollout, keep(rollout) if keep else jnp.ones(len(raw), bool), jnp.int32(1), metrics)
        return alone if pool is None or keep is None else pool.joined(alone, keep)

    def _step(
        self, settings: Settings, frozen: Frozen, state: State, collect: Callable[[State], Pool]
    ) -> tuple[State, Metrics]:
        """Take one step of online RL. `collect` samples and scores on the device, or hands over what the host has."""
        updater = self.over(frozen)
        pool = collect(state)
        state, batch, estimate = updater.estimate_advantages(settings, frozen.get("reference"), state, pool.batch())
        state, metrics = updater.update_policy(settings, state, batch, _step_keys(state)[1])
        if settings.recipe.keep is not None:
            metrics = {**metrics, "sampling/rounds": pool.rounds, "sampling/batch_filled": pool.kept.mean()}
        drawn = state.prompts_drawn + pool.rounds * len(pool.kept)
        return state._replace(step=state.step + 1, prompts_drawn=drawn), {**pool.metrics, **metrics, **estimate.metrics}

    def _learn(self, settings: Settings, frozen: Frozen, state: State, pool: Pool) -> tuple[State, Metrics]:
        return self._step(settings, frozen, state, lambda _: pool)

    def _explain(self, settings: Settings, frozen: Frozen, state: State, pool: Pool) -> dict[str, jax.Array]:
        """Return what a step would credit each token with, `[B, G, T]`."""
        _, batch, estimate = self.over(frozen).estimate_advantages(
            settings, frozen.get("reference"), state, pool.batch()
        )
        return {**estimate.details, "advantage": jnp.where(batch.rollout.mask, estimate.advantages, 0)}

    def over(self, frozen: Frozen) -> Updater:
        """Return the updater, with any LoRA adapter laid over its base."""
        return dataclasses.replace(self.updater, network=self.updater.network.over(frozen.get("base")))

    def _repeat(
        self, settings: Settings, frozen: Frozen, state: State, table: Any, ids: jax.Array, count: jax.Array
    ) -> tuple[State, Metrics]:
        """Take `count` whole steps, for rewards that are written in JAX. `ids` has each round's prompts."""
        first_drawn, keep = state.prompts_drawn, settings.recipe.keep

        @jax.jit  # These two are traced once, for their shapes and for their loops.
        def one_round(state: State, rounds_done: jax.Array) -> Round:
            chosen = ids[(state.prompts_drawn - first_drawn) // ids.shape[1] + rounds_done]
            prompts, prompt_bytes = jax.tree.map(lambda x: x[chosen], table)
            completions = self._sample(settings, frozen, state, prompts, rounds_done)
            return Round(chosen, prompts, completions, self.grader.compiled(prompt_bytes, completions))

        def collect(state: State) -> Pool:
            def first_round() -> Pool:
                return self._collect(settings, None, one_round(state, jnp.int32(0)))

            if keep is None:
                return first_round()
            return jax.lax.while_loop(
                lambda pool: largest_of_members(pool.wants_more(keep)),
                lambda pool: self._collect(settings, pool, one_round(state, pool.rounds)),
                jax.tree.map(jnp.zeros_like, jax.eval_shape(first_round)),
            )

        return repeat(lambda state: self._step(settings, frozen, state, collect), state, count, MAX_STEPS_PER_CALL)


def as_arrays(state: Any) -> Any:
    """Make every leaf of a part's state an array of a fixed dtype, as a compiled loop needs."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), state)


def _step_keys(state: State) -> jax.Array:
    """Return this step's keys: one to sample with, and one to shuffle minibatches."""
    return jax.random.split(jax.random.fold_in(state.key, state.step))
