"""Render conversations with a model's chat template, which is taught to show tools if it cannot."""

import contextlib
import datetime
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from rlx.errors import UserError

Message = dict[str, Any]
Messages = list[Message]

MARK = "RLXMARK"  # A message's content, to find out what a template writes around it.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PLAIN_TITLE = "{# rlx's plain chat. A prompt that is only text is not put in it. #}"

_WRITE_CALLS = r"""
{%- macro write_calls(message) -%}
    {%- for each in message.tool_calls or [] -%}
        {%- set call = each.function or each -%}
        {{- '\n' if message.content or not loop.first else '' -}}
        {{- '<tool_call>{"name": ' ~ call.name | tojson ~ ', "arguments": ' -}}
        {{- (call.arguments if call.arguments is string else (call.arguments or {}) | tojson) ~ '}</tool_call>' -}}
    {%- endfor -%}
{%- endmacro -%}
"""

# The template of the built-in models, and of any model that has none. It is terse, since those read bytes.
PLAIN_TEMPLATE = (
    PLAIN_TITLE
    + _WRITE_CALLS
    + r"""
{%- for each in tools or [] -%}
    {%- set tool = each.function or each -%}
    {{- 'tool: ' ~ tool.name ~ '(' -}}
    {%- for name, schema in ((tool.parameters or {}).properties or {}).items() -%}
        {{- ('' if loop.first else ', ') ~ name ~ ': ' ~ schema.type | default('any') -}}
    {%- endfor -%}
    {{- ') ' ~ tool.description ~ '\n' -}}
{%- endfor -%}
{%- for message in messages -%}
    {%- if message.role == 'assistant' and (message.tool_calls or (loop.last and not add_generation_prompt)) -%}
        {{- 'assistant:' ~ ('<think>' ~ message.reasoning_content ~ '</think>' if message.reasoning_content else '') -}}
        {{- (message.content or '') ~ write_calls(message) ~ eos_token ~ '\n' -}}
    {%- else -%}
        {{- message.role ~ ': ' ~ message.content ~ '\n' -}}
    {%- endif -%}
{%- endfor -%}
{{- 'assistant:' if add_generation_prompt else '' -}}
"""
)

# These two go in front of a template, and turn what it would drop into the text of ordinary messages.
_SHOW_CALLS = (
    _WRITE_CALLS
    + r"""
{%- set plain = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- if message.role == 'tool' -%}
        {%- set result = '<tool_response>' ~ message.content ~ '</tool_response>' -%}
        {%- if not loop.first and loop.previtem.role == 'tool' -%}
            {%- set result = plain.messages[-1].content ~ '\n' ~ result -%}
            {%- set plain.messages = plain.messages[:-1] -%}
        {%- endif -%}
        {%- set message = {'role': 'user', 'content': result} -%}
    {%- elif message.tool_calls -%}
        {%- set said = (message.content or '') ~ write_calls(message) -%}
        {%- set message = dict(message.items() | rejectattr(0, 'eq', 'tool_calls'), content=said) -%}
    {%- endif -%}
    {%- set plain.messages = plain.messages + [message] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
"""
)
_SHOW_SCHEMAS = r"""
{%- if tools -%}
    {%- set listed = 'Call a tool with <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:\n' -%}
    {%- set listed = listed ~ tools | map('tojson') | join('\n') -%}
    {%- if messages[0].role == 'system' -%}
        {%- set messages = [{'role': 'system', 'content': messages[0].content ~ '\n\n' ~ listed}] + messages[1:] -%}
    {%- else -%}
        {%- set messages = [{'role': 'system', 'content': listed}] + messages -%}
    {%- endif -%}
{%- endif -%}
"""

TRIAL_CALL: Message = {
    "type": "function",
    "function": {"name": "trial_tool", "arguments": {"trial_key": "trial_value"}},
}
_TRIAL_SCHEMA = {"name": "listed_tool", "description": "?", "parameters": {"type": "object", "properties": {}}}


