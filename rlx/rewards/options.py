"""The options that choose rewards, and say how they are run and combined."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat

from rlx.config.schema import MAY_CHANGE, Count, Follows, OneOrMore, Options, Size, Text, path_as_text
from rlx.errors import UserError
from rlx.rewards.components import Rewards
from rlx.rewards.composition import Composition

_FOLLOWS_REWARD = Follows("reward")
_Reward = Annotated[Any, BeforeValidator(path_as_text)]


COMPOSING = ("reward_weights", "condition", "gate", "gate_cap")  # The options that make one reward of several.


class CodeOptions(Options):
    run_code: Annotated[bool, _FOLLOWS_REWARD, MAY_CHANGE] = False
    """Let the reward passes_tests or the tool python run the model's programs, in a sandbox that needs bubblewrap."""
    run_code_unconfined: bool = False
    """Run the model's programs with no sandbox: they can read and delete your files, and use the network."""
    code_seconds: PositiveFloat = 5
    """The CPU seconds that one of the model's programs may take."""
    code_megabytes: Size = 1024
    """The memory that one of the model's programs may take, in megabytes."""
    code_prefix: Text | None = None
    """A command that starts each program's Python, inside the sandbox if there is one."""


class CallingOptions(CodeOptions):
    reward_timeout: Annotated[PositiveFloat | None, _FOLLOWS_REWARD, MAY_CHANGE] = None
    """The seconds that one call of a reward or labeller function may take. Default: no limit."""
    reward_retries: Annotated[Count, _FOLLOWS_REWARD, MAY_CHANGE] = 0
    """How many more times to call such a function after it raises an exception or runs out of time."""


class RewardOptions(CallingOptions):
    reward: Annotated[list[_Reward] | None, OneOrMore, Field(min_length=1), _FOLLOWS_REWARD] = None
    """The rewards: built-in names, FILE.py:FUNC, or reward model runs. Default: the task's, else answer_match."""
    correct_reward: Annotated[Text | None, _FOLLOWS_REWARD] = None
    """The reward that says whether a completion is correct. Default: the task's own if it is used, else the first."""
    reward_range: Annotated[list[Text], OneOrMore, _FOLLOWS_REWARD] = []
    """A reward's range, as NAME:LOW:HIGH. A score outside it stops the run. The pass mark is HIGH, in place of 1."""


class CompositionOptions(RewardOptions):
    reward_weights: Annotated[list[float] | None, OneOrMore, _FOLLOWS_REWARD] = None
    """The weight of each reward in the total. Default: 1 each."""
    condition: Annotated[list[Text], OneOrMore, _FOLLOWS_REWARD] = []
    """NAME:OTHER[:THRESHOLD]. The reward NAME is paid only where OTHER is passed, or reaches the threshold."""
    gate: Annotated[list[Text], OneOrMore, _FOLLOWS_REWARD] = []
    """NAME[:THRESHOLD]. Where this reward is not passed, or is below the threshold, --gate-cap caps the total."""
    gate_cap: Annotated[float, _FOLLOWS_REWARD] = 0.0
    """The highest total reward that a completion can earn if it fails a gate."""


def build_composition(options: CompositionOptions, rewards: Rewards) -> Composition:
    if options.gate_cap and not options.gate:
        raise UserError("--gate-cap needs a --gate")
    weights = options.reward_weights
    if weights and len(weights) < len(rewards.names) and getattr(rewards.functions[-1], "is_from_environment", False):
        weights = [*weights, 1.0]  # As in TRL, an environment's own reward needs no weight.
    return Composition.of(rewards, weights, options.gate, options.condition, options.gate_cap)
