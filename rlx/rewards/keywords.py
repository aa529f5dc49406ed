"""The keywords that a reward function receives for a batch of N completions. They follow TRL's convention.

A function gets those that it names, or with `**kwargs` all but `rendered_prompts`. It returns N numbers, with None or
NaN where it does not apply. The lists are copies, so it may change them.

- `prompts`: N texts, or N lists of chat messages. A prompt is repeated for each completion of its group.
- `completions`: N texts. Where the prompt is a list of messages, a completion is a list of one assistant message.
  With tools it is all the messages of the episode, and ends with the assistant's last.
- `environments`: with an environment factory, each episode's instance.
- `completion_ids`: N lists of token ids, without padding.
- `rendered_prompts`: N texts as the model reads them, with the templates applied.
- Any other column of the data: N values. With an environment, `actions`, `observations` and `turn_rewards` are each N
  lists with an entry for each turn, and `done` is N booleans.
- `trainer_state`: a `TrainerState`.
- `log_metric` and `log_extra`: functions that record nothing, and warn once.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from rlx.data.rows import Row
from rlx.io.console import warn

RewardFunction = Callable[..., Any]
Reward = TypeVar("Reward", bound=RewardFunction)
Render = Callable[[Row], str]  # A row's prompt as the model reads it.

NOT_COLUMNS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
ON_REQUEST = "rendered_prompts"  # TRL has no such keyword, so only a function that names it gets it.

# Beyond both, a list for every column would take far more memory than rows with different keys do.
_MANY_COLUMNS, _MANY_CELLS = 32, 2_000_000


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The progress of training, which a reward receives as `trainer_state`. The names are those of transformers."""

    global_step: int = 0  # The training steps taken so far, which is 0 outside training.
    max_steps: int = 1  # The steps of the whole run, which is 1 outside training.
    refitted: Any = None  # The weights and offset of a reward model that this run has refitted.
    is_world_process_zero = True  # TRL's rewards ask this before they log. No other process calls rewards.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"rlx's trainer_state has global_step and max_steps, and no {name}")


@dataclasses.dataclass(frozen=True)
class RewardInputs:
    """N completions, each with its data row and that row's place in its file."""

    rows: Sequence[Row]
    places: Sequence[str]
    texts: Sequence[Any]  # With tools, each is a list of messages.
    token_ids: Sequence[list[int]]
    state: TrainerState
    render: Render | None = None

    def keywords(self, function: RewardFunction, part: range) -> dict[str, Any]:
        """Build the keywords that `function` takes, as copies, since it could otherwise edit the data set."""
        rows = [self.rows[at] for at in part]
        parameters, columns = _parameters(function), column_names(self.rows)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        is_huge = len(columns) > _MANY_COLUMNS and len(columns) * len(rows) > _MANY_CELLS
        keywords: dict[str, Any] = {
            name: _ColumnView(rows, name) if is_huge and name not in parameters else [row.get(name) for row in rows]
            for name in columns
            if name != "prompt" and (takes_all or name in parameters)
        }
        keywords["prompts"] = [row["prompt"] for row in rows]
        keywords["completion_ids"] = [self.token_ids[at] for at in part]
        keywords["completions"] = [_completion(self.rows[at], self.texts[at]) for at in part]
        keywords |= {"trainer_state": self.state, "log_metric": _log_metric, "log_extra": _log_extra}
        if ON_REQUEST in parameters:
            keywords[ON_REQUEST] = list(map(self.render or _unrendered, rows))
        return {name: _copied(value) for name, value in keywords.items() if takes_all or name in parameters}


@dataclasses.dataclass(frozen=True)
class _ColumnView(Sequence[Any]):
    """A column that is read from the rows on demand, since most of what `**kwargs` takes is never looked at."""

    rows: Sequence[Row]
    name: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [_copied(row.get(self.name)) for row in self.rows[at]]
        return _copied(self.rows[at].get(self.name))


def _completion(row: Row, said: Any) -> Any:
    is_as_given = isinstance(row["prompt"], str) or not isinstance(said, str)
    return said if is_as_given else [{"role": "assistant", "content": said}]


def _unrendered(row: Row) -> str:
    """Return the text that a reply continues with no model: the prompt, or a last message that is the assistant's."""
    prompt = row["prompt"]
    if isinstance(prompt, str):
        return prompt
    return prompt[-1]["content"] if prompt[-1]["role"] == "assistant" else ""


def pass_or_fail(function: Reward) -> Reward:
    """Mark a reward that gives only 0 or 1, so that its mean may be called pass@1."""
    function.is_pass_or_fail = True  # type: ignore[attr-defined]
    return function


def column_names(rows: Sequence[Row]) -> list[str]:
    names: dict[str, None] = {}
    longest: Collection[str] = ()
    for row in rows:
        if (keys := row.keys()) is not longest:  # A file's sparse rows share one view of all its columns.
            names.update(dict.fromkeys(keys))
            longest = keys if len(keys) >= len(longest) else longest
    return list(names)


def numeric_columns(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    """Return as float32 each column whose cells are all numbers, as text or not, or are empty, which gives NaN."""
    found = {}
    for name in column_names(rows):
        cells = (row.get(name) for row in rows)
        with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
            found[name] = np.array([np.nan if x is None or x == "" else float(x) for x in cells], np.float32)
    return {name: x for name, x in found.items() if name != "prompt" and not np.isnan(x).all()}


def required_by(function: RewardFunction) -> list[str]:
    named = (p for p in _parameters(function).values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return [parameter.name for parameter in named if parameter.default is parameter.empty]


def _parameters(function: RewardFunction) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function, follow_wrapped=False).parameters


def _copied(value: Any) -> Any:
    """Copy nested lists and dicts. `copy.deepcopy` is slow on thousands of token ids."""
    if isinstance(value, list):
        return [_copied(item) if isinstance(item, (list, dict)) else item for item in value]
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value


def _log_metric(name: str, value: float) -> None:
    _warn_once("rlx drops what a reward gives to log_metric. To log a number, make it a reward of weight 0")


def _log_extra(column: str, values: list[Any]) -> None:
    _warn_once("rlx drops what a reward gives to log_extra")


_warn_once = functools.cache(warn)
