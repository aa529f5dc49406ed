"""Episodes as tokens: the model's turns, with the replies of an environment or of tools between them."""

import dataclasses
import functools
import inspect
import json
import operator
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any

from rlx.data.prompts import PromptFormat
from rlx.data.rows import Row, with_values
from rlx.errors import UserError
from rlx.generation.stopping import Stopping
from rlx.models.chat import TRIAL_CALL, Message
from rlx.models.tokenizer import Tokenizer
from rlx.tasks.environment import Action, Episode, TextEnvironments, Turn
from rlx.tasks.tool_format import ReadMessage, message_reader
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

    @functools.cached_property
    def read_message(self) -> ReadMessage:
        return message_reader(self._spelt(self._encode_action(json.dumps([True, None, TRIAL_CALL["function"]]))))

    def _room(self, episode: Episode) -> int:
        return self.max_tokens - len(episode.tokens)

    def _action(self, episode: Episode, ids: list[int], is_cut: bool) -> Action:
        room, is_last = self._room(episode), len(episode.turns) + 1 == self.max_turns
        # A text environment's actions may have a fixed length, and then one that takes the last tokens is whole.
        is_whole = not is_cut or len(ids) < room or (not self.has_tools and len(ids) == room == self.max_turn_tokens)
        text = self.stopping.trim(self._spelt(ids) if self.has_tools else self.tokenizer.decode([ids])[0])
        message: Message | None = {"role": "assistant", "content": text}
        if self.has_tools:
            message = self.read_message(self._opened(json.dumps(episode.row.get("chat_template_kwargs"))) + text)
        return Action(text, message or {"role": "assistant", "content": text}, is_whole, is_last, message is None)

    @functools.cached_property
    def _opened(self) -> Callable[[str], str]:
        """From a row's template variables to the tag with which a reasoning model's template begins each turn."""

        @functools.cache
        def tag(variables: str) -> str:
            prompt = self._bare_form.render(_any_row(True, json.loads(variables)), self.tokenizer)
            return "<think>" if prompt.rstrip().endswith("<think>") else ""

        return tag

    @property
    def _bare_form(self) -> PromptFormat:
        return dataclasses.replace(self.form, template=None, system_prompt=None)

    def _spelt(self, ids: list[int]) -> str:
        """Decode a turn with its special tokens, which may be the tags of a call."""
        return self.tokenizer.spell(ids[:-1] if ids[-1] in self.tokenizer.end_ids else ids)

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
        if not self.form.is_chat(episode.row):
            return self._ids(turn.observation)
        ids = self._between(json.dumps([episode.row.get("chat_template_kwargs"), turn.messages[1:]]))
        ends = self.tokenizer.end_ids
        return ids[1:] if episode.tokens[-1] in ends and ids and ids[0] in ends else ids

    @functools.cached_property
    def _between(self) -> Callable[[str], list[int]]:
        @functools.lru_cache(4096)
        def encode(key: str) -> list[int]:
            variables, replies = json.loads(key)
            replies = [reply | {"content": self.tokenizer.as_text(reply["content"])} for reply in replies]
            text = self.form.between(_any_row(True, variables), replies, self.tokenizer)
            return self.tokenizer.encode([text], as_prompt=False)[0]

        return encode

    @functools.cached_property
    def _ids(self) -> Callable[[str], list[int]]:
        return functools.lru_cache(4096)(lambda text: self.tokenizer.encode([text], as_prompt=False)[0])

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
        asked = [self.form.is_chat(episode.row), episode.row.get("chat_template_kwargs"), action]
        return self._encode_action(json.dumps(asked))

    @functools.cached_property
    def _encode_action(self) -> Callable[[str], list[int]]:
        @functools.lru_cache(4096)
        def encode(key: str) -> list[int]:
            is_chat, variables, action = json.loads(key)
            calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": action}]}
            answer = action if isinstance(action, str) else calling
            return self._bare_form.reply_ids(_any_row(is_chat, variables), answer, self.tokenizer)

        return encode

    def _prompt_in_hindsight(self, episode: Episode) -> str:
        told = [turn.observation for turn in episode.turns if len(turn.messages) != 1]
        (outcome,) = self.tokenizer.decode([self._ids(told[-1])[:_OUTCOME_TOKENS] if told else []])

        def fill(prompt: str) -> str:
            parts = {"{outcome}": self.tokenizer.as_text(outcome), "{prompt}": prompt}
            return re.sub(r"\{outcome\}|\{prompt\}", lambda field: parts[field[0]], self.hindsight_template)

        given = episode.row["prompt"]
        prompt = (
            fill(given)
            if isinstance(given, str)
            else [*given[:-1], given[-1] | {"content": fill(given[-1]["content"])}]
        )
        return self.form.render({**episode.row, "prompt": prompt}, self.tokenizer)


def _any_row(is_chat: bool, variables: Any) -> Row:
    """Make a row after whose prompt the model begins a turn, as it does after any reply."""
    return {"prompt": [{"role": "user", "content": "?"}] if is_chat else "", "chat_template_kwargs": variables}


def _shortened(turn: Turn, characters: int) -> Turn:
    """Cut each output of a tool that is longer than that, and mark its call."""
    said, *replies = turn.messages
    faults = list(turn.faults)
    for at, reply in enumerate(replies):
        if len(reply["content"]) > characters + len(_CUT):
            replies[at], faults[at] = (
                reply | {"content": reply["content"][:characters] + _CUT},
                faults[at] or "too_long",
            )
    observation = "\n".join(reply["content"] for reply in replies)
    return turn._replace(observation=observation, messages=[said, *replies], faults=faults)
