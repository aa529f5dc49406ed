"""The single turns of an episode, from text or messages to tokens and back."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

from rlx.data.prompts import PromptFormat
from rlx.data.rows import Row
from rlx.models.chat import TRIAL_CALL, Message
from rlx.models.tokenizer import Tokenizer
from rlx.tasks.tool_format import ReadMessage, message_reader


class TurnFormat:
    """How a model's turns, and the replies to them, are written after prompts such as this row's.

    Episodes repeat the same few actions and replies, so their tokens are remembered.
    """

    def __init__(self, tokenizer: Tokenizer, form: PromptFormat, row: Row) -> None:
        self._tokenizer, self._form = tokenizer, dataclasses.replace(form, template=None, system_prompt=None)
        # After any reply the model begins a turn, as it does after this prompt.
        prompt = [{"role": "user", "content": "?"}] if form.is_chat(row) else ""
        self._row = {"prompt": prompt, "chat_template_kwargs": row.get("chat_template_kwargs")}
        self._action_ids = functools.lru_cache(4096)(self._encode_action)
        self._reply_ids = functools.lru_cache(4096)(self._encode_replies)

    def action_ids(self, action: str | dict[str, Any]) -> list[int]:
        """Encode a turn of the model's, which is text or a tool's `name` and `arguments`, with its end token."""
        return self._action_ids(json.dumps(action))

    def reply_ids(self, replies: Sequence[Message], after: int) -> list[int]:
        """Encode all that follows a turn whose last token is `after`, up to the beginning of the next turn."""
        ids, ends = self._reply_ids(json.dumps(replies)), self._tokenizer.end_ids
        return ids[1:] if self._row["prompt"] and after in ends and ids and ids[0] in ends else ids

    def spell(self, ids: list[int]) -> str:
        """Decode a turn with its special tokens, which may be the tags of a call."""
        return self._tokenizer.spell(ids[:-1] if ids[-1] in self._tokenizer.end_ids else ids)

    @functools.cached_property
    def read(self) -> ReadMessage:
        """The parser of turns that may call tools. A reasoning model's template has begun each with <think>."""
        opened = "<think>" * self._form.render(self._row, self._tokenizer).rstrip().endswith("<think>")
        read = message_reader(opened + self.spell(self.action_ids(TRIAL_CALL["function"])))
        return lambda text: read(opened + text)

    def _encode_action(self, key: str) -> list[int]:
        action = json.loads(key)
        calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": action}]}
        return self._form.reply_ids(self._row, action if isinstance(action, str) else calling, self._tokenizer)

    def _encode_replies(self, key: str) -> list[int]:
        replies, tokenizer = json.loads(key), self._tokenizer
        if self._row["prompt"]:
            replies = [reply | {"content": tokenizer.as_text(reply["content"])} for reply in replies]
            text = self._form.between(self._row, replies, tokenizer)
        else:  # With no chat template an environment writes its own markup, if any.
            text = replies[0]["content"]
        return tokenizer.encode([text], as_prompt=False)[0]
