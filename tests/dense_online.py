"""An online update on the dense computation, and the same update as rlx makes it.

The recipes' parts are shared, since tests/recipes compares those with their papers. All that calls them is not.
"""

import importlib
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlx.generation.decoding import Decoding
from rlx.models.base import Prompts
from rlx.online.parts import Models, Sizes, Tokens
from rlx.online.update import Settings, State, Updater
from rlx.parallel import devices
from rlx.recipes import KLPenalty
from rlx.rollout.rollout import Rollout
from rlx.training.optimizer import Optimizer
from rlx.training.update import TrainState
from tests import dense

RATE, TEMPERATURE = 0.05, 0.8
DESCENT = Optimizer(0.0, 0, 0, 0.0, None, "constant", custom=optax.sgd(RATE))
TIED = [2, 6]


class Case(NamedTuple):
    settings: Settings
    reference: dict | None
    state: State
    rollout: Rollout
    teacher: dict | None


def updater_of(network, recipe, microbatches=1):
    """With the epochs and minibatches that the recipe asks for."""
    defaults = recipe.defaults or {}
    teacher = network if "teacher" in recipe.needs else None
    return Updater(network, defaults.get("epochs", 1), defaults.get("minibatches", 1), microbatches, teacher=teacher)


def case_of(network, recipe, seed=0):
    """A ragged rollout with tied groups and an unscored completion. The policy, reference and critic all differ."""
    rng, batch, params = np.random.default_rng(seed), dense.ragged_batch(seed), network.init(seed)
    mask, shape = batch.mask, batch.mask.shape
    logprobs, entropies = jax.device_get(dense.scores(network, params, batch, TEMPERATURE))
    # As in bfloat16, the sampler is a little off. A lone update takes its KL penalty's slope from the sampler's values.
    if not (updater_of(network, recipe).is_on_policy and any(isinstance(x, KLPenalty) for x in recipe.penalties)):
        logprobs = logprobs + mask * rng.choice(np.float32([-0.01, 0.01]), shape)

    rewards = np.stack([rng.integers(2, size=shape[:2]), rng.random(shape[:2])], -1).astype(np.float32)
    rewards[TIED], rewards[4, 1] = [1, 0.3], np.nan
    scored = (rewards[..., 0] == 1, rewards, rewards @ np.float32([1, 0.5]), np.tile(np.float32([1, 0.5]), (8, 1)))
    truncated = mask[..., -1] & (np.arange(shape[1]) > 0)
    rollout = Rollout(np.arange(8) % 7, *batch, logprobs, entropies, truncated, *scored)
    if "step rewards" in recipe.needs:
        steps = np.where(mask & (rng.random(shape) < 0.2), rng.random(shape, np.float32), np.nan)
        rollout = rollout.replace(step_rewards=steps)
    if "turns" in recipe.needs:
        begins = mask & ~np.pad(mask, [(0, 0), (0, 0), (1, 0)])[..., :-1]
        hindsight = [dense.ragged_prompts(seed + 1 + row) for row in range(shape[1])]
        hindsight = Prompts(*(np.stack(x, 1) for x in zip(*hindsight, strict=True)))
        rollout = rollout.replace(turns=mask * begins.cumsum(-1), hindsight=hindsight)

    width = network.architecture.width
    parts = (recipe.advantages.init(Sizes(width, shape[-1])), tuple(part.init() for part in recipe.shaping))
    state = State(params, DESCENT.init(params), parts[0], np.uint32([0, seed]), 99, 0, parts[1])
    if recipe.critic is not None:
        weights = {"trunk": network.init(seed + 100), "head": dense.random_head(width, seed)}
        state = state._replace(critic=TrainState(weights, DESCENT.init(weights)))
    near = jax.tree.map(lambda x: x + 0.03 * rng.standard_normal(x.shape, np.float32), params)
    settings = Settings(recipe.replace(defaults=None), DESCENT, Decoding(TEMPERATURE, None, *shape[1:]), None)
    reference, teacher = (near if need in recipe.needs else None for need in ("reference", "teacher"))
    return Case(settings, reference, state, rollout, teacher)


