"""Turn a scored rollout into new weights, for any recipe."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from rlx import kernels
from rlx.generation.decoding import Decoding
from rlx.models.base import LanguageModel
from rlx.models.logprobs import Head, logprob_and_entropy_head, logprob_head, logprobs, token_outputs, with_old_policy
from rlx.models.network import Network, Params
from rlx.models.routing import AfterSampling
from rlx.online import critic
from rlx.online.curriculum import Tally
from rlx.online.off_policy import Correction, gap_metrics, stale_weights
from rlx.online.parts import Estimate, Metrics, Models, Tokens
from rlx.online.recipe import Recipe
from rlx.online.routing import change_metrics
from rlx.rewards.composition import Composition
from rlx.rollout.rollout import Rollout, masked_mean
from rlx.training.optimizer import Optimizer
from rlx.training.update import TrainState, update

_LOSS_STREAM = 2**31 - 1  # Past the number of any epoch, whose shuffles come from the same key.
_OUTPUTS = ("logp", "entropy", "sums")  # A head gives the first, the first two, or all.


class Settings(NamedTuple):
    """The options in which members may differ. They are arguments of the compiled step, not part of it."""

    recipe: Recipe
    optimizer: Optimizer
    decoding: Decoding
    composition: Composition
    steps: int = 1  # Of the whole run, which reward functions are told.
    correction: Correction | None = None


class State(NamedTuple):
    """All that changes as a run trains. A checkpoint's keys are these names."""

    params: Params
    optimizer: Any
    estimator: Any
    key: jax.Array
    step: jax.Array
    prompts_drawn: jax.Array
    shaping: tuple[Any, ...] = ()
    critic: TrainState | None = None
    reference: Params | None = None  # Only one that is reset. A fixed one is among the learner's frozen weights.
    refitted: Any = None  # A reward model that is refitted between steps. A step only passes it on.
    past: Params | None = None  # With staleness, the ring of earlier weights.
    tallies: tuple[Tally, Tally] | None = None  # For a curriculum, before and after the last step. Kept on the host.


class Estimated(NamedTuple):
    """A rollout as the recipe has shaped it, with what an update needs besides."""

    rollout: Rollout
    advantages: jax.Array
    returns: jax.Array | None
    sampler_logprobs: jax.Array
    details: Metrics
    old_params: Params | None = None  # Those of `rollout.logprobs`, if a term needs "vocabulary".


