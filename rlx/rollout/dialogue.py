"""The course of episodes: the model's turns and the replies to them, within the limits on turns and tokens."""

import dataclasses
import inspect
import operator
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any

from rlx.data.prompts import PromptFormat
from rlx.data.rows import Row, with_values
from rlx.errors import UserError
from rlx.generation.stopping import Stopping
from rlx.models.tokenizer import Tokenizer
from rlx.rollout.turn_format import TurnFormat
from rlx.tasks.environment import Action, Episode, TextEnvironments, Turn
from rlx.tasks.tools import Tools

_OUTCOME_TOKENS = 128
_ANSWER_TOKENS = 64  # A tool's output leaves the model that many, or a quarter of those that remain.
_LONGEST_TOKEN = 64  # In characters, but for a rare one.
_CUT = " [cut]"

Where = Callable[[Callable[[], Any]], Any]  # Calls the environments, in this process or in the first of several.


@dataclasses.dataclass(frozen=True, eq=False)
class Dialogue:
    """The way in which one model writes an environment's episodes. All that follows the prompt has `max_tokens`."""

    environments: TextEnvironments | Tools
    tokenizer: Tokenizer
    form: PromptFormat
    stopping: Stopping
    max_turns: int
    max_turn_tokens: int
    max_tokens: int
    hindsight_template: str
    _formats: dict[str, TurnFormat] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @property
    def has_tools(self) -> bool:
        return isinstance(self.environments, Tools)

    def start(self, rows: Sequence[Row], seeds: Sequence[str], where: Where = operator.call) -> list[Episode]:
        """Start an episode for each row. Its own row has the prompt that the environment gave it."""
        episodes = [Episode(row, self.has_tools) for row in rows]
        for episode, prompt in zip(episodes, where(lambda: self.environments.reset(episodes, seeds)), strict=True):
            if prompt != (given := episode.row["prompt"]):
                *earlier, last = prompt
                own = given if isinstance(given, str) else given[-1]["content"]
                content = own + self.tokenizer.as_text(last["content"][len(own) :])
                episode.row = with_values(episode.row, prompt=[*earlier, last | {"content": content}])
        return episodes

    def respond(
        self, episodes: Sequence[Episode], drawn: Sequence[list[int]], are_cut: Sequence[bool], where: Where
    ) -> None:
        """Add a turn of the model's to each episode, and the reply to it. A turn is cut where a limit ended it."""
        actions = list(map(self._action, episodes, drawn, are_cut))
        turns = where(lambda: self.environments.step(episodes, actions))
        for episode, ids, is_cut, action, turn in zip(episodes, drawn, are_cut, actions, turns, strict=True):
            ids = ids[: self._room(episode)]
            episode.tokens += ids
            episode.turn_of_token += [len(episode.turns) + 1] * len(ids)
            episode.turns += [Turn(*turn)] if turn else []
            episode.has_cut_turn |= is_cut and action.is_whole
            if not action.is_whole:
                episode.is_over = episode.truncated = True
            elif episode.turns[-1].done or action.is_last:
                episode.is_over = True
            else:
                self.read(episode, self._reply(episode))

    def read(self, episode: Episode, ids: Sequence[int]) -> None:
        """Add tokens that the model did not write, or end the episode if they would leave it no room for more."""
        if len(ids) >= self._room(episode):
            episode.is_over = episode.truncated = True
        else:
            episode.tokens += ids
            episode.turn_of_token += [0] * len(ids)

    def replay(self, rows: Sequence[Row], demonstrations: Sequence[Any], seeds: Sequence[str]) -> list[Episode]:
        """Play an episode of each row with the actions of its demonstration."""
        episodes = self.start(rows, seeds)
        live = list(zip(episodes, map(self._script, demonstrations), strict=True))
        while acting := [(e, script, ids) for e, script in live if not e.is_over and (ids := self._next(e, script))]:
            playing, scripts, drawn = zip(*acting, strict=True)
            are_cut = [len(ids) > self._room(episode) for episode, _, ids in acting]
            self.respond(playing, drawn, are_cut, operator.call)
            for episode, _, ids in acting:
                episode.truncated |= len(ids) > self.max_turn_tokens  # The sampler could never write it.
            live = list(zip(playing, scripts, strict=True))
        return episodes

    def prompt_ids(self, episodes: Sequence[Episode]) -> list[list[int]]:
        return self.tokenizer.encode([self.form.render(episode.row, self.tokenizer) for episode in episodes])

    def hindsight_ids(self, episodes: Sequence[Episode]) -> list[list[int]]:
        """Encode for each episode the prompt of a model that knows its last observation, or its last tool's result."""
        rows = self.tokenizer.encode([self._prompt_in_hindsight(episode) for episode in episodes])
        return [ids[: len(ids) - episode.own_prompt_tokens] for ids, episode in zip(rows, episodes, strict=True)]

    @property
    def hindsight_tokens(self) -> int:
        """The most that hindsight adds to a prompt, with some to spare for tokens that join differently."""
        return len(self._ids(self.hindsight_template)) + _OUTCOME_TOKENS + 8

    def turn_format(self, row: Row) -> TurnFormat:
        key = repr((self.form.is_chat(row), row.get("chat_template_kwargs")))
        if key not in self._formats:
            self._formats[key] = TurnFormat(self.tokenizer, self.form, row)
        return self._formats[key]

    def _room(self, episode: Episode) -> int:
        return self.max_tokens - len(episode.tokens)

    def _action(self, episode: Episode, ids: list[int], is_cut: bool) -> Action:
        room, is_last = self._room(episode), len(episode.turns) + 1 == self.max_turns
        # A text environment's actions may have a fixed length, and then one that takes the last tokens is whole.
        is_whole = not is_cut or len(ids) < room or (not self.has_tools and len(ids) == room == self.max_turn_tokens)
        turns = self.turn_format(episode.row)
        text = self.stopping.trim(turns.spell(ids) if self.has_tools else self.tokenizer.decode([ids])[0])
        unparsed = {"role": "assistant", "content": text}
        message = turns.read(text) if self.has_tools else unparsed
        return Action(text, message or unparsed, is_whole, is_last, is_malformed=message is None)

    def _reply(self, episode: Episode) -> list[int]:
        """Encode the reply to the last turn. Tools' outputs that would crowd out an answer get half the room."""
        turn, room = episode.turns[-1], self._room(episode)
        if not self.has_tools:
            return self._reply_ids(episode, turn)
        limit = _LONGEST_TOKEN * room
        if len(ids := self._reply_ids(episode, _shortened(turn, limit))) > room - min(_ANSWER_TOKENS, room // 4):
            limit = min(limit, max(len(message["content"]) for message in turn.messages[1:]))
            while limit and len(ids) > room // 2:
                limit = limit * (room // 2) // len(ids)
                ids = self._reply_ids(episode, _shortened(turn, limit))
        episode.turns[-1] = _shortened(turn, limit)
        return ids

    def _reply_ids(self, episode: Episode, turn: Turn) -> list[int]:
        return self.turn_format(episode.row).reply_ids(turn.messages[1:], after=episode.tokens[-1])

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode([text], as_prompt=False)[0]

    def _script(self, demonstration: Any) -> Any:
        """Turn what `demonstrate` returned into a generator of actions, which is sent each observation."""
        if inspect.isgenerator(demonstration):
            return demonstration
        actions = [demonstration] if self.has_tools and isinstance(demonstration, str) else demonstration
        if not isinstance(actions, list | tuple):
            raise UserError(f"with an environment, `demonstrate` must return a list of actions, not {actions!r:.60}")
        return (action for action in actions)

    def _next(self, episode: Episode, script: Generator[Any, str | None, None]) -> list[int] | None:
        try:
            action = script.send(episode.turns[-1].observation if episode.turns else None)
        except StopIteration:
            return None
        is_call = self.has_tools and isinstance(action, dict) and action.keys() == {"name", "arguments"}
        if not (is_call or isinstance(action, str)):
            raise UserError(f"a demonstration's action is text, or a tool's name and arguments, not {action!r:.60}")
        return self.turn_format(episode.row).action_ids(action)

    def _prompt_in_hindsight(self, episode: Episode) -> str:
        told = [turn.observation for turn in episode.turns if len(turn.messages) != 1]
        (outcome,) = self.tokenizer.decode([self._ids(told[-1])[:_OUTCOME_TOKENS] if told else []])

        def fill(prompt: str) -> str:
            parts = {"{outcome}": self.tokenizer.as_text(outcome), "{prompt}": prompt}
            return re.sub(r"\{outcome\}|\{prompt\}", lambda field: parts[field[0]], self.hindsight_template)

        prompt = episode.row["prompt"]
        if not isinstance(prompt, str):
            prompt = [*prompt[:-1], prompt[-1] | {"content": fill(prompt[-1]["content"])}]
        return self.form.render(
            {**episode.row, "prompt": fill(prompt) if isinstance(prompt, str) else prompt}, self.tokenizer
        )


def _shortened(turn: Turn, characters: int) -> Turn:
    """Cut each output of a tool that is longer than that, and mark its call."""
    said, *replies = turn.messages
    faults = list(turn.faults)
    for at, reply in enumerate(replies):
        if len(reply["content"]) > characters + len(_CUT):
            replies[at] = reply | {"content": reply["content"][:characters] + _CUT}
            faults[at] = faults[at] or "too_long"
    observation = "\n".join(reply["content"] for reply in replies)
    return turn._replace(observation=observation, messages=[said, *replies], faults=faults)
