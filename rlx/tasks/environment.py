"""Episodes and their turns, and text environments with the checks of what they return."""

import contextlib
import copy
import dataclasses
import math
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from rlx.data.rows import Row, row_location
from rlx.errors import UserError
from rlx.models.chat import Message, Messages
from rlx.parallel.signals import wait_for
from rlx.rewards.keywords import pass_or_fail

_GIVEN_PROMPT = "original_prompt"


class Environment(Protocol):
    """A text environment, which a task names as its `environment`. It need not inherit from this class.

    Each episode gets a new instance of a class, or a deep copy of an object. The model reads the prompt, and then
    its actions and the observations alternate until `step` reports the end, or the turns or the tokens run out.
    """

    def reset(self, row: Row) -> str:
        """Start an episode and return its prompt. A row must always give the same prompt, so put any seed in it."""

    def step(self, action: str) -> tuple[str, float, bool]:
        """Take the text of the model's turn, and return the observation, a finite reward, and whether it is over."""


class Action(NamedTuple):
    """The model's side of a turn."""

    text: str
    message: Message  # With tools, it has the turn's `tool_calls` and `reasoning_content`.
    is_whole: bool = True  # False where the episode ran out of tokens in it.
    is_last: bool = False  # No turn may follow it.
    is_malformed: bool = False  # It began a call that cannot be read.


class Turn(NamedTuple):
    action: str
    observation: str
    reward: float
    done: bool
    messages: Sequence[Message] = ()  # The assistant's, and then the replies to it.
    faults: Sequence[str] = ()  # What went wrong in each call of a tool, or "".


@dataclasses.dataclass
class Episode:
    row: Row
    has_tools: bool = False
    environment: Any = None  # Only the process that plays the episode has it.
    tokens: list[int] = dataclasses.field(default_factory=list)  # All that follows its group's prompt.
    turn_of_token: list[int] = dataclasses.field(default_factory=list)  # From 1, and 0 for the environment's.
    own_prompt_tokens: int = 0  # The first `tokens` may end a prompt that differs from the others in its group.
    turns: list[Turn] = dataclasses.field(default_factory=list)
    is_over: bool = False
    truncated: bool = False  # Out of tokens. One that runs out of turns has simply failed.
    has_cut_turn: bool = False
    awaits_score: bool = False  # Until then no other episode may have its environment.

    @property
    def text(self) -> str:
        shown = ((turn.action, "" if self.has_tools and turn.done else f" [{turn.observation}]") for turn in self.turns)
        return " ".join(map("".join, shown))

    @property
    def messages(self) -> Messages:
        """The whole conversation after the prompt."""
        return [message for turn in self.turns for message in turn.messages]

    @property
    def completion(self) -> str | Messages:
        """What rewards receive. Messages end with the assistant's, so no tool's output passes for an answer."""
        if not self.has_tools:
            return self.text
        last = self.turns[-1].messages[0] if self.turns else {"role": "assistant", "content": ""}
        return [*(message for turn in self.turns[:-1] for message in turn.messages), last]

    @property
    def columns(self) -> dict[str, Any]:
        """The columns that reward functions receive besides the row's."""
        if self.has_tools:
            return {"environments": self.environment}
        return {
            "actions": [turn.action for turn in self.turns],
            "observations": [turn.observation for turn in self.turns],
            "turn_rewards": [turn.reward for turn in self.turns],
            "done": any(turn.done for turn in self.turns),
        }


@dataclasses.dataclass(frozen=True)
class TextEnvironments:
    """A task's text environment, which plays a batch of episodes one after another, through the calls of `Tools`."""

    environment: Any

    def reset(self, episodes: Sequence[Episode], seeds: Sequence[str]) -> list[Any]:
        """Give each episode an environment, and return its prompt. Any seed is in the row."""
        for episode in episodes:
            episode.environment = start_episode(self.environment, episode.row)
        return [episode.row["prompt"] for episode in episodes]

    def step(self, episodes: Sequence[Episode], actions: Sequence[Action]) -> list[Turn | None]:
        """Return each episode's turn. An action that did not fit in its episode is never taken."""
        return [
            take_action(episode.environment, action.text, episode.row) if action.is_whole else None
            for episode, action in zip(episodes, actions, strict=True)
        ]


def with_first_prompt(environment: Any, row: Row) -> Row:
    """Return `row` with the prompt that the environment gives it."""
    given = {_GIVEN_PROMPT: row["prompt"]} if "prompt" in row else {}
    return {**row, **given, "prompt": _reset(environment, row)[1]}


def start_episode(environment: Any, row: Row) -> Environment:
    """Return an environment that is reset for one episode of a row from `with_first_prompt`."""
    own = {name: x for name, x in row.items() if name not in ("prompt", _GIVEN_PROMPT)}
    instance, prompt = _reset(environment, own | ({"prompt": row[_GIVEN_PROMPT]} if _GIVEN_PROMPT in row else {}))
    if prompt != row["prompt"]:
        raise UserError(
            f"the environment's reset gave {prompt!r:.60} for {row_location(row)}. A row must always give the same "
            "prompt: to draw at random, put a seed in the row"
        )
    return instance


def _reset(environment: Any, row: Row) -> tuple[Environment, str]:
    """Reset a new instance of a class, or a copy of an object, and return it with its prompt."""
    with naming("reset", row):
        is_object = hasattr(environment, "step") and not isinstance(environment, type)
        instance = wait_for("a new environment", lambda: copy.deepcopy(environment) if is_object else environment())
        prompt = wait_for(f"{type(instance).__name__}.reset", lambda: instance.reset(copy.deepcopy(dict(row))))
    if not isinstance(prompt, str):
        raise UserError(f"the environment's reset must return the prompt as text, not {prompt!r:.60}")
    return instance, prompt


def take_action(environment: Environment, action: str, row: Row) -> Turn:
    with naming(f"step({action!r:.60})", row):
        reply = wait_for(f"{type(environment).__name__}.step", lambda: environment.step(action))
    with contextlib.suppress(TypeError, ValueError):
        observation, reward, done = reply
        if isinstance(observation, str) and math.isfinite(reward):
            messages = [{"role": "assistant", "content": action}, {"role": "user", "content": observation}]
            return Turn(action, observation, float(reward), bool(done), messages)
    raise UserError(f"the environment's step must return (text, a finite reward, done), not {reply!r:.80}")


@contextlib.contextmanager
def naming(call: str, row: Row | None) -> Iterator[None]:
    """Turn an error in an environment's code into a message that names the call, its line and the row."""
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if row is None else f" for {row_location(row)}" if "prompt" in row else f" for the row {row!r:.80}"
        raise UserError(
            f"the environment's {call} raised {type(error).__name__} at {frame.filename}:{frame.lineno}{place}: {error}"
        ) from error


# A run of a user's environment stores a hash of the source of these two, with their docstrings and decorators. Any
# edit of either would keep such a run from resuming.
def success(turn_rewards: list[list[float]], done: list[bool], **_: Any) -> list[float]:
    """1 if the environment ended the episode, and paid more than 0 for its last turn."""
    return [float(has_ended and rewards[-1] > 0) for rewards, has_ended in zip(turn_rewards, done, strict=True)]


def episode_return(turn_rewards: list[list[float]], **_: Any) -> list[float]:
    """The sum of what the environment paid."""
    return [sum(rewards) for rewards in turn_rewards]


pass_or_fail(success)
