"""From a scored rollout to new weights, for any recipe."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx import kernels
from rlx.models.logprobs import completion_logprobs
from rlx.models.network import Network, Params
from rlx.online.recipe import Metrics, Models, Recipe, Tokens
from rlx.online.rollout import Rollout
from rlx.online.sampler import Decoding
from rlx.run import devices
from rlx.run.optimizer import Optimizer


class Settings(NamedTuple):
    """The options in which members may differ. They are arguments of the compiled step, not part of it."""

    recipe: Recipe
    optimizer: Optimizer
    decoding: Decoding
    reward_weights: Any


class State(NamedTuple):
    params: Params
    optimizer: Any
    estimator: Any
    key: jax.Array
    step: jax.Array
    prompts_drawn: jax.Array


class _Batch(NamedTuple):
    rollout: Rollout
    advantages: jax.Array
    old_logp: jax.Array | None  # None for a single update, whose own log-probabilities are the old ones.
    ref_logp: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Updater:
    """Makes `epochs` x `minibatches` updates from a rollout, inside a step from `devices.compile_step`."""

    network: Network
    epochs: int = 1
    minibatches: int = 1
    microbatches: int = 1

    def __call__(
        self, settings: Settings, reference: Params | None, state: State, rollout: Rollout, key: jax.Array
    ) -> tuple[State, Metrics]:
        def logprobs_of_all(params: Params) -> jax.Array:
            return devices.map_rows(lambda rows: self._logprobs(settings, params, rows), rollout, self.microbatches)

        def update(state: State, minibatch: _Batch) -> tuple[State, Metrics]:
            gradients, metrics = self._gradients(settings, state.params, minibatch)
            params, optimizer, more = settings.optimizer.apply(gradients, state.optimizer, state.params, state.step)
            return state._replace(params=params, optimizer=optimizer), {**metrics, **more}

        models = Models(self.network.bind(state.params), None if reference is None else self.network.bind(reference))
        estimate = settings.recipe.advantages(rollout, state.estimator, models)
        ref_logp = None if reference is None else logprobs_of_all(reference)
        if self.epochs * self.minibatches == 1:
            state, metrics = update(state, _Batch(rollout, estimate.advantages, None, ref_logp))
        else:
            # Not the sampler's: in bfloat16 they differ from the trainer's by more than a tight clip range.
            batch = _Batch(rollout, estimate.advantages, logprobs_of_all(state.params), ref_logp)
            groups = len(rollout.prompt_ids)
            orders = jax.vmap(lambda k: jax.random.permutation(k, groups))(jax.random.split(key, self.epochs))
            minibatches = jax.tree.map(lambda x: x[orders.reshape(-1, groups // self.minibatches)], batch)
            state, metrics = jax.lax.scan(update, state, minibatches)
            metrics = jax.tree.map(jnp.mean, metrics)
        return state._replace(estimator=estimate.state), {**metrics, **estimate.metrics}

    def _logprobs(self, settings: Settings, params: Params, rollout: Rollout) -> jax.Array:
        model, temperature = self.network.bind(params), settings.decoding.temperature
        return jnp.where(rollout.mask, completion_logprobs(model, rollout.prompts, rollout.tokens, temperature), 0)

    def _gradients(self, settings: Settings, params: Params, minibatch: _Batch) -> tuple[Params, Metrics]:
        recipe, mask = settings.recipe, minibatch.rollout.mask
        recipe_weights = kernels.token_weights(mask, recipe.weighting)
        weights = [term.weights(minibatch.rollout, recipe_weights) for term in recipe.terms]

        def loss_of(params: Params, rows: _Batch, weights: list[jax.Array], mean_weights: jax.Array) -> Any:
            logp = self._logprobs(settings, params, rows.rollout)
            old_logp = jax.lax.stop_gradient(logp) if rows.old_logp is None else rows.old_logp
            tokens = Tokens(logp, old_logp, rows.ref_logp, rows.advantages, rows.rollout.mask)
            loss = jnp.float32(0)
            per_token = {"sampling/sampling_logp_difference/mean": jnp.abs(old_logp - rows.rollout.logprobs)}
            for term, term_weights in zip(recipe.terms, weights, strict=True):
                token_loss, term_metrics = term(tokens)
                loss += jnp.sum(term_weights * jnp.where(tokens.mask, token_loss, 0))
                per_token |= term_metrics
            means = {name: jnp.sum(mean_weights * jnp.where(tokens.mask, x, 0)) for name, x in per_token.items()}
            return loss, {"loss": loss, **means}

        return devices.sum_over_rows(
            lambda rows: jax.grad(loss_of, has_aux=True)(params, *rows),
            (minibatch, weights, kernels.token_weights(mask, "token")),
            self.microbatches,
        )
