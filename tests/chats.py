"""Messages, and tokenizers that read bytes and any special tokens, for the tests of conversations."""

import tokenizers

from rlx.data.prompts import PromptFormat
from rlx.models.tokenizer import Tokenizer

FUNCTION = {"name": "count", "description": "Counts jars", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "count", "arguments": {"shelf": "top"}}}
CHAT = PromptFormat(chat=True)


def user(content="Q"):
    return {"role": "user", "content": content}


def assistant(content="A", **more):
    return {"role": "assistant", "content": content, **more}


def system(content="S"):
    return {"role": "system", "content": content}


def tool(content="7"):
    return {"role": "tool", "content": content}


def make_tokenizer(template, eos, specials=(), bos=None):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(sorted(byte_level.alphabet()))}, []))
    core.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    named = {"eos_token": eos} | ({"bos_token": bos} if bos else {})
    core.add_special_tokens([*named.values(), *specials])
    return Tokenizer(core.to_str(), [core.token_to_id(eos)], template, named).stopping_at_turn_end()


def split(tokenizer, row, answer, form=CHAT):
    """Spell a row's prompt and the reply that is trained after it."""
    (prompt,) = tokenizer.encode([form.render(row, tokenizer)])
    return tokenizer.spell(prompt), tokenizer.spell(form.reply_ids(row, answer, tokenizer))