def one_step(updater):
    """Compile all that rlx does with a scored rollout."""

    def step(settings, reference, state, rollout, teacher=None):
        state, batch, estimate = updater.estimate_advantages(settings, reference, state, rollout, teacher)
        state, metrics = updater.update_policy(settings, state, batch, state.key)
        return state, {**metrics, **estimate.metrics}

    return devices.compile_step(step)


def found(updater, cases):
    """What rlx makes of each case, as the members of one compiled step."""
    results = one_step(updater)(*devices.stack_members(cases))
    return [_outcome(updater, case.state, *devices.member(results, index)) for index, case in enumerate(cases)]


def expected(updater, case):
    network, recipe, state = updater.network, case.settings.recipe, case.state
    rollout = case.rollout
    if not updater.is_on_policy:
        rollout = rollout.replace(logprobs=dense.scores(network, state.params, rollout.sequences, TEMPERATURE)[0])
    for field, params in (("ref_logprobs", case.reference), ("teacher_logprobs", case.teacher)):
        if params is not None:
            rollout = rollout.replace(**{field: dense.scores(network, params, rollout.sequences, TEMPERATURE)[0]})
    if state.critic is not None:
        rollout = rollout.replace(values=dense.values(network, **state.critic.params, batch=rollout.sequences))
    state, rollout, estimate, metrics = _estimated(network, case, rollout)
    if state.critic is not None:
        returns, values = (x[rollout.scored_mask] for x in (estimate.returns, rollout.values))
        metrics["critic/explained_variance"] = 1 - np.var(returns - values) / np.var(returns)

    batch, of_updates = (rollout, estimate.advantages, estimate.returns, case.rollout.logprobs), []
    loss_keys = iter(jax.random.split(jax.random.fold_in(state.key, 2**31 - 1), updater.epochs * updater.minibatches))
    for key in jax.random.split(state.key, updater.epochs):
        order = np.arange(8) if updater.has_one_update else np.asarray(jax.random.permutation(key, 8))
        for groups in np.split(order, updater.minibatches):
            minibatch = jax.tree.map(lambda x, groups=groups: x[groups], batch)
            state, more = _updated(updater, recipe, case.state.params, state, next(loss_keys), *minibatch)
            of_updates.append(more)
    return _outcome(updater, case.state, state, metrics | jax.tree.map(lambda *each: np.mean(each), *of_updates))


def _estimated(network, case, rollout):
    def estimate(recipe, reference, state, rollout):
        metrics, shaping = {}, []
        for part, before in zip(recipe.shaping, state.shaping, strict=True):
            rollout, after, more = part(rollout, before)
            metrics, shaping = metrics | dict(more), [*shaping, after]
        models = Models(network.bind(state.params), reference and network.bind(reference))
        done = recipe.advantages(rollout, state.estimator, models)
        state = state._replace(estimator=done.state, shaping=tuple(shaping))
        return state, rollout, done._replace(metrics={}, details={}), metrics | dict(done.metrics)

    def hidden_states(model, batch, _):
        return batch.mask[..., None] * dense.hidden(model, batch.prompts, batch.tokens)

    # These two estimators call a model themselves.
    hcapo, ppo_hsc = (importlib.import_module(f"rlx.recipes.{name}") for name in ("hcapo", "ppo_hsc"))
    with (
        mock.patch.object(hcapo, "logprobs", lambda *arguments: dense.logprobs(*arguments[:5])),
        mock.patch.object(ppo_hsc, "hidden_states", hidden_states),
        jax.default_matmul_precision("float32"),
    ):
        return jax.device_get(jax.jit(estimate)(case.settings.recipe, case.reference, case.state, rollout))


