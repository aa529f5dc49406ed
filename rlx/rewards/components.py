"""Named, weighted reward components, and calling them as TRL calls a reward function."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rlx.errors import UserError

RewardFunction = Callable[..., Any]

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def columns_of(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


@dataclasses.dataclass(frozen=True)
class Rewards:
    """K components. A completion is correct when the one called `correct_name` gives it 1 or more."""

    functions: Sequence[RewardFunction]
    correct_name: str

    @property
    def names(self) -> list[str]:
        return [name_of(function) for function in self.functions]

    @property
    def correct_index(self) -> int:
        return self.names.index(self.correct_name)

    def require_columns(self, columns: Collection[str], source: str) -> None:
        """Says before training starts if a function needs a column that the data lacks."""
        for function in self.functions:
            for name, parameter in _named_parameters(function).items():
                if parameter.default is parameter.empty and name not in (*_ALWAYS_GIVEN, *columns):
                    raise UserError(
                        f"the reward {name_of(function)} needs the column {name!r}, and {source} has only: "
                        f"{', '.join(columns)}"
                    )

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        places: Sequence[str],
        texts: Sequence[str],
        token_ids: Sequence[list[int]],
    ) -> np.ndarray:
        """`[N, K]` for N completions with the data row of each, NaN where a function returned None."""
        keywords = {name: [row.get(name) for row in rows] for name in columns_of(rows)}
        keywords["prompts"] = keywords.pop("prompt")
        keywords["completion_ids"] = list(token_ids)
        keywords["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(keywords["prompts"], texts, strict=True)
        ]
        return np.stack([_call(function, keywords, places) for function in self.functions], axis=-1)


def _named_parameters(function: RewardFunction) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def _copied(value: Any) -> Any:
    """Nested lists and dicts. `copy.deepcopy` is slow on thousands of token ids."""
    if isinstance(value, list):
        return [_copied(item) if isinstance(item, (list, dict)) else item for item in value]
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value


def _call(function: RewardFunction, keywords: dict[str, list[Any]], places: Sequence[str]) -> np.ndarray:
    name = name_of(function)
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords = {key: value for key, value in keywords.items() if key in parameters}
    try:
        # A copy, since a function that edits its arguments would otherwise edit the data set.
        values = function(**_copied(keywords))
        if inspect.iscoroutine(values):
            with concurrent.futures.ThreadPoolExecutor(1) as thread:  # A notebook's own loop runs in this one.
                values = thread.submit(asyncio.run, values).result()
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"the reward {name} raised {type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"
        ) from error
    try:
        with np.errstate(over="ignore"):
            scores = np.array([np.nan if value is None else float(value) for value in values], np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"the reward {name} must return a number or None for each completion: {error}") from error
    if len(scores) != len(places):
        raise UserError(f"the reward {name} returned {len(scores)} values for {len(places)} completions")
    if np.isinf(scores).any():
        raise UserError(f"the reward {name} returned an infinite value for {places[int(np.isinf(scores).argmax())]}")
    return scores
