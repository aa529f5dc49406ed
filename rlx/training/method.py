"""What a family of algorithms gives the API: its options, their defaults, and a function that builds a run."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from pydantic import NonNegativeFloat

from rlx.config.schema import DERIVED, MAY_CHANGE, Count, OneOrMore, Options, Size, Text, Values
from rlx.data.held_out import PromptRecord
from rlx.io.console import Display
from rlx.parallel.memory import MemoryNeeds

Built = TypeVar("Built")


class RunOptions(Options):
    """The options of every algorithm."""

    seed: Count = 0
    """The random seed, which fixes the initial weights and everything else that is drawn at random."""
    steps: Annotated[Count, MAY_CHANGE] = DERIVED
    """The number of training steps. Each writes a line of metrics.jsonl. Default: the algorithm's."""
    eval_every: Annotated[Count, MAY_CHANGE] = 100
    """The number of steps between evaluations. With 0, a run is evaluated only at its start and its end."""
    checkpoint_every: Annotated[Count, MAY_CHANGE] = 100
    """The number of steps between checkpoints, besides the first, the last and the best. 0 turns these off."""
    checkpoint_minutes: Annotated[NonNegativeFloat, MAY_CHANGE] = 15
    """Also save a checkpoint when this many minutes have passed since the last one. 0 turns this off."""
    keep_checkpoints: Annotated[Size, MAY_CHANGE] = 3
    """How many of the latest checkpoints to keep, besides the best."""
    track: Annotated[list[Literal["tensorboard", "wandb"]], OneOrMore, MAY_CHANGE] = []
    """Also send the metrics to these trackers."""
    fork: Text | None = None
    """RUN or RUN@STEP: go on from that run's whole state, with its options but for those that are given. STEP is a
    number, last or best, and --steps counts from 0 as in that run."""


class Shared:
    """A cache that builds a thing once for all the runs of a sweep that need the same one.

    Plain values and options are the same if they are equal. Tasks, models and functions must be the very same object.
    """

    def __init__(self) -> None:
        self._built: dict[Hashable, tuple[Any, Any]] = {}

    def once(self, build: Callable[..., Built], *arguments: Any) -> Built:
        return self.by_key((build, *arguments), lambda: build(*arguments))

    def by_key(self, key: Any, build: Callable[[], Built]) -> Built:
        identity = _identity(key)
        if identity not in self._built:
            self._built[identity] = (build(), key)  # Keeping the key keeps its objects' ids from being used again.
        return self._built[identity][0]


def _identity(value: Any) -> Hashable:
    if isinstance(value, list | tuple | Options):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return _identity(list(value.items()))
    is_plain = isinstance(value, str | int | float | frozenset | None) or getattr(value, "is_shared_by_value", False)
    return value if is_plain else ("object", id(value))


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What the API hands to a method, with every name already turned into its object."""

    name: str  # The algorithm's.
    given: Values  # The options that the user set.
    suited: Values  # The defaults that the task or the environment has for this algorithm.
    display: Display
    shared: Shared
    keywords: Options = dataclasses.field(default_factory=Options, kw_only=True)  # The algorithm's own options.


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that has passed every check, and has read no weight. The API adds the last three fields."""

    learner: Any  # A Learner with one member.
    options: Any  # The method's, with every default filled in.
    data: dict[str, Any]  # What summary.json says of the data.
    program: Hashable  # Runs in which this is equal can be members of one compiled step.
    memory: Callable[[Any, int], MemoryNeeds]  # Of such a learner, on each of that many devices.
    preview: Callable[[], Iterable[Any]]  # The texts and tables of a dry run.
    record: PromptRecord | None = None
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # Every option, as config.yaml holds it.
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # `data`, and the hashes of the user's code.
    warm_start: str | None = None  # Runs in which this is equal start from the same weights.


class Method(NamedTuple):
    """A family of algorithms. Parsing, merging defaults and recording are done for it, in `api/setup.py`."""

    base: type  # Its algorithms are instances of this class.
    options: type[RunOptions]
    defaults: Callable[[Any, Any], list[Values]]  # From the algorithm and the Inputs. Later layers win.
    build: Callable[[Any, Any, Any], Setup]  # From the options, the algorithm and the Inputs.


def tree_layout(settings: Any) -> Hashable:
    """Describe a tree's structure and shapes. One compiled program can take all trees for which this is equal."""
    leaves, structure = jax.tree.flatten(settings)
    return structure, tuple((np.shape(leaf), np.asarray(leaf).dtype) for leaf in leaves)


def tree_hash(tree: Any) -> str:
    """Hash the bytes of a tree's arrays."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()
