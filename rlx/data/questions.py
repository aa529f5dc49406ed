"""Find the comparisons that ask the same question, where a file gives only whole texts and no prompts."""

import bisect
import itertools
import os
import re
import string
import sys
from collections.abc import Sequence

from rlx.data.examples import Example
from rlx.data.held_out import prompt_text

# Where a question may end. What follows it is then a beginning that the answers happen to share.
_END = re.compile("[.!:](?= )|[?=>\\]\n\u3002\uff01\uff1a\uff1f]")
_SAYS_NOTHING = re.compile(r"([A-Za-z:]+( [A-Za-z]+)?)?")  # As "The" and "Q: what" do.
_FEW, _MAX_ENDS = 3, 256


class Implied(str):
    """A prompt that was not given, but taken from the beginning that a row's answers share."""


def has_no_prompt(example: Example) -> bool:
    return isinstance(example.row["prompt"], Implied) or not example.row["prompt"]


def grouped_by_question(examples: list[Example]) -> list[Example]:
    """Give the examples that have no prompt their question as their group."""
    shared = {at: _shared_text(example) for at, example in enumerate(examples) if has_no_prompt(example)}
    texts = sorted(set(shared.values()))
    question = {text: _question(text, texts) for text in texts}
    root = _roots(sorted(set(question.values())))
    return [x._replace(group=root[question[shared[at]]]) if at in shared else x for at, x in enumerate(examples)]


def _shared_text(example: Example) -> str:
    """Find the beginning that a row's texts share, or where that says nothing, take the best text."""
    wholes = ((example.row["prompt"] + answer).splitlines() for answer in example.texts)
    texts = ["\n".join(filter(None, map(prompt_text, lines))) + " " for lines in wholes]
    # Half a word or half a number is no part of it. A language without spaces is cut at any character.
    shared = os.path.commonprefix(texts).rstrip(string.ascii_letters + string.digits)  # noqa: RUF071
    return texts[0] if _SAYS_NOTHING.fullmatch(shared.strip()) else shared


def _question(text: str, texts: Sequence[str]) -> str:
    """Cut a shared text at the first end that follows more than the file's form, with which many others begin."""
    heads = (text[: found.end()] for found in itertools.islice(_END.finditer(text), _MAX_ENDS))
    return prompt_text(next((head for head in heads if _begins_few(head, texts) is not None), text))


def _begins_few(start: str, texts: Sequence[str]) -> Sequence[str] | None:
    """List the sorted texts that have this beginning, or return None if those are many."""
    first, last = (bisect.bisect_left(texts, start + end) for end in ("", chr(sys.maxunicode)))
    return texts[first:last] if last - first <= max(_FEW, len(texts) // 5) else None


def _roots(questions: Sequence[str]) -> dict[str, str]:
    """Let a question stand for the few longer ones that begin with it. One that begins many is only their form."""
    root: dict[str, str] = {}
    for question in questions:
        if root.setdefault(question, question) == question:
            root |= dict.fromkeys(_begins_few(question + " " * question[-1:].isascii(), questions) or (), question)
    return root
