"""Find the answer in a completion, and have the library's scorer judge it. Only its full score passes.

The library pays a part for any text that holds the answer, so the answer is found first. Some of its scorers pass
text to `eval`, and a few pass wrong answers. Those are named here, as of version 0.1.25, which setup.py pins.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from rlx.errors import UserError
from rlx.rewards import kinds, time_limit
from rlx.rewards.extraction import final_answer, plain, stated_answer
from rlx.rewards.keywords import RewardFunction, pass_or_fail
from rlx.rewards.numbers import final_number
from rlx.tasks.reasoning_gym import worker

Entry = dict[str, Any]  # The library's problem, with its `question`, `answer` and `metadata`.

# Only the answer itself is right. The first four would `eval` any other text, and the last would pass it.
_EXACT = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "game_of_life_halting")
# These reach `eval` through SymPy, so only text of the patterns below is scored.
_SUMS = ("countdown", "puzzle24")
_FORMULAS = ("intermediate_integration", "polynomial_multiplication", "simple_integration")
_SUM = re.compile(r"(?!.*(?:\*\s*\*|/\s*/))[0-9+*/() -]{1,1000}")
_NAME = r"(?<![\w.])(?:[A-Za-z]|a?(?:sin|cos|tan)h?|exp|log|ln|sqrt|pi|Abs)(?![\w.])"
_FORMULA = re.compile(rf"(?:[0-9.+*/() -]|{_NAME}){{1,5000}}")
_AS_PYTHON = str.maketrans({"^": "**", "\N{MULTIPLICATION SIGN}": "*", "÷": "/", "\N{MINUS SIGN}": "-"})

_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]\d{1,3})?")
_QUOTIENT = re.compile(r"(?:/|frac.{1,40}?)[ {-]*\d[\d.,]*\D*\Z|[¼-¾⅐-⅞]")
_HUGE_EXPONENT = re.compile(r"(?<!\w)[\d.,_]{1,99}[eE][-+]?[\d,_]{5}")  # Reading it exactly would stall the run.
_FENCED = re.compile(r"```[a-z]*\n(.*?)```", re.DOTALL)
_LONG_STATEMENT = re.compile(r"\banswer (?:to|for) [^.\n]{1,80}? is\b")  # "The answer to the problem is".
_LABELS = ("yes", "no", "true", "false")


def build_reward(name: str, dataset: Any, entries: Mapping[str, Entry]) -> RewardFunction:
    """Make the task's reward. The problems stay out of the rows, since some scorers execute parts of them."""
    # Some scorers print what is wrong with each answer. Redirecting the output would not be safe among threads.
    vars(sys.modules[type(dataset).__module__])["print"] = lambda *_, **__: None

    @pass_or_fail
    def solves_problem(prompts: list[Any], completions: list[str], **_: Any) -> list[float]:
        if not all(isinstance(prompt, str) and prompt in entries for prompt in prompts):
            raise UserError("it scores only the problems of its own task, so give another --reward")
        return [float(_solves(name, dataset, entries[p], text)) for p, text in zip(prompts, completions, strict=True)]

    return solves_problem


def _solves(name: str, dataset: Any, entry: Entry, completion: str) -> bool:
    gold = entry["answer"] or ""
    if completion.strip() == gold.strip() != "":
        return True
    for answer in filter(None, dict.fromkeys(_answers(completion, gold))):
        if answer == gold or (gold.lower() in _LABELS and answer.lower() == gold.lower()):
            return True
        if not _HUGE_EXPONENT.search(answer) and _passes(name, dataset, entry, answer):
            return True
    return False


def _passes(name: str, dataset: Any, entry: Entry, answer: str) -> bool:
    metadata = entry["metadata"]
    if name in _EXACT:
        return answer in metadata.get("valid_answers", ())
    if name in _SUMS:
        import reasoning_gym

        # puzzle24's own scorer takes any four numbers, and 24.9 for 24.
        answer, problem = answer.partition("=")[0].translate(_AS_PYTHON), {"metadata": {"target": 24, **metadata}}
        return bool(_SUM.fullmatch(answer)) and _is_full(
            reasoning_gym.get_score_answer_fn("countdown"), answer, problem
        )
    if name in _FORMULAS:
        answer = answer.rpartition("=")[2].translate(_AS_PYTHON).strip()
        question = (json.dumps([name, entry], default=str), answer)
        return bool(_FORMULA.fullmatch(answer)) and time_limit.check_all(worker.passes, [question])[question] is True
    return _is_full(dataset.score_answer, answer, entry)


def _is_full(score: Callable[[str, Entry], float], answer: str, entry: Entry) -> bool:
    try:
        return score(answer, entry) >= 1
    except Exception:  # Several scorers raise on text that is not of their form.
        return False


def _answers(completion: str, gold: str) -> Iterator[str]:
    """Yield the final answer, and then ever smaller parts of it. So a list of guesses gives one chance."""
    completion = _LONG_STATEMENT.sub("answer is", completion)
    if _NUMBER.fullmatch(gold):
        yield _number(completion, gold)
        return
    text, lines = final_answer(completion).text, gold.strip().count("\n") + 1
    blocks = _FENCED.findall(text)
    if blocks and (lines > 1 or text.endswith("```")):
        text = blocks[-1].strip()
    yield text
    if lines > 1:
        yield "\n".join(text.split("\n")[-lines:])
        return
    stated, last = stated_answer(text), text.rpartition("\n")[2]
    for part in [stated] if stated else [last, re.split(": | is ", last)[-1]]:  # As written, since ** may be a power.
        yield from (part, part.rstrip(".").strip(' *`$"').rstrip("."))
    for part in kinds.readings(text):
        yield plain(part).rstrip(".!").strip('`"')


def _number(completion: str, gold: str) -> str:
    """Write the completion's final number as the scorer expects it, or nothing if there is none."""
    text, marker = final_answer(completion)
    stated = None if marker else stated_answer(text)
    value = final_number(sentence := re.split(r"[.!] ", stated)[0]) if stated else None
    text, value = (text, final_number(completion)) if value is None else (sentence, value)
    if value is None or max(abs(value.numerator), value.denominator) > 10**400:
        return ""
    if _QUOTIENT.search(text[-200:]):  # It stays one, or a copy of the question 12 / 4 would pass for 3.
        return f"{value.numerator}/{value.denominator}"
    return gold if value == Fraction(gold) else f"{Decimal(value.numerator) / value.denominator:f}"