@dataclasses.dataclass(frozen=True)
class Updater:
    """The learning half of a step, which estimates advantages and makes `epochs` x `minibatches` updates."""

    is_shared_by_value: ClassVar[bool] = True
    network: Network
    epochs: int = 1
    minibatches: int = 1
    microbatches: int = 1
    staleness: int = 0
    teacher: Network | None = None
    teacher_microbatches: int = 1
    replays_routing: bool = False

    @property
    def has_one_update(self) -> bool:
        return self.epochs * self.minibatches == 1

    @property
    def is_on_policy(self) -> bool:
        """Whether there is a single update, of the very weights that sampled."""
        return self.has_one_update and not self.staleness

    def is_old_stale(self, settings: Settings) -> bool:
        """Tell whether ratios are taken against a stale sampler. A correction covers that part of the way itself."""
        return self.staleness > 0 and settings.correction is None

    def models(self, reference: Params | None, state: State, is_stale: bool = False) -> Models:
        reference = reference if state.reference is None else state.reference
        bound = None if reference is None else self.network.bind(reference)
        policy = stale_weights(state.params, state.past, state.step) if is_stale else state.params
        return Models(self.network.bind(policy), bound, self.microbatches * self.minibatches)

    def estimate_advantages(
        self, settings: Settings, reference: Params | None, state: State, rollout: Rollout, teacher: Any = None
    ) -> tuple[State, Estimated, Estimate]:
        """Score the rollout under the models that the recipe needs, shape its rewards, and call the estimator."""
        is_stale, sequences, sampler_logprobs = self.is_old_stale(settings), rollout.sequences, rollout.logprobs
        models = self.models(reference, state, is_stale)

        def under(model: LanguageModel, microbatches: int = models.microbatches) -> jax.Array:
            return logprobs(model, *sequences, settings.decoding.temperature, microbatches)

        if not (self.is_on_policy or is_stale):  # In bfloat16 the sampler's are off by more than a tight clip range.
            policy = self._over(rollout, models.policy, logprob_head(models.policy, settings.decoding.temperature))
            rollout = rollout.replace(logprobs=token_outputs(*policy, sequences, models.microbatches)["logp"])
        if models.reference is not None:
            rollout = rollout.replace(ref_logprobs=under(models.reference))
        if self.teacher is not None:
            rollout = rollout.replace(teacher_logprobs=under(self.teacher.bind(teacher), self.teacher_microbatches))
        if state.critic is not None:
            values = token_outputs(*critic.bind(self.network, state.critic.params), sequences, models.microbatches)
            rollout = rollout.replace(values=values)
        metrics, shaping = dict[str, jax.Array](), []
        for part, before in zip(settings.recipe.shaping, state.shaping, strict=True):
            rollout, after, more = part(rollout, before)
            metrics |= more
            shaping.append(after)
        estimate = settings.recipe.advantages(rollout, state.estimator, models)
        if rollout.values is not None and estimate.returns is not None:
            explained = critic.explained_variance(rollout.values, estimate.returns, rollout.scored_mask)
            metrics["critic/explained_variance"] = explained
        state = state._replace(estimator=estimate.state, shaping=tuple(shaping))
        batch = Estimated(rollout, estimate.advantages, estimate.returns, sampler_logprobs, dict(estimate.details))
        if "vocabulary" in settings.recipe.needs:
            old_params = stale_weights(state.params, state.past if is_stale else None, state.step)
            batch = batch._replace(old_params=old_params)
        return state, batch, estimate._replace(metrics={**metrics, **estimate.metrics})

    def update_policy(
        self, settings: Settings, state: State, batch: Estimated, key: jax.Array
    ) -> tuple[State, Metrics]:
        """Update the policy, and any critic, on each minibatch in turn."""
        loss_keys = jax.random.split(jax.random.fold_in(key, _LOSS_STREAM), self.epochs * self.minibatches)
        update_once, batch = (
            functools.partial(self._update, settings, batch.old_params),
            batch._replace(old_params=None),
        )
        if self.has_one_update:
            state, metrics = update_once(state, (batch, loss_keys[0]))
        else:
            groups = len(batch.rollout.prompt_ids)
            orders = jax.vmap(lambda k: jax.random.permutation(k, groups))(jax.random.split(key, self.epochs))
            minibatches = jax.tree.map(lambda x: x[orders.reshape(-1, groups // self.minibatches)], batch)
            state, metrics = jax.lax.scan(update_once, state, (minibatches, loss_keys))
            metrics = jax.tree.map(jnp.mean, metrics)
        if (every := settings.recipe.reset_reference_every) is not None and state.reference is not None:
            state = state._replace(reference=_either((state.step + 1) % every == 0, state.params, state.reference))
        return state, metrics

    def _update(
        self, settings: Settings, old_params: Params | None, state: State, given: tuple[Estimated, jax.Array]
    ) -> tuple[State, Metrics]:
        minibatch, key = given
        recipe, rollout, before = settings.recipe, minibatch.rollout, state
        descend = functools.partial(
            update,
            batch=rollout.sequences,
            optimizer=settings.optimizer,
            step=state.step,
            microbatches=self.microbatches,
        )
        known = self._known_outputs(recipe, minibatch)
        policy = descend(
            functools.partial(self._loss, settings, minibatch, state.step, key),
            functools.partial(self._bind, settings, old_params, rollout),
            TrainState(state.params, state.optimizer),
            known=known,
            is_guess=known is not None and not self.is_on_policy,
        )
        if self.has_one_update or self.is_old_stale(settings):
            gap = gap_metrics(policy.outputs["logp"], minibatch.sampler_logprobs, policy.computed)
        else:
            gap = gap_metrics(rollout.logprobs, minibatch.sampler_logprobs, rollout.mask)
        metrics = policy.metrics | gap
        if rollout.experts is not None:
            metrics |= change_metrics(policy.outputs["changed"], policy.computed)
        state = state._replace(**policy.state._asdict())
        if recipe.critic is not None:
            assert minibatch.returns is not None and before.critic is not None
            fitted = descend(
                functools.partial(critic.loss, recipe.critic, rollout, minibatch.returns),
                functools.partial(critic.bind, self.network),
                before.critic,
                known=rollout.values if self.has_one_update else None,
                lr_scale=recipe.critic.lr_scale,
            )
            state = _either(state.step < recipe.critic.pretrain_steps, before, state)._replace(critic=fitted.state)
            metrics["critic/loss"] = fitted.metrics["loss"]
        if recipe.keep is not None or recipe.shaping:
            # Only these can leave a minibatch empty, and momentum and decay would then still move the weights.
            state = _either(rollout.mask.any(), state, before)
        return state, metrics

    def _known_outputs(self, recipe: Recipe, minibatch: Estimated) -> Metrics | None:
        """Return what may stand in for the policy's outputs, which spares a forward pass.

        A stand-in is harmless to a term that treats each completion alone, but it would move a statistic of the whole
        minibatch, such as a quantile, between blocks.
        """
        if any(term.compares_completions for term in recipe.terms) or "vocabulary" in recipe.needs:
            return None
        logp = minibatch.sampler_logprobs if self.has_one_update else minibatch.rollout.logprobs
        known = {"logp": logp} | ({"entropy": minibatch.rollout.entropies} if "entropy" in recipe.needs else {})
        return known if minibatch.rollout.experts is None else known | {"changed": jnp.zeros_like(logp)}

    def _bind(
        self, settings: Settings, old_params: Params | None, rollout: Rollout, params: Params
    ) -> tuple[LanguageModel, Head]:
        model, temperature = self.network.bind(params), settings.decoding.temperature
        if old_params is not None:
            model, head = with_old_policy(
                model, self.network.bind(old_params), temperature, settings.recipe.vocabulary_sums
            )
        else:
            has_entropy = "entropy" in settings.recipe.needs
            head = (logprob_and_entropy_head if has_entropy else logprob_head)(model, temperature)
        return self._over(rollout, model, head)

    def _over(self, rollout: Rollout, policy: Any, head: Head) -> tuple[LanguageModel, Head]:
        """Name the head's outputs, and show a mixture of experts the sampler's choices."""

        def named(*inputs: jax.Array) -> dict[str, Any]:
            outputs = head(*inputs)
            return dict(zip(_OUTPUTS, outputs if isinstance(outputs, tuple) else [outputs], strict=False))

        if rollout.experts is not None:
            policy = AfterSampling(policy, rollout.experts, self.replays_routing)
        return policy, named

    def _loss(
        self, settings: Settings, minibatch: Estimated, step: jax.Array, key: jax.Array, outputs: dict[str, Any]
    ) -> tuple[jax.Array, Metrics]:
        recipe, rollout, logp = settings.recipe, minibatch.rollout, outputs["logp"]
        is_old = self.has_one_update and not self.is_old_stale(settings)
        old_logp = jax.lax.stop_gradient(logp) if is_old else rollout.logprobs
        tokens = loss_inputs(minibatch, step, key)._replace(
            logp=logp, old_logp=old_logp, entropy=outputs.get("entropy")
        )
        recipe_weights = recipe.token_weights(rollout.mask)
        weights, corrected = [term.weights(rollout, recipe_weights) for term in recipe.terms], dict[str, Any]()
        if settings.correction is not None:
            importance, corrected = settings.correction(old_logp, minibatch.sampler_logprobs, rollout.mask)
            weights[0] *= importance
        loss, per_token = recipe.loss(tokens, weights, outputs.get("sums", {}))
        sequence_ratio = kernels.sequence_ratio(logp, old_logp, rollout.mask)[..., None]
        per_token |= corrected | {
            "ratio/token_spread": jnp.abs(logp - old_logp),
            "ratio/sequence_spread": jnp.abs(jnp.log(jnp.maximum(sequence_ratio, 1e-30))),
        }
        return loss, {name: masked_mean(x, rollout.mask) for name, x in per_token.items()}


def loss_inputs(minibatch: Estimated, step: Any, key: jax.Array) -> Tokens:
    """Gather what a loss term sees, with the policy as it was before any update."""
    rollout = minibatch.rollout
    return Tokens(
        logp=rollout.logprobs,
        old_logp=rollout.logprobs,
        ref_logp=rollout.ref_logprobs,
        advantages=minibatch.advantages,
        mask=rollout.mask,
        sampler_logp=minibatch.sampler_logprobs,
        teacher_logp=rollout.teacher_logprobs,
        ids=rollout.tokens,
        step=step,
        key=key,
        details=minibatch.details,
        columns=rollout.columns,
    )


def _either(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)
