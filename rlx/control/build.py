"""The options of the control algorithms, and building their Learner."""

import dataclasses
import functools
from typing import Any

from rlx.config.schema import DERIVED, Count, Size, Values
from rlx.control.algorithm import Algorithm
from rlx.control.learner import ControlLearner, Program
from rlx.control.world import World
from rlx.errors import UserError
from rlx.parallel.memory import MemoryNeeds, tree_bytes
from rlx.training.method import Inputs, Method, RunOptions, Setup, tree_layout

_EVALUATIONS = 10


class ControlOptions(RunOptions):
    """The options of the algorithms that act in an environment of states and actions."""

    env: Any = None
    """A name from `rlx list`, or FILE.py:NAME for one with gymnax's interface. Default: the algorithm's own."""
    eval_every: Count = DERIVED
    """Steps between evaluations, besides the first and the last. Default: a tenth of the algorithm's own steps."""
    eval_episodes: Size = 128
    """The episodes of an evaluation."""
    checkpoint_every: Count = 0
    """Steps between checkpoints, besides the first, the last and the best. 0 for no others."""


@dataclasses.dataclass(frozen=True)
class ControlInputs(Inputs):
    world: World
    env: str  # Its name.


def control_defaults(algorithm: Algorithm, inputs: ControlInputs) -> list[Values]:
    steps = inputs.suited.get("steps", algorithm.default_steps)
    return [{"steps": steps, "eval_every": max(1, steps // _EVALUATIONS)}, inputs.suited]


def build_control(options: ControlOptions, algorithm: Algorithm, inputs: ControlInputs) -> Setup:
    world = inputs.world
    if not (world.is_discrete or algorithm.takes_continuous_actions):
        raise UserError(f"{inputs.name} needs discrete actions, and those of {inputs.env} are continuous")
    algorithm.check(world)
    given = algorithm.read_data(world)
    program = inputs.shared.once(Program, world, options.eval_episodes)
    learner = ControlLearner([options.seed], [algorithm], [given.arrays if given else None], program)
    state_bytes = functools.cache(lambda: tree_bytes(learner.shapes()))

    def memory(*_: Any) -> MemoryNeeds:
        return MemoryNeeds(state_bytes())

    def preview() -> list[str]:
        learner.shapes()  # Traces the environment, and so finds its faults.
        return [f"{inputs.env}: {world.describe()}\n{options.steps} steps of {inputs.name}"]

    layout = (program, tree_layout((algorithm, learner.given)))
    return Setup(learner, options, {"train": given.facts} if given else {}, layout, memory, preview)


CONTROL = Method(Algorithm, ControlOptions, control_defaults, build_control)
