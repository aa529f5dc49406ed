"""The rewards that `--reward` knows by name. They are written as a user's own would be."""

from collections.abc import Callable
from typing import Any

from rlx.rewards import numbers


def text_of(completion: Any) -> str:
    """A completion is text, or one assistant message where the prompt is a list of messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def numeric_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if the completion's number equals that of the `answer` column. An answer with none is unscored."""
    return [
        None if numbers.final_number(str(wanted)) is None else float(numbers.numeric_match(text_of(got), wanted))
        for got, wanted in zip(completions, answer, strict=True)
    ]


def answer_format(completions: list[Any], **_: Any) -> list[float]:
    """1 if the completion ends with `####` and a number, right or wrong."""
    return [float(numbers.ends_with_marked_number(text_of(completion))) for completion in completions]


REWARDS: dict[str, Callable[..., Any]] = {reward.__name__: reward for reward in (numeric_match, answer_format)}
