"""Named reward components, and the checks of what they return."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rlx.config.schema import function_name
from rlx.data.rows import Row, to_python
from rlx.errors import UserError
from rlx.rewards.calling import Caller, Fault, bad_return, blame_row, is_async
from rlx.rewards.keywords import (
    NOT_COLUMNS,
    ON_REQUEST,
    Render,
    RewardFunction,
    RewardInputs,
    TrainerState,
    required_by,
)

_LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Rewards:
    """A run's K reward components. A completion is correct when it passes the one called `correct_name`."""

    functions: Sequence[RewardFunction]
    correct_name: str
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)  # Of those that declare one.
    step_function: RewardFunction | None = None
    caller: Caller = dataclasses.field(default_factory=Caller)
    render: Render | None = dataclasses.field(default=None, compare=False)

    @property
    def names(self) -> list[str]:
        return [function_name(function) for function in self.functions]

    @property
    def correct_index(self) -> int:
        return self.names.index(self.correct_name)

    @property
    def pass_marks(self) -> list[float]:
        """The score that passes each component: the top of its declared range, else its own mark, else 1."""
        own = (getattr(function, "pass_mark", 1) for function in self.functions)
        return [self.ranges.get(name, (0, mark))[1] for name, mark in zip(self.names, own, strict=True)]

    def passes(self, scores: Any) -> Any:
        return scores >= np.array(self.pass_marks, np.float32)

    def index(self, name: str, flag: str) -> int:
        if name not in self.names:
            raise UserError(f"{flag} {name} is not one of the rewards: {', '.join(self.names)}")
        return self.names.index(name)

    def require_columns(self, columns: Collection[str], source: str) -> None:
        """Check that the data has every column that a function needs."""
        for function in filter(None, [*self.functions, self.step_function]):
            for name in required_by(function):
                if name in ("prompt", "completion") and (name == "prompt" or name not in columns):
                    raise UserError(
                        f"the reward {function_name(function)} takes {name!r}: it is given a list, as '{name}s'"
                    )
                if name not in (*NOT_COLUMNS, ON_REQUEST, *columns):
                    raise UserError(
                        f"the reward {function_name(function)} needs the column {name!r}, and {source} has only: "
                        f"{', '.join(columns)}"
                    )

    def score(
        self,
        rows: Sequence[Row],
        places: Sequence[str],
        texts: Sequence[Any],
        token_ids: Sequence[list[int]],
        state: TrainerState | None = None,
    ) -> np.ndarray:
        """Score N completions, each with its data row. The result is `[N, K]`, and NaN where a function gave None."""
        batch = RewardInputs(rows, places, texts, token_ids, state or TrainerState(), self.render)
        # As in TRL: the plain functions in turn, and then the async ones all at once.
        columns = {
            k: self._read(function, batch, self._call(function, batch), _score)
            for k, function in enumerate(self.functions)
            if not is_async(function)
        }
        running = self.caller.all_at_once(
            {k: self._call(function, batch) for k, function in enumerate(self.functions) if k not in columns}
        )
        columns |= {k: self._read(self.functions[k], batch, call.result, _score) for k, call in running.items()}
        scores = np.stack([np.array(columns[k], np.float32) for k in sorted(columns)], axis=-1)
        for name, (low, high) in self.ranges.items():
            column = scores[:, self.names.index(name)]
            for at in np.flatnonzero((column < np.float32(low)) | (column > np.float32(high))).tolist():
                raise UserError(
                    f"the reward {name} gave {column[at]:g} for {places[at]}, outside its range {low:g}:{high:g}"
                )
        return scores

    def score_steps(
        self,
        rows: Sequence[Row],
        texts: Sequence[str],
        token_ids: Sequence[list[int]],
        places: Sequence[str],
        state: TrainerState | None = None,
    ) -> list[list[tuple[int, float]]]:
        """List each completion's steps as (the characters up to the step's end, the step's reward)."""
        assert self.step_function is not None
        batch = RewardInputs(rows, places, texts, token_ids, state or TrainerState(), self.render)
        return self._read(self.step_function, batch, self._call(self.step_function, batch), _steps, "step reward")

    def _call(self, function: RewardFunction, batch: RewardInputs) -> Callable[..., Any]:
        keywords = functools.partial(batch.keywords, function, range(len(batch.rows)))
        return lambda caller=self.caller: caller.with_retries(function, keywords)

    def _read(
        self,
        function: RewardFunction,
        batch: RewardInputs,
        result: Callable[[], Any],
        convert: Callable[[Any], Any],
        kind: str = "reward",
    ) -> list[Any]:
        """Convert each entry of `result()`, or raise a UserError that names the function and the row."""
        name = f"the {kind} {function_name(function)}"

        def again(part: range) -> None:
            _one_each(self.caller.once(function, batch.keywords(function, part)), len(part))

        try:
            values = _one_each(result(), len(batch.rows))
        except Fault as fault:
            raise UserError(f"{name} {blame_row(fault, batch.places, again)}") from fault.__cause__
        converted = []
        for value, place in zip(values, batch.places, strict=True):
            try:
                converted.append(convert(value))
            except Fault as fault:
                raise UserError(f"{name} {fault} for {place}{fault.detail}") from None
        return converted


def _one_each(result: Any, count: int) -> list[Any]:
    values = to_python(result)
    if not isinstance(values, Collection) or isinstance(values, str | bytes | Mapping | set):
        raise bad_return(result, "a list, with an entry for each completion")
    if len(values) != count:
        raise Fault(f"returned {len(values)} values for {count} completions", kind="length")
    return list(values)


def _score(value: Any) -> float:
    try:
        return math.nan if value is None else _number(value)
    except (TypeError, ValueError):
        raise bad_return(value, "a number or None") from None


def _steps(pairs: Any) -> list[tuple[int, float]]:
    try:
        steps = [(operator.index(end), _number(reward)) for end, reward in (() if pairs is None else pairs)]
        if any(end < 0 or math.isnan(reward) for end, reward in steps):
            raise ValueError
    except (TypeError, ValueError):
        rule = "(end, reward) pairs for each completion, with a whole end from 0 and a finite reward"
        raise bad_return(pairs, rule) from None
    return steps


def _number(value: Any) -> float:
    plain = to_python(value)
    if isinstance(plain, list) and len(plain) == 1:  # A reward model's output often has this shape.
        (plain,) = plain
    if isinstance(plain, str | bytes):
        raise TypeError
    if (isinstance(plain, int) and abs(plain) > _LARGEST) or abs(float(plain)) > _LARGEST:
        raise Fault("returned an infinite value")  # In float32.
    return float(plain)
