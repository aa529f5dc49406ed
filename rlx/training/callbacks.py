"""Callbacks: a user's functions that see each step, and can stop the run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from rlx.config import user_code
from rlx.config.schema import as_list, function_name
from rlx.errors import UserError, blaming
from rlx.parallel import hosts
from rlx.parallel.signals import wait_for
from rlx.training.learner import Sampled

if TYPE_CHECKING:
    import pandas


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """What a callback is given after each step. The callback stops the run by returning True.

    Attributes:
        run: the run's folder, which tells a sweep's runs apart.
        step: the steps taken, so 1 the first time.
        metrics: the step's row of metrics.jsonl, with the `eval/...` results where the step was evaluated.
    """

    run: epath.Path
    step: int
    metrics: dict[str, Any]
    _sampled: Sampled | None = dataclasses.field(repr=False)

    @property
    def rollout(self) -> Any:
        """The step's whole `rlx.recipes.Rollout` in NumPy arrays, before any shaping. None outside online RL."""
        return self._sampled and self._sampled.rollout

    @property
    def advantages(self) -> np.ndarray | None:
        """The rollout's advantages, `[B, G, T]` or `[B, G, 1]`. None outside online RL."""
        return None if self._sampled is None else self._sampled.advantages

    @property
    def completions(self) -> "pandas.DataFrame":
        """A row for each of the rollout's completions, with the columns of `rlx.rollouts`."""
        import pandas

        return pandas.DataFrame(self._sampled.rows() if self._sampled else [])


Callback = Callable[[TrainingStep], Any]


def find_callbacks(given: Any) -> list[Callback]:
    """Find each callback, which is a function or FILE.py:FUNC."""
    callbacks = [user_code.find(each, "callback", {}) for each in as_list(given) or ()]
    for wrong in (each for each in callbacks if not callable(each)):
        raise UserError(f"a callback must be a function of one step, not {wrong!r:.60}")
    return callbacks


def call_back(callbacks: Sequence[Callback], step: TrainingStep) -> str | None:
    """Call every callback, and name the first that asks to stop."""
    stopping = []
    for callback in callbacks:
        with blaming(name := f"the callback {function_name(callback)}"):
            # After a signal the run saves this step, and a callback that was skipped would never see it.
            answer = callback(step) if hosts.stop.signal_number else wait_for(name, functools.partial(callback, step))
        # Only a boolean, since a lambda that logs may return anything.
        if isinstance(answer, bool | np.bool_) and answer:
            stopping.append(name)
    return next(iter(stopping), None)