class Markup(NamedTuple):
    """What a template writes around messages."""

    shows_replies: bool = False
    bos: str = ""
    user: str = ""  # It opens a user's turn.
    assistant: str = ""
    end: list[int] | None = None  # The token that ends the assistant's turn.
    after_end: str = ""

    def is_in(self, text: str) -> bool:
        """Tell whether a text is in the template already. One that only quotes it has words on both sides."""
        if not self.user or self.user not in text:
            return False
        text, tag = text.strip().removesuffix("<think>").rstrip(), re.split(r"(?<=\W)\b", self.user)[0]
        return text.startswith((self.bos or tag, tag)) or text.endswith(self.assistant or MARK)

    def last_turn(self, prompt: str) -> str:
        """Return what a prompt already holds of the assistant's next turn."""
        _, found, turn = prompt.rpartition(self.assistant or MARK)
        if found and self.is_in(prompt) and self.user not in turn:
            return turn
        return prompt[prompt.rindex("<think>") :] if prompt.rstrip().endswith("<think>") else ""


def filled(value: Any) -> Any:
    """Drop the keys that hold null or NaN, at any depth. Parquet gives each object the keys of all the others."""
    if isinstance(value, Mapping):
        return {k: filled(x) for k, x in value.items() if not (x is None or (isinstance(x, float) and math.isnan(x)))}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(filled, value)) if isinstance(value, list | tuple) else value


def from_json(value: Any) -> Any:
    """Read a value that may have been saved as JSON text. Only there is a null surely meant."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else filled(value)
    return value


def cleaned(message: Message) -> Message:
    """Return a message as templates expect it: no empty keys, arguments as objects, and reasoning under each name."""
    message = filled(message)
    found = [x for key in REASONING_KEYS if isinstance(x := message.pop(key, None), str) and x.strip()]
    if calls := message.pop("tool_calls", None):
        for function in (call.get("function", call) for call in calls):
            function["arguments"] = from_json(function.get("arguments") or {})
        message["tool_calls"] = calls
    return message | dict.fromkeys(REASONING_KEYS, found[0]) if found else message


def render(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    """Render a conversation as transformers does, except that no tool, call or result is ever left out."""
    messages = list(map(cleaned, messages))
    if variables.get("tools") or any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        template = with_tools(template)
    text = _render(template, messages, variables)
    for message in (message for message in messages if message["role"] not in ("system", "user", "assistant", "tool")):
        if message["content"].strip() not in text:
            raise UserError(f"the model's chat template leaves out the role {message['role']!r:.40}: rename it")
    return text


@functools.cache
def with_tools(template: str) -> str:
    """Return a template that shows tools' schemas, calls and results. For most that is the template itself."""

    def shows(text: str, messages: Messages, **variables: Any) -> bool:
        try:
            return text in _render(template, messages, {"bos_token": "", "eos_token": "", **variables})
        except UserError:
            return False

    asked = [{"role": "user", "content": "?"}]
    called: Messages = [*asked, {"role": "assistant", "content": "", "tool_calls": [TRIAL_CALL]}]
    has_calls = shows("trial_value", called) and shows(MARK, [*called, {"role": "tool", "content": MARK}])
    has_schemas = shows("listed_tool", asked, tools=[{"type": "function", "function": _TRIAL_SCHEMA}])
    has_system = shows(MARK, [{"role": "system", "content": MARK}, *asked])
    schemas = _SHOW_SCHEMAS if has_system else _SHOW_SCHEMAS.replace("'system'", "'user'")
    return ("" if has_calls else _SHOW_CALLS) + ("" if has_schemas else schemas) + template


def _render(template: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    # Templates ask whether `tools is not none`, which holds for a name that is left undefined.
    usual = {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        return _compile(template).render({**usual, **variables, "messages": messages})
    except UserError:
        raise
    except Exception as error:  # A template is a program, and may fail in any way.
        raise UserError(f"the model's chat template failed: {error}") from error


@functools.cache
def _compile(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise UserError(f"the model's chat template refuses these messages: {message}")

    # Templates on the Hub are written for these settings, functions and filter.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # Today's date in a prompt would make a run resumed tomorrow differ from the unbroken one.
    sandbox.globals.update(raise_exception=refuse, strftime_now=datetime.datetime(2025, 1, 1).strftime)
    # A generation block only marks the assistant's words, and renders as its body.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template))
