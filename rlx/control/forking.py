"""Carry a control algorithm's state into a fork, and start afresh the entries that the changes outdate."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rlx.control.algorithm import Algorithm, State
from rlx.control.collection import Actors
from rlx.errors import UserError
from rlx.training.forking import (
    ALGORITHM_OPTIONS,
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

if TYPE_CHECKING:
    from rlx.control.learner import ControlLearner

_DATA = "frozen.data"


def carry(learner: "ControlLearner", parent: Parent) -> Carried:
    shapes, algorithm = as_parts(*learner.shapes()), learner.algorithms[0]
    if ("observation_scale" in shapes) != any(name.startswith("observation_scale.") for name in parent.shapes):
        raise UserError("a fork cannot change --normalize-observations: its parent's weights read the other kind")
    fresh = parent.missing(shapes) | ({_DATA} if parent.changed & {"env", TRAINING_DATA} else set())
    fresh |= {name for name, x in shapes.items() if isinstance(x, Actors) and "env" in parent.changed}
    if ALGORITHM_OPTIONS in parent.changed and type(parent.algorithm) is type(algorithm):
        # An option lives in whatever it makes begin differently.
        now, before = _first(learner, algorithm), _first(learner, parent.algorithm)
        fresh |= {name for name in now if not are_equal(now[name], before.get(name))}
        if "params" in fresh:
            raise UserError("these options change the first weights, and a fork goes on from its parent's")
    elif ALGORITHM_OPTIONS in parent.changed:
        fresh.add(_DATA)
    fresh = {name for name in fresh if jax.tree.leaves(shapes[name])}
    names = ", ".join(sorted(name.removeprefix("frozen.") for name in fresh))
    notes = [f"these parts of the state start afresh: {names}"] if fresh else []
    return Carried(notes, functools.partial(_read, learner, parent, fresh))


def _first(learner: "ControlLearner", algorithm: Algorithm) -> Parts:
    key = jax.random.PRNGKey(learner.seeds[0])
    with learner.program.world.running():
        return as_parts(*jax.device_get(jax.jit(learner.program.start_one)(algorithm, learner.given[0], key)))


def _read(learner: "ControlLearner", parent: Parent, fresh: set[str], report: Report) -> tuple[Any, State]:
    like = learner.shapes()
    parts = parent.read({name: x for name, x in as_parts(*like).items() if name not in fresh})
    parts["key"] = np.asarray(jax.random.PRNGKey(learner.seeds[0]))
    first = _first(learner, learner.algorithms[0]) if fresh else {}
    for name in fresh:
        parts[name] = part = first[name]
        if isinstance(part, Actors) and parent.has(counter := f"{name}.env_steps", part.env_steps):
            parts[name] = part._replace(env_steps=parent.read({counter: part.env_steps})[counter])
        elif _are_copies(part, first["params"]):
            parts[name] = jax.tree.map(lambda x, like: np.broadcast_to(x, like.shape).copy(), parts["params"], part)
    return from_parts(parts, *like)


def _are_copies(part: Any, params: Any) -> bool:
    """Tell whether an entry begins as one or more copies of the weights, as a target network does."""
    pairs = zip(jax.tree.leaves(part), jax.tree.leaves(params), strict=False)
    return (
        are_alike(part, params)
        and any(x.any() for x in jax.tree.leaves(params))  # A table of zeros may be anything.
        and all(x.shape[x.ndim - y.ndim :] == y.shape and (x == y).all() for x, y in pairs)
    )
