"""Everything that rlx knows by name."""

from collections.abc import Callable

from rlx.models.architecture import SIZES
from rlx.recipes import Recipe, grpo
from rlx.rewards.built_in import REWARDS
from rlx.tasks.countdown import countdown
from rlx.tasks.grid import grid
from rlx.tasks.sort import sort
from rlx.tasks.task import Task

ALGORITHMS: dict[str, Callable[..., Recipe]] = {"grpo": grpo}
TASKS: dict[str, Callable[..., Task]] = {"grid": grid, "countdown": countdown, "sort": sort}
DEFAULT_TASK = "grid"


def names() -> dict[str, list[str]]:
    return {"algorithms": [*ALGORITHMS], "tasks": [*TASKS], "models": [*SIZES], "rewards": [*REWARDS]}
