"""Write a table of plain text as Markdown or LaTeX, in which no cell is read as markup."""

import re
from collections.abc import Sequence

from rlx.io.console import printable

Rows = Sequence[Sequence[str]]

_LATEX = {sign: "\\" + sign for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def markdown(rows: Rows, alignments: str, caption: str) -> str:
    """Return a table under its caption. The first row is the header. `alignments` has `l` or `r` for each column."""
    header, *body = ([_markdown_text(cell) for cell in row] for row in rows)
    rule = ["---:" if side == "r" else "---" for side in alignments]
    return f"{_markdown_text(caption)}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))


def latex(rows: Rows, alignments: str, caption: str) -> str:
    """Return a `table` environment for the package booktabs. The arguments are those of `markdown`."""
    header, *body = (" & ".join(map(_latex_text, row)) + r" \\" for row in rows)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])


def _markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", _one_line(text))
    # Only some dialects take a backslash before these, and all read an entity.
    return re.sub(r"[<>&$~]", lambda sign: f"&#{ord(sign[0])};", escaped)


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(sign, sign) for sign in _one_line(text))
    return re.sub(r"-(?=-)", "-{}", escaped)  # Two hyphens would be set as one dash.


def _one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")
