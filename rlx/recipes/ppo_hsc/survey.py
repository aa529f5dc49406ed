"""The survey: many samples from the model that RL starts from, which fill the library before the first step."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.online.learner import OnlineLearner
from rlx.online.step import Pool, Step
from rlx.online.update import State
from rlx.parallel import devices
from rlx.parallel.overlap import Underway
from rlx.parallel.shards import plain_weights
from rlx.supervised.learner import Frozen
from rlx.training.learner import Report
from rlx.training.method import tree_hash

_STREAM = 2**31 - 2  # In place of a run's seed.


class Survey(NamedTuple):
    """A plan to draw `samples` completions of each prompt, for as many prompts as `rollouts` can hold."""

    samples: int
    rollouts: int


def fill_libraries(survey: Survey, learner: OnlineLearner, frozen: Frozen, state: State, report: Report) -> State:
    """Fill each member's library. That does not depend on the seed, so members that start from one model share it."""
    libraries, cache = [], learner.step.cache
    for index, settings in enumerate(learner.settings):
        own_frozen, own_state = devices.member((frozen, state), index)
        # A new adapter's A differs with the seed, and changes nothing while its B is 0.
        weights = jax.tree.leaves_with_path(plain_weights((own_state.params, own_frozen.get("base"))))
        model = [x for path, x in weights if path[-1].key != "lora_a"]
        how = (settings.decoding, settings.recipe.advantages, learner.prompts_per_step)
        key = tree_hash((model, how)), jax.tree.structure(how)
        if key not in cache:
            alone = (frozen, state)
            if len(learner.seeds) > 1:
                alone = devices.place(devices.stack_members([(own_frozen, own_state)]))
            lone_learner = dataclasses.replace(learner, seeds=[_STREAM], settings=[settings])
            cache[key] = _fill(survey, lone_learner, *alone, report)
        libraries.append(cache[key])
    return state._replace(estimator=devices.place(devices.stack_members(libraries)))


def _fill(survey: Survey, learner: OnlineLearner, frozen: Frozen, state: State, report: Report) -> Any:
    step, prompts, batch = learner.step, learner.prompts, learner.prompts_per_step
    observe = step.cache.setdefault(_observe, devices.compile_step(functools.partial(_observe, step)))
    groups = -(-survey.samples // learner.settings[0].decoding.group_size)  # Of each prompt.
    total = min(survey.rollouts, -(-len(prompts) * groups // batch))
    ids = np.repeat(prompts.draw(_STREAM, 0, -(-total * batch // groups)), groups)
    state = state._replace(key=devices.place(np.asarray(jax.random.PRNGKey(_STREAM))[None]))
    for done in range(total):
        report("sampling the base model", done, total, {})
        these = ids[None, done * batch : (done + 1) * batch]
        pool = Underway(learner.collector.round(frozen, state, these, done, [0])).result().pool
        state = state._replace(estimator=observe(learner.stacked_settings.recipe.advantages, frozen, state, pool))
    return devices.member(state.estimator, 0)


def _observe(step: Step, estimator: Any, frozen: Frozen, state: State, pool: Pool) -> Any:
    return estimator.observe(pool.rollout, state.estimator, step.over(frozen).models(frozen.get("reference"), state))
