"""The built-in tools: a calculator, and Python in the sandbox of the code rewards."""

import ast
import operator
import threading
from collections.abc import Callable
from typing import Any

from rlx.rewards.code import runner

_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
# What the program printed would otherwise wait in its buffer, and follow the error that ends it.
_IN_ORDER = "import sys; sys.stdout = sys.stderr; exec({!a}, {{'__name__': '__main__'}})"
_MAX_CHARACTERS, _MAX_BITS = 1000, 4096  # Nothing can interrupt one operation on huge numbers.


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets.
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"The expression has more than {_MAX_CHARACTERS} characters.")
    value = _evaluate(ast.parse(expression.strip().replace("^", "**"), "expression", "eval").body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float()):
            return node.value
        case ast.UnaryOp(op=op) if type(op) in _OPERATIONS:
            return _OPERATIONS[type(op)](_evaluate(node.operand))
        case ast.BinOp(op=op) if type(op) in _OPERATIONS:
            left, right = _evaluate(node.left), _evaluate(node.right)
            bits = left.bit_length() if isinstance(left, int) else 0
            if (bits - 1) * (abs(right) if isinstance(op, ast.Pow) else 1) > _MAX_BITS:
                raise OverflowError("The result is too large.")
            return _OPERATIONS[type(op)](left, right)
    raise ValueError("Give only numbers with + - * / // % ** and brackets.")


def python_tool(limits: runner.Limits) -> Callable[[str], str]:
    """Make the tool that runs programs under these limits, as many at once as there are cores."""
    cores = threading.Semaphore(runner.count_cores())

    def python(code: str) -> str:
        """Run a Python program, and return what it prints.

        Args:
            code: The whole program.
        """
        with cores:
            (outcome,) = runner.run([_IN_ORDER.format(code)], limits)
        if outcome.status is None or outcome.status in runner.OUT_OF_TIME:
            raise TimeoutError(f"The program took more than {limits.seconds:g} s.")
        if outcome.status:
            raise RuntimeError(outcome.last_words)
        return outcome.output.rstrip()

    python.has_own_time_limit = True  # type: ignore[attr-defined]  # Its wait for a core must not count.
    return python
