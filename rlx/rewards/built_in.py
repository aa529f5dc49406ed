"""The rewards that `--reward` knows by name. They are written as a user's own would be."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rlx.config.schema import function_name
from rlx.errors import UserError, explaining
from rlx.io.console import warn
from rlx.rewards import json_text, kinds, numbers, symbolic, time_limit
from rlx.rewards.code.graders import PassesTests, valid_syntax
from rlx.rewards.extraction import final_answer, gold_answers
from rlx.rewards.keywords import RewardFunction, pass_or_fail


def completion_text(completion: Any) -> str:
    """Return a completion's text, which is inside an assistant message where the prompt is a list of messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


@pass_or_fail
def answer_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 if the final answer is that of the `answer` column, compared as a number, an expression or a text."""
    return _grade("answer_match", kinds.compare_by_kind, completions, map(gold_answers, answer), unreadable=False)


@pass_or_fail
def numeric_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 if the completion's number equals that of the `answer` column. An answer that is no number is unscored."""
    return _grade("numeric_match", numbers.numeric_match, completions, map(numeric_answers, answer))


def numeric_answers(answer: Any) -> list[str]:
    return [gold for gold in gold_answers(answer) if numbers.expected_number(gold) is not None]


@pass_or_fail
def answer_format(completions: list[Any], **_: Any) -> list[float]:
    """Give 1 if the completion ends with `####` and a number, right or wrong."""
    return [float(numbers.ends_with_marked_number(completion_text(completion))) for completion in completions]


@pass_or_fail
def exact_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 if the completion or its final answer is the `answer` column's text, apart from outer white space."""

    def is_exact(text: str, gold: str) -> bool:
        return gold.strip() in (text.strip(), final_answer(text).text)

    return _grade("exact_match", is_exact, completions, map(gold_answers, answer))


@pass_or_fail
def math_verify(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """Give 1 if Math-Verify finds the final answer equal to `answer`. An answer that it cannot read is unscored."""
    golds = (filter(kinds.final_expression, gold_answers(each)) for each in answer)
    return _grade("math_verify", kinds.compare_as_expressions, completions, golds)


def _grade(
    name: str,
    compare: Callable[[str, str], kinds.Comparison],
    completions: list[Any],
    golds: Iterable[Iterable[str]],
    unreadable: bool | None = None,
) -> list[float | None]:
    """Give 1 where a completion matches any of its gold answers, and None where none could be compared with it."""
    rows = [
        [compare(completion_text(got), gold) for gold in each] for got, each in zip(completions, golds, strict=True)
    ]
    undecided = [pair for row in rows if True not in row for pair in row if isinstance(pair, tuple)]
    decided = _in_time(name, symbolic.is_equal, undecided, unreadable)
    verdicts = ([decided.get(each) if isinstance(each, tuple) else each for each in row] for row in rows)
    return [max((float(each) for each in row if each is not None), default=None) for row in verdicts]


def _in_time(
    name: str, check: time_limit.Check, questions: list[time_limit.Question], unreadable: bool | None = None
) -> dict[time_limit.Question, bool | None]:
    """Run a check that may be slow. A question that runs out of time is wrong, and one not tried is unscored."""
    replies = time_limit.check_all(check, questions)
    each = [replies[question] for question in questions]
    if slow := each.count("too slow"):
        left = f", and left {each.count('not tried')} more unscored" if "not tried" in each else ""
        warn(f"{name} ran out of time on {slow} of {len(each)} comparisons, which count as wrong{left}")
    meaning = {True: True, False: False, None: unreadable, "too slow": False, "not tried": None}
    return {question: meaning[reply] for question, reply in replies.items()}


@pass_or_fail
def json_valid(completions: list[Any], **_: Any) -> list[float]:
    """Give 1 if the whole completion is JSON."""
    return [float(json_text.conforms(completion_text(completion))) for completion in completions]


def no_reward(completions: list[Any], **_: Any) -> list[float]:
    """0 for every completion, where there is nothing to grade by, as in distillation on prompts alone."""
    return [0.0] * len(completions)


def _regex(pattern: str) -> RewardFunction:
    with explaining("the pattern is not a regular expression", re.error, OverflowError):
        re.compile(pattern)

    @pass_or_fail
    def regex(completions: list[Any], **_: Any) -> list[float | None]:
        questions = [(pattern, completion_text(completion)) for completion in completions]
        verdicts = map(_in_time("regex", time_limit.is_found, questions).get, questions)
        return [None if found is None else float(found) for found in verdicts]

    return regex


def _tag_format(listed: str) -> RewardFunction:
    names = [name.strip() for name in listed.split(",")]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"[\w-]+", name) for name in names):
        raise UserError("give different names, with commas and no angle brackets, as in tag_format:think,answer")
    tags = [tag for name in names for tag in (f"<{name}>", f"</{name}>")]
    layout = re.compile(r"\s*".join(f"<{name}>.*</{name}>" for name in names), re.DOTALL)

    @pass_or_fail
    def tag_format(completions: list[Any], rendered_prompts: list[str], **_: Any) -> list[float]:
        # The templates of reasoning models write the first tag themselves.
        opened = (tags[0] if prompt.rstrip().endswith(tags[0]) else "" for prompt in rendered_prompts)
        texts = (tag + completion_text(completion).strip() for tag, completion in zip(opened, completions, strict=True))
        # Counting comes first, and spares the pattern from backtracking through repeated tags.
        return [float(all(text.count(tag) == 1 for tag in tags) and bool(layout.fullmatch(text))) for text in texts]

    return tag_format


def _json_schema(file: str) -> RewardFunction:
    is_valid = json_text.read_schema(Path(file).expanduser())

    @pass_or_fail
    def json_schema(completions: list[Any], **_: Any) -> list[float]:
        return [float(json_text.conforms(completion_text(completion), is_valid)) for completion in completions]

    return json_schema


def _length(tokens: str) -> RewardFunction:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", tokens):
        raise UserError("give a whole number of tokens from 1, as in length:200")
    limit = int(tokens)

    def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [limit / max(limit, len(ids)) for ids in completion_ids]

    return length


@dataclasses.dataclass(frozen=True)
class WithArgument:
    """A reward that is written NAME:ARGUMENT."""

    make: Callable[[str], RewardFunction]
    example: str
    reads_file: bool = False


WITH_ARGUMENT = {
    "regex": WithArgument(_regex, r"'^\d+$'"),
    "tag_format": WithArgument(_tag_format, "think,answer"),
    "json_schema": WithArgument(_json_schema, "schema.json", reads_file=True),
    "length": WithArgument(_length, "200"),
}
passes_tests = PassesTests()  # --run-code puts one with limits in its place.
_FOR_TEXT = (answer_match, numeric_match, answer_format, exact_match, math_verify, json_valid, no_reward)
_FOR_CODE = (passes_tests, valid_syntax)
REWARDS: dict[str, Any] = {function_name(reward): reward for reward in (*_FOR_TEXT, *_FOR_CODE)} | WITH_ARGUMENT


def split_argument(spec: Any) -> tuple[str, str] | None:
    """Split NAME:ARGUMENT, or return None for anything else. Single quotes are removed, as a shell would do."""
    name, _, argument = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    if name not in WITH_ARGUMENT or not argument:
        return None
    return name, argument[1:-1] if re.fullmatch(r"'[^']+'", argument) else argument
