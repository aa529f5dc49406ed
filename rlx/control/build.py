"""The options of the control algorithms, and building their Learner."""

import dataclasses
import functools
from typing import Any

from rlx.config.schema import DERIVED, Count, Size, Values, merged, parse_one
from rlx.control.algorithm import GYMNASIUM, Algorithm
from rlx.control.learner import ControlLearner, Program
from rlx.control.world import World
from rlx.errors import UserError
from rlx.parallel.memory import MemoryNeeds, tree_bytes
from rlx.training.method import Inputs, Method, RunOptions, Setup, tree_layout

_EVALUATIONS = 10
_GYMNASIUM_EPISODES = 10


class ControlOptions(RunOptions):
    """The options of the algorithms that act in an environment of states and actions."""

    env: Any = None
    """A name from `rlx list`, gymnasium:ID, or FILE.py:NAME for your own. Default: the algorithm's own."""
    eval_every: Count = DERIVED
    """Steps between evaluations, besides the first and the last. Default: a tenth of the algorithm's own steps."""
    eval_episodes: Size = 128
    """The episodes of an evaluation. In Gymnasium's environments, which are slower, the default is 10."""
    checkpoint_every: Count = 0
    """Steps between checkpoints, besides the first, the last and the best. 0 for no others."""


@dataclasses.dataclass(frozen=True)
class ControlInputs(Inputs):
    world: World
    env: str  # Its name.


def suited_options(algorithm: Any, world: World, env: str, given: Values) -> dict[str, Any]:
    """Return the defaults that an algorithm, or its class, has for this environment."""
    suited = dict(algorithm.suited_to.get(GYMNASIUM, {}) if world.is_gymnasium else {})
    suited |= algorithm.suited_to.get(env, {})
    own = {name: getattr(algorithm, name, None) for name in ("lr_schedule", "schedule_steps")}
    if (values := merged(own, suited, given)).get("lr_schedule") == "linear" and not own["schedule_steps"]:
        suited["schedule_steps"] = parse_one(ControlOptions, "steps", values.get("steps", algorithm.default_steps)) or 1
    return suited


def control_defaults(algorithm: Algorithm, inputs: ControlInputs) -> list[Values]:
    steps = inputs.suited.get("steps", algorithm.default_steps)
    episodes = {"eval_episodes": _GYMNASIUM_EPISODES} if inputs.world.is_gymnasium else {}
    return [{"steps": steps, "eval_every": max(1, steps // _EVALUATIONS)}, episodes, inputs.suited]


def build_control(options: ControlOptions, algorithm: Algorithm, inputs: ControlInputs) -> Setup:
    world = inputs.world
    if world.is_gymnasium and not algorithm.takes_gymnasium:
        raise UserError(f"{inputs.name} cannot act in Gymnasium's environments, and {inputs.env} is one")
    if not (world.is_discrete or algorithm.takes_continuous_actions):
        raise UserError(f"{inputs.name} needs discrete actions, and those of {inputs.env} are continuous")
    with world.running():
        algorithm.check(world)
    if (last := getattr(algorithm, "schedule_steps", None)) and options.steps > last:
        inputs.display.warn(f"the learning rate is 0 from step {last}: fork the run with a larger --schedule-steps")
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
