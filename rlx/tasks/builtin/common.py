"""What the built-in tasks share: their split, their defaults and their flawed demonstrations."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rlx.data.held_out import hold_out
from rlx.data.rows import Row
from rlx.tasks.task import Task

Corruption = Annotated[float, Field(ge=0, le=1, description="The share of demonstrations with one wrong symbol.")]
Demonstrate = Callable[[Row, np.random.Generator], Any]

_SHORT_ANSWERS = {
    # A task's length limit just fits its longest right answers, which a length penalty would therefore charge.
    "soft_overlong": 0,
    "short_answers": True,
}
EPISODES = {"hindsight_template": "{outcome}{prompt}", "lam_alpha": 2}  # For the tasks that have an environment.


def corrupting(solve: Demonstrate, symbols: str, share: float) -> Demonstrate:
    """Wrap `solve`, so that in `share` of its answers the last of `symbols` is swapped for another.

    A mistake at the end leaves the rest of the answer consistent, which a small model learns much faster from.
    """

    def demonstrate(row: Row, rng: np.random.Generator) -> str:
        answer = solve(row, rng)
        if rng.random() >= share:
            return answer
        at = max(map(answer.rfind, symbols))
        others = symbols.replace(answer[at], "")
        return answer[:at] + others[rng.integers(len(others))] + answer[at + 1 :]

    return demonstrate


def builtin_task(rows: Sequence[Row], defaults: dict[str, Any], **fields: Any) -> Task:
    """Split the rows into training, held-out and test rows, and add the defaults that short answers need."""
    rest, held_out = hold_out(rows, share=0.2)
    train, test = hold_out(rest, share=0.2)
    return Task(train, held_out, test=test, defaults=_SHORT_ANSWERS | defaults, **fields)
