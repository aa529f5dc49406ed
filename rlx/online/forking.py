"""Carry the state of online RL into a fork, and start afresh the parts that its parent lacks or that are outdated."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rlx.errors import UserError
from rlx.models.network import Params, Weights
from rlx.online.parts import Sizes
from rlx.online.recipe import Recipe
from rlx.online.update import State
from rlx.parallel import devices
from rlx.supervised.learner import Frozen
from rlx.training.forking import (
    ALGORITHM,
    ALGORITHM_OPTIONS,
    NEW_OPTIMIZER,
    NEW_REFERENCE,
    TRAINING_DATA,
    Carried,
    Parent,
    Parts,
    are_alike,
    are_equal,
    as_parts,
    from_parts,
)
from rlx.training.learner import Report
from rlx.training.update import TrainState

if TYPE_CHECKING:
    from rlx.online.learner import OnlineLearner

_REFERENCES = ("frozen.reference", "reference")  # One that is fixed, and one that is reset.
_OUTDATES = {
    "optimizer": {"optimizer", "critic.optimizer"},
    "teacher": {"frozen.teacher"},
    "reward": {"refitted"},
    TRAINING_DATA: {"tallies", "estimator"},  # They may go by the rows' numbers.
}
_NOTES = {
    "optimizer": NEW_OPTIMIZER,
    "critic.params": "the critic starts from the policy of step {step}, with a new value head",
    "reference": NEW_REFERENCE,
    "estimator": "the estimator's state starts afresh",
    "shaping": "the state of the reward shaping, such as the KL coefficient, starts afresh",
    "refitted": "the reward model is refitted from its own run's weights",
    "tallies": "the curriculum starts with no history",
}


def carry(learner: "OnlineLearner", parent: Parent) -> Carried:
    shapes, recipe = _parts(*learner.shapes()), learner.settings[0].recipe
    fresh = parent.missing(shapes) | {name for cause in parent.changed for name in _OUTDATES.get(cause, ())}
    if parent.changed & {ALGORITHM, ALGORITHM_OPTIONS}:
        sizes = Sizes(learner.step.updater.network.architecture.width, learner.settings[0].decoding.max_new_tokens)
        now, before = _beginnings(recipe, sizes), parent.algorithm and _beginnings(parent.algorithm, sizes)
        fresh |= {name for name in now if not (before and _begin_alike(now[name], before[name]))}
    if _reference_name(parent, shapes):
        fresh -= set(_REFERENCES)
    fresh = {name for name in fresh - {"past"} if jax.tree.leaves(shapes.get(name))}
    notes = [text.format(step=parent.step) for name, text in _NOTES.items() if fresh & {name, f"frozen.{name}"}]
    if shapes["refitted"] is None and parent.options.get("refit_every"):
        notes.append("the reward model goes back to its own run's weights, without the parent's refits")
    notes += _check_pretraining(recipe, parent, "critic.params" in fresh)
    return Carried(notes, functools.partial(_read, learner, parent, fresh))


def _beginnings(recipe: Recipe, sizes: Sizes) -> dict[str, list[tuple[Any, Any]]]:
    """Pair each part that keeps a state with its first state, which is where an option such as --kl-coef may act."""
    shaping = [(part, part.init()) for part in recipe.shaping]
    return {
        "estimator": [(recipe.advantages, recipe.advantages.init(sizes))],
        "shaping": [(part, first) for part, first in shaping if jax.tree.leaves(first)],
    }


def _begin_alike(parts: list[tuple[Any, Any]], others: list[tuple[Any, Any]]) -> bool:
    return are_alike(parts, others) and are_equal(*([first for _, first in each] for each in (parts, others)))


def _check_pretraining(recipe: Recipe, parent: Parent, is_new: bool) -> list[str]:
    steps = recipe.critic.pretrain_steps if recipe.critic else 0
    if not 0 < steps <= parent.step:
        return []
    over = f"the critic's {steps} pretraining steps count from 0 and are over: for N more, give {parent.step} + N"
    before = parent.algorithm.critic if parent.algorithm and ALGORITHM not in parent.changed else None
    if before and steps != before.pretrain_steps <= parent.step:
        raise UserError(over)
    return [over] if is_new else []


def _reference_name(parent: Parent, shapes: Parts) -> str | None:
    return next((name for name in _REFERENCES if parent.has(name, shapes["params"])), None)


def _read(learner: "OnlineLearner", parent: Parent, fresh: set[str], report: Report) -> tuple[Frozen, State]:
    like = learner.shapes()
    shapes, staleness = _parts(*like), parent.options.get("staleness", 0)
    wanted = {name: x for name, x in shapes.items() if name not in (*fresh, *_REFERENCES, "past")}
    references = [name for name in _REFERENCES if shapes.get(name) is not None and name not in fresh]
    if reference := references and _reference_name(parent, shapes):
        wanted[reference] = shapes["params"]
    if staleness and shapes["past"] is not None:
        wanted["past"] = jax.tree.map(lambda x: jax.ShapeDtypeStruct((staleness, *x.shape), x.dtype), shapes["params"])
    kept = parent.read(wanted)
    kept |= {"reference": None} | dict.fromkeys(references, kept.get(reference or ""))
    kept["past"] = _ring(kept["params"], kept.get("past"), parent.step, learner.step.updater.staleness)
    kept["key"] = np.asarray(jax.random.PRNGKey(learner.seeds[0]))
    kept = {name: x for name, x in kept.items() if name not in fresh}
    if not fresh:
        return _joined(kept, *like)

    weights = Weights(kept["params"], kept.get("frozen.base"))
    learner = dataclasses.replace(learner, first_weights=[lambda _: weights])
    parts = _parts(*devices.member(learner.first_state(report), 0)) | kept
    if fresh & {"estimator", "shaping"}:
        frozen, state = devices.place(devices.stack_members([_joined(parts, *like)]))
        parts = _parts(*devices.member((frozen, learner.before_training(frozen, state, report)), 0)) | kept
    return _joined(parts, *like)


def _ring(params: Params, ring: Params | None, step: int, staleness: int) -> Params | None:
    """Lay out the weights of the last steps for this staleness. The parent's oldest stand for any that it lacks."""

    def slots(now: np.ndarray, past: np.ndarray | None = None) -> np.ndarray:
        steps = sorted(range(step - staleness, step), key=lambda earlier: earlier % staleness)
        return np.stack([now if past is None else past[max(s, step - len(past)) % len(past)] for s in steps])

    return jax.tree.map(slots, params, *([ring] if ring else [])) if staleness else None


def _parts(frozen: Frozen, state: State) -> Parts:
    """Take the state apart, and the critic too, whose weights outlast a change of optimizer."""
    parts = as_parts(frozen, state)
    critic = parts.pop("critic")
    return parts | ({f"critic.{name}": x for name, x in critic._asdict().items()} if critic else {})


def _joined(parts: Parts, frozen: Frozen, state: State) -> tuple[Frozen, State]:
    critic = state.critic and TrainState(parts["critic.params"], parts["critic.optimizer"])
    return from_parts(parts | {"critic": critic}, frozen, state)
