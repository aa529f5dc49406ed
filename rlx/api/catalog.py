"""Everything that rlx knows by name."""

from collections.abc import Callable
from typing import Any

from rlx.control import catalog as control
from rlx.models.architecture import SIZES
from rlx.preference.dpo import DPO
from rlx.preference.reward_model import RewardModel
from rlx.recipes import Recipe
from rlx.recipes.mix import PUBLISHED, mix
from rlx.rewards.built_in import REWARDS
from rlx.supervised.objective import SFT
from rlx.tasks.brackets import brackets
from rlx.tasks.calculator import calculator
from rlx.tasks.countdown import countdown
from rlx.tasks.grid import grid
from rlx.tasks.key_door import key_door
from rlx.tasks.route import route
from rlx.tasks.sort import sort
from rlx.tasks.task import Task
from rlx.tasks.track import track
from rlx.tasks.tune import tune

RECIPES: dict[str, Callable[..., Recipe]] = {**PUBLISHED, "mix": mix}
ALGORITHMS: dict[str, Callable[..., Any]] = {**RECIPES, "sft": SFT, "dpo": DPO, "reward-model": RewardModel}
ALGORITHMS |= control.ALGORITHMS
TASKS: dict[str, Callable[..., Task]] = {"track": track, "grid": grid, "countdown": countdown, "sort": sort}
TASKS |= {"route": route, "brackets": brackets, "key-door": key_door, "calculator": calculator, "tune": tune}
DEFAULT_TASK = "track"
# For algorithms whose point the default task cannot show. In a sweep of several, the first here decides.
OWN_TASKS = {"hcapo": "key-door", "ppo-hsc": "brackets", "gdpo": "route", "dpo": "tune", "reward-model": "tune"}


def names() -> dict[str, list[str]]:
    known: dict[str, Any] = {"algorithms": ALGORITHMS, "tasks": TASKS, "models": SIZES, "rewards": REWARDS}
    return {kind: [*each] for kind, each in (known | {"environments": control.ENVIRONMENTS}).items()}
