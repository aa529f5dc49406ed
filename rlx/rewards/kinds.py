"""Grade an answer as what its gold answer is: a number, an expression or a text."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator

from rlx.rewards.extraction import final_answer, plain, stated_answer
from rlx.rewards.numbers import final_number, gold_number

# A verdict, or the two expressions on which Math-Verify must give it: the completion's and the gold one.
Comparison = bool | tuple[str, str]

_NAMES = r"(?:sqrt|pi|log|ln|exp|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|inf|and|or)(?![A-Za-z])"
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|" + _NAMES)
_TRAILING_UNIT = re.compile(r"(?<=[^\s,])\s{0,3}\\(?:text\w{0,6}|mbox|mathrm)\{[ A-Za-z./]{2,40}\}(?:\^\{?\d\}?)?$")
# Math-Verify would read these as ratios, differences and products, and find them equal to other things.
_ONLY_TEXT = re.compile(
    r"""  \d[\d.]{0,20} (?:[ ]?:[ ]?\d+)+ [ ]?[APap]?\.?[Mm]?\.?         # 3:45 pm
        | \d+ (?:[-/. ]\d+)+ (?:[T ]\d+:[\d:]+Z?)?                       # 2024-01-05, 1.2.3, 3 1 2
        | \d{1,2}[ ]?(?i:[ap]\.?m\.?|st|nd|rd|th) | \d+[ ]?(?:BCE?|AD|CE) | \d{3}0s
        | \d* (?:[A-Z][a-z]?|_\d{1,3}|[-/(). ])+ (?:\^\{?\d?[-+]\}?)?  # H_2O, AC/DC
    """,
    re.VERBOSE,
)
_FORMULA = re.compile(r"(?:[A-Z][a-z]?\d*)+")

_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$([^$\n]+)\$(?!\d)|\\[(\[]((?:[^\\]|\\[^()\[\]])+)\\[)\]]",
)
_JOINED_SPANS = re.compile(r"(?:\$|\\\))(?:,?[ ](?:and|or)|,)[ ](?:\$|\\\()")
# A word, but not the yz of x + yz, the ABC of a triangle, or one inside \text{}.
_PROSE_WORD = re.compile(
    rf"(?<!\S)(?<![-+*/=][ ])(?!{_NAMES})(?:[^\W\d_][a-z']{{2,}}|(?i:i[stnf]|[sn]o|[wb]e|of|to|a[st]|by|[ckm]m|kg|ft))"
    r"[,:]?(?!\S)(?![ ][-+^*/][ ])(?![^{}]{0,60}\})"
)
_SENTENCE_END = re.compile(r"(?<=\S\S)[.!][ ]")
_COPULA = re.compile(r"\b(?:is|are|was|were)[ ](?:(?:at|on|in)[ ])?|(?<=[a-z][ ])(?:at|on)[ ](?=\d)|[:\uff1a][ ]")
_DOUBT = re.compile(r"\b(?:not|never|n?or)\b|n't")
_LABEL = re.compile(r"\(?([A-J])[).:][ ]|(?i:(yes|no|true|false)[,.!:][ ])")
_ANY_LABEL = re.compile(r"\b(?:[A-H]|(?i:yes|no|true|false))\b")


def compare_by_kind(completion: str, gold: str) -> Comparison:
    r"""Compare as the gold answer's `kind` asks. Only expressions that are written differently are left open.

    >>> compare_by_kind("So it is **Paris**.", "paris"), compare_by_kind(r"\boxed{\sqrt{50}}", r"5\sqrt{2}")
    (True, ('\\sqrt{50}', '5\\sqrt{2}'))
    """
    return _comparer(gold)(completion)


def compare_as_expressions(completion: str, gold: str) -> Comparison:
    """Return the two final expressions, or a verdict if they are written alike or the completion has none."""
    got, wanted = final_expression(completion), final_expression(gold)
    if not got or _spaced(plain(got)) == _spaced(plain(wanted)):
        return bool(got)
    return got, wanted


def kind(gold: str) -> str:
    r"""Tell whether a gold answer is a number, an expression or a text.

    >>> [kind(gold) for gold in ("$1,250", r"5\sqrt{2}", "(3, 4)", "3:45", "H2O", "2024-01-05", r"\text{(B)}")]
    ['number', 'expression', 'expression', 'text', 'text', 'text', 'text']
    """
    if gold_number(gold) is not None:
        return "number"
    text = plain(_TRAILING_UNIT.sub("", _unwrapped(_gold_text(gold))))
    rest = _COMMAND.sub(" ", text)
    if _ONLY_TEXT.fullmatch(text) or re.search(r"[A-Za-z]\d", rest):
        return "text"
    is_typeset = re.search(r"\\[A-Za-z]|[\^√π∞]", text)
    if re.search(r"[^\W\d_]{3}", rest) and (not is_typeset or re.search(r"[A-Za-z]{3} [A-Za-z]{3}", rest)):
        return "text"
    return "expression" if is_typeset or re.search(r"\d|\bpi\b|[\w)] ?[-+*/=<>] ?[\w(]|^-\w", text) else "text"


def final_expression(text: str) -> str:
    r"""Return the final answer as bare LaTeX. In prose that is the last formula, whole.

    >>> final_expression(r"So the side is $5\sqrt{2}$ cm."), final_expression("The answer is x + 1. Done")
    ('5\\sqrt{2}', 'x + 1')
    """
    answer, marker = final_answer(text)
    if marker != "box":
        answer = _JOINED_SPANS.sub(", ", stated_answer(answer) or answer)
        spans = list(_MATH_SPAN.finditer(answer))
        if spans and not re.search(r"\d", answer[spans[-1].end() :]):
            answer = "".join(filter(None, spans[-1].groups()))
        elif not answer.startswith(r"\begin"):
            parts = (part for line in answer.splitlines() for part in _PROSE_WORD.split(line.rstrip(".")))
            formulas = [_SENTENCE_END.split(part)[0] for part in parts if re.search(r"\w", part)]
            answer = formulas[-1] if formulas else ""
    return _TRAILING_UNIT.sub("", _unwrapped(answer))


@functools.lru_cache(maxsize=4096)
def _comparer(gold: str) -> Callable[[str], Comparison]:
    """Read a gold answer once for all its completions."""
    match kind(gold):
        case "number":
            wanted = gold_number(gold)
            return lambda completion: final_number(completion) == wanted
        case "expression":
            return functools.partial(compare_as_expressions, gold=gold)
    return functools.partial(_same_text, _gold_text(gold))


def _gold_text(gold: str) -> str:
    answer = final_answer(gold).text
    return stated_answer(answer) or answer or gold


def _unwrapped(text: str) -> str:
    return text.strip().rstrip(".,").strip(" *$").rstrip(".,")


def _same_text(gold: str, completion: str) -> bool:
    wanted = _normalized(gold)
    for got in map(_normalized, readings(completion)):
        # Letter case counts only between two formulas, such as CO and Co.
        are_formulas = _FORMULA.fullmatch(got) and _FORMULA.fullmatch(wanted) and wanted.lower() not in ("no", "ok")
        if got == wanted if are_formulas else got.casefold() == wanted.casefold():
            return True
    return False


def readings(completion: str) -> Iterator[str]:
    """Yield the final answer, and then that answer without the words that introduce or explain it."""
    answer, marker = final_answer(completion)
    yield answer
    stated = stated_answer(answer)
    line = plain(stated or answer.rpartition("\n")[2])
    yield line
    label = _LABEL.match(line)  # "B) Paris" and "Yes, it is", unless they go on to give another.
    if label and len({each.lower() for each in _ANY_LABEL.findall(line)}) <= 1:
        yield label[1] or label[2]
    if stated:
        yield _SENTENCE_END.split(line)[0]
    elif marker != "box" and not _DOUBT.search(line):
        yield _COPULA.split(line)[-1]


def _normalized(text: str) -> str:
    """Remove the markup, closing punctuation, commas, article and spacing that leave a text the same answer."""
    words = unicodedata.normalize("NFKC", plain(text)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    words = re.sub(r"(?<=[A-Za-z)])_(?=\d)|(?<=[A-Za-z])\.", "", words).replace(",", " ")
    words = words.strip(" .!{}\"'`“”。")
    words = re.sub(r"^\((\w+)\)$|^(\w)\)$|^\*([^*]+)\*$", r"\1\2\3", words)
    return _spaced(re.sub(r"(?i)^(?:the|an?) (?=[a-z]{3})(?!and\b)", "", words)) or text.strip()


def _spaced(text: str) -> str:
    """Keep a space only between two letters or two digits, where it separates them."""
    return re.sub(r"(?<=\d)( )(?=\d)|(?<=[^\W\d])( )(?=[^\W\d])| ", r"\1\2", " ".join(text.split()))
