"""What a Learner is told of the run that it is forked from, and what it answers.

A run's state is taken apart by the names that its checkpoint has, such as `optimizer` or `frozen.reference`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.config.schema import Values
from rlx.errors import UserError
from rlx.parallel.devices import PyTree
from rlx.runs.checkpoints import FROZEN, Checkpoints, by_path

Parts = dict[str, PyTree]

# What may have changed, besides the options that go by their own names.
ALGORITHM, ALGORITHM_OPTIONS, TRAINING_DATA = "algorithm", "the algorithm's options", "the training data"
NEW_OPTIMIZER = "the optimizer's state starts afresh"
NEW_REFERENCE = "the reference is the policy of step {step}, since the parent kept none"


class Carried(NamedTuple):
    """How a fork starts from its parent's state."""

    notes: list[str]  # A sentence for each part that starts afresh.
    read: Callable[[Any], tuple[PyTree, PyTree]]  # From a Report to one member's `(frozen, state)`, on the host.


@dataclasses.dataclass(frozen=True)
class Parent:
    checkpoints: Checkpoints
    step: int
    options: Values
    algorithm: Any  # Built with the parent's options, or None where its code is no longer at hand.
    changed: set[str]  # Of what a resumed run could not change.

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.checkpoints.shapes(self.step)

    def has(self, name: str, shapes: PyTree) -> bool:
        """Tell whether the parent's part has just these arrays. A part with no arrays is never missing."""
        wanted = {path: x.shape for path, x in by_path({name: shapes}).items()}
        return not wanted or wanted == {path: x for path, x in self.shapes.items() if f"{path}.".startswith(f"{name}.")}

    def missing(self, parts: Parts) -> set[str]:
        """Name the parts that the parent lacks. The weights must not be among them."""
        missing = {name for name, shapes in parts.items() if not self.has(name, shapes)}
        if missing & {"params", f"{FROZEN}.base"}:
            mine = {path: x.shape for path, x in by_path({"params": parts["params"]}).items()}
            paths = sorted(path for path in {*mine, *self.shapes} if path.partition(".")[0] == "params")
            path = next((path for path in paths if mine.get(path) != self.shapes.get(path)), "the base model")
            raise UserError(
                f"a fork keeps the shape of its parent's weights, and these options change it: {path} "
                f"was {self.shapes.get(path, 'absent')} and would be {mine.get(path, 'absent')}"
            )
        return missing

    def read(self, parts: Parts) -> Parts:
        prefix = f"{FROZEN}."
        frozen = {name.removeprefix(prefix): x for name, x in parts.items() if name.startswith(prefix)}
        state = {name: x for name, x in parts.items() if not name.startswith(prefix)}
        return as_parts(*self.checkpoints.restore(self.step, frozen, state))


def as_parts(frozen: Mapping[str, PyTree], state: Any) -> Parts:
    named = state if isinstance(state, dict) else state._asdict()
    return {f"{FROZEN}.{name}": x for name, x in frozen.items()} | named


def from_parts(parts: Parts, frozen: Mapping[str, PyTree], state: Any) -> tuple[Any, Any]:
    """Put `parts` together in the form of `frozen` and `state`."""
    names = state if isinstance(state, dict) else state._fields
    return {name: parts[f"{FROZEN}.{name}"] for name in frozen}, type(state)(**{name: parts[name] for name in names})


def are_alike(first: PyTree, second: PyTree) -> bool:
    """Tell whether two trees have the same classes and static fields, whatever their leaves."""
    structure: Any = jax.tree.structure(first)
    return structure == jax.tree.structure(second)


def are_equal(first: PyTree, second: PyTree) -> bool:
    is_equal = functools.partial(np.array_equal, equal_nan=True)
    return are_alike(first, second) and jax.tree.all(jax.tree.map(is_equal, first, second))
