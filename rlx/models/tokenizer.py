"""Turn text into token ids and back, with a model's chat template and end tokens."""

import codecs
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from rlx.errors import UserError
from rlx.models import chat

# No token spans this mark, and none stands for it. Unicode keeps it for a program's own use.
BREAK = "\ufdd0"


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # Python keeps a command line's undecodable bytes as lone surrogates.
        raise UserError(f"{text!r:.60} is not valid Unicode text") from None


def _byte_symbols() -> list[str]:
    """List the printable character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A `tokenizer.json`, and what a model's other files say about using it."""

    definition: str = dataclasses.field(repr=False)
    end_ids: Sequence[int]
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)  # bos_token and the like.
    ids_are_bytes: bool = False
    model_vocab_size: int | None = None  # Tokens are sometimes added to a tokenizer and not to its model.

    def encode(self, texts: Sequence[str], *, as_prompt: bool = True) -> list[list[int]]:
        """Tokenise texts. A prompt starts with the opening tokens (BOS) exactly once, and has no closing ones."""
        for text in texts:
            utf8(text)
        pieces = [text.split(BREAK) for text in texts]
        encoded = iter(self._core.encode_batch_fast([*itertools.chain(*pieces)], add_special_tokens=False))
        rows = [[index for _ in each for index in next(encoded).ids] for each in pieces]
        opening = self.opening if as_prompt else []
        rows = [row if row[: len(opening)] == opening else opening + row for row in rows]
        largest = max((max(row) for row in rows if row), default=0)
        if self.model_vocab_size is not None and largest >= self.model_vocab_size:
            raise UserError(
                f"a text has the token {self._core.id_to_token(largest)!r} (id {largest}), "
                f"but the model has embeddings for only {self.model_vocab_size} tokens"
            )
        return rows

    def encode_after(self, prompts: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
        """Tokenise each text as it follows its prompt. If a token would straddle the two, the prompt keeps its own."""
        if self.ids_are_bytes:
            return self.encode(texts)
        distinct = list(dict.fromkeys(prompts))
        heads = map(dict(zip(distinct, self.encode(distinct), strict=True)).__getitem__, prompts)
        wholes = self.encode([prompt + text for prompt, text in zip(prompts, texts, strict=True)])
        return [
            (whole[: len(head)] == head and whole[len(head) :]) or self.encode([text], as_prompt=False)[0]
            for head, whole, text in zip(heads, wholes, texts, strict=True)
        ]

    def split_end(self, text: str) -> tuple[str, list[int]]:
        """Take off the end tokens that a text ends by spelling, and return the first of them."""
        end = []
        while found := [token for token in self._spelled_ends if text.rstrip().endswith(token)]:
            text, end = text.rstrip().removesuffix(found[0]), [self._spelled_ends[found[0]]]
        return text, end

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        unended = [row[:-1] if row and row[-1] in self.end_ids else row for row in rows]
        return self._core.decode_batch(unended, skip_special_tokens=True)

    def spell(self, ids: Sequence[int]) -> str:
        """Decode `ids` with their special tokens left in."""
        return self._core.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the text that each token adds. A character of several tokens goes to the last of them."""
        decode, spellings = codecs.getincrementaldecoder("utf-8")("replace").decode, self.token_bytes
        return [decode(spellings.get(index, b""), at == len(ids)) for at, index in enumerate(ids, 1)]

    def as_text(self, text: str) -> str:
        """Break up every added token that `text` spells, such as the end token, so that it is encoded as text."""
        found = self._core.encode(text, add_special_tokens=False)
        spans = (span for index, span in zip(found.ids, found.offsets, strict=True) if index in self._added_ids)
        cuts = [end - len(text[start:end].lstrip()) + 1 for start, end in spans if len(text[start:end].strip()) > 1]
        if not cuts:
            return text
        return BREAK.join(self.as_text(text[start:end]) for start, end in itertools.pairwise([0, *cuts, len(text)]))

    @property
    def template(self) -> str:
        return self.chat_template or chat.PLAIN_TEMPLATE

    @property
    def is_chat_model(self) -> bool:
        """Whether the model was made to chat, so that a prompt of plain text is by default a user's message."""
        return chat.PLAIN_TITLE not in self.template

    def render_chat(self, messages: chat.Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """Return a conversation's text, which by default asks for the next assistant message.

        `variables` reach the template, as `tools` and `enable_thinking` do. A tool's output can spell no special token.
        """
        messages = [m | {"content": self.as_text(m["content"])} if m["role"] == "tool" else m for m in messages]
        variables = {**self.named_tokens, **variables, "add_generation_prompt": add_generation_prompt}
        return chat.render(self.template, messages, variables)

    @functools.cached_property
    def markup(self) -> chat.Markup:
        """What the chat template writes around messages, which a trial conversation shows."""
        said = [{"role": role, "content": chat.MARK} for role in ("user", "assistant", "user")]
        try:
            start, _, between, asking = self.render_chat(said).split(chat.MARK)
            _, _, ending = self.render_chat(said[:2], False).split(chat.MARK)
            (ids,) = self.encode([ending.rstrip()], as_prompt=False)
        except (UserError, ValueError):
            return chat.Markup()
        end = [index for index in ids if index in self.end_ids][:1] or [*self._added_ids.intersection(ids[-1:])]
        bos, spelled = self.special_tokens.get("bos_token", ""), self.spell(end) or chat.MARK
        openings = (between.rpartition(spelled)[2], re.split("</?think>", asking)[0])
        user, assistant = (text.strip().rpartition("\n")[2] for text in openings)
        return chat.Markup(True, bos * start.startswith(bos), user, assistant, end, ending.partition(spelled)[2])

    def stopping_at_turn_end(self) -> "Tokenizer":
        """Add the token that ends a turn to the end tokens. A base model with a chat template often lacks it."""
        missing = [index for index in self.markup.end or () if index not in self.end_ids] if self.is_chat_model else []
        return dataclasses.replace(self, end_ids=[*self.end_ids, *missing]) if missing else self

    @functools.cached_property
    def token_bytes(self) -> dict[int, bytes]:
        """The bytes that each token adds to a text, which may be only part of a character."""
        added = {index: token.content for index, token in self._core.get_added_tokens_decoder().items()}
        byte_values = {symbol: byte for byte, symbol in enumerate(_byte_symbols())}
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self.definition)["decoder"])

        def spell(token: str, index: int) -> bytes:
            if index in added or (byte_level and not byte_values.keys() >= set(token)):
                return token.encode()
            if byte_level:
                return bytes(byte_values[symbol] for symbol in token)
            if raw := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
                return bytes.fromhex(raw[1])
            # Decoders treat the start of a text specially, so read the token's second occurrence.
            once, twice = self._core.decode([index]), self._core.decode([index, index])
            return twice[len(once) :].encode()

        return {index: spell(token, index) for token, index in self._core.get_vocab().items()}

    @property
    def size(self) -> int:
        return self._core.get_vocab_size()

    def token_id(self, token: str) -> int | None:
        return self._core.token_to_id(token)

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        return self._core.get_vocab() == other._core.get_vocab()

    def opening_left_out_of_chat(self) -> str:
        """Return the opening tokens (BOS) that `encode` must add to a chat, since the template does not write them."""
        text = self.render_chat([{"role": "user", "content": "Hello"}])
        is_written = self.encode([text]) == self.encode([text], as_prompt=False)
        return "" if is_written else "".join(self._core.id_to_token(index) or "" for index in self.opening)

    @functools.cached_property
    def _core(self) -> tokenizers.Tokenizer:
        core = tokenizers.Tokenizer.from_str(self.definition)
        core.no_padding()
        core.no_truncation()
        return core

    @functools.cached_property
    def opening(self) -> list[int]:
        probe = self._core.encode(self._core.id_to_token(self.size - 1) or "a")
        added = [sequence is None for sequence in probe.sequence_ids]
        return probe.ids[: [*added, False].index(False)]

    @functools.cached_property
    def closing(self) -> list[int]:
        """The token that ends an answer. Of several, a chat model's own is the tokenizer's, and not the first."""
        own = self.token_id(self.special_tokens.get("eos_token", ""))
        return [own] if own is not None and own in self.end_ids else list(self.end_ids[:1])

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens, with an `eos_token` even where the files give only its id, as GPT-2's do."""
        return {**({"eos_token": self.spell(self.closing)} if self.closing else {}), **self.special_tokens}

    @functools.cached_property
    def _spelled_ends(self) -> dict[str, int]:
        ends = {self.spell([index]): index for index in self.end_ids if index in self._added_ids}
        return {token: index for token, index in ends.items() if token.strip()}

    @functools.cached_property
    def _added_ids(self) -> set[int]:
        return set(self._core.get_added_tokens_decoder())


@functools.cache
def byte_tokenizer() -> Tokenizer:
    """Return the built-in models' tokenizer: id n is byte n of the UTF-8 text, and 256 ends it."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(_byte_symbols())}, merges=[]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|end|>"])
    return Tokenizer(core.to_str(), [256], chat.PLAIN_TEMPLATE, {"eos_token": "<|end|>"}, ids_are_bytes=True)