def _updated(updater, recipe, old_params, state, key, rollout, advantages, returns, sampler_logprobs):
    network, mask = updater.network, rollout.mask

    def policy_loss(params):
        logp, entropy = dense.scores(network, params, rollout.sequences, TEMPERATURE)
        old = jax.lax.stop_gradient(logp) if updater.is_on_policy else rollout.logprobs
        tokens, loss = Tokens(logp, old, rollout.ref_logprobs, advantages, mask, entropy, sampler_logprobs), 0
        by_token = {
            "ratio/token_spread": abs(logp - old),
            "ratio/sequence_spread": abs((mask * (logp - old)).sum(-1) / np.maximum(mask.sum(-1), 1))[..., None],
        }
        for number, term in enumerate((recipe.surrogate, *recipe.penalties)):
            if "vocabulary" in term.needs:
                both = (
                    dense.distributions(network.bind(x), *rollout.sequences[:2], TEMPERATURE)
                    for x in (params, old_params)
                )
                tokens = tokens._replace(vocabulary_sum=mask * term.over_vocabulary(*both).sum(-1))
            losses, more = term(tokens._replace(key=jax.random.fold_in(key, number)))
            loss += (term.weights(rollout, recipe.token_weights(mask)) * jnp.where(mask, losses, 0)).sum()
            by_token |= more
        return loss, (loss, by_token, old)

    def critic_loss(params):
        values, clip = dense.values(network, **params, batch=rollout.sequences), recipe.critic.clip or np.inf
        clipped = rollout.values + jnp.clip(values - rollout.values, -clip, clip)
        errors = jnp.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2
        return jnp.where(rollout.scored_mask, errors, 0).sum() / max(rollout.scored_mask.sum(), 1)

    gradients, (loss, by_token, old) = jax.device_get(jax.grad(policy_loss, has_aux=True)(state.params))
    metrics = {name: np.where(mask, x, 0).sum() / max(mask.sum(), 1) for name, x in by_token.items()}
    metrics |= _gap(old - sampler_logprobs, mask)
    metrics |= {"loss": loss, "grad_norm": np.sqrt(sum(np.sum(x**2) for x in jax.tree.leaves(gradients)))}
    state = state._replace(params=jax.tree.map(lambda x, slope: x - RATE * slope, state.params, gradients))
    if recipe.critic is not None:
        metrics["critic/loss"], gradients = jax.device_get(jax.value_and_grad(critic_loss)(state.critic.params))
        rate = RATE * recipe.critic.lr_scale
        params = jax.tree.map(lambda x, slope: x - rate * slope, state.critic.params, gradients)
        state = state._replace(critic=state.critic._replace(params=params))
    return state, metrics


def _gap(log_ratio, mask):
    """The trainer's log-probabilities less the sampler's give an importance weight to each completion."""
    log_ratio = mask * np.float64(log_ratio)
    weights = np.exp(log_ratio.sum(-1))[mask.any(-1)]
    return {
        "sampling/sampling_logp_difference/mean": abs(log_ratio).sum() / max(mask.sum(), 1),
        "sampling/sampling_logp_difference/max": abs(log_ratio).max(),
        "sampling/kl": (np.expm1(log_ratio) - log_ratio).sum() / max(mask.sum(), 1),
        "sampling/effective_sample_ratio": weights.mean() ** 2 / (weights**2).mean() if mask.any() else 1,
    }


def _outcome(updater, before, after, metrics):
    """After a single update, `descent` is the gradient."""
    if updater.is_on_policy:  # These two then depend on the rows that were skipped for having no gradient.
        metrics = {k: x for k, x in metrics.items() if k not in ("sampling/kl", "sampling/effective_sample_ratio")}
    weights = [(state.params, state.critic and state.critic.params) for state in (before, after)]
    descent = jax.tree.map(lambda old, new: (old - new) / RATE, *weights)
    return {"descent": descent, "metrics": metrics, "estimator": after.estimator, "shaping": after.shaping}
