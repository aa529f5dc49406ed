"""The automaton, against searching the bytes of the text after every token."""

import itertools
import os
import subprocess
import sys

import pytest
import tokenizers
from tokenizers import decoders

from rlx.errors import UserError
from rlx.generation.stopping import STOPPED, Stopping
from rlx.models.tokenizer import Tokenizer, byte_tokenizer

# Each token as a vocabulary writes it, and the bytes that it stands for. "é" is C3 A9.
PLAIN = {"</s>": b"</s>", "<tool>": b"<tool>", "a": b"a", "b": b"b", "ab": b"ab", "aab": b"aab"}
BYTE_LEVEL = PLAIN | {"Ġ": b" ", "Ġa": b" a", "ĊĊ": b"\n\n", "Ã": b"\xc3", "©b": b"\xa9b", "é語": "é語".encode()}
METASPACE = PLAIN | {"▁": b" ", "▁a": b" a", "▁▁": b"  ", "é": b"\xc3\xa9", "\n": b"\n"}
SENTENCEPIECE = METASPACE | {"<0x0A>": b"\n", "<0xC3>": b"\xc3", "<0xA9>": b"\xa9"}
LLAMA_DECODER = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
STYLES = {
    "byte-level": (BYTE_LEVEL, decoders.ByteLevel()),
    "metaspace": (METASPACE, decoders.Metaspace()),
    "sentencepiece": (SENTENCEPIECE, decoders.Sequence(LLAMA_DECODER)),
}


def make_tokenizer(style):
    spellings, decoder = STYLES[style]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(spellings)}, []))
    core.decoder = decoder
    core.add_special_tokens(["</s>", "<tool>"])
    return Tokenizer(core.to_str(), end_ids=[0])


def length_by_automaton(transitions, tokens):
    state = 0
    for count, token in enumerate(tokens, 1):
        state = transitions[state][token]
        if state == STOPPED:
            return count
    return None


def length_by_search(spellings, stops, tokens):
    text = b""
    for count, token in enumerate(tokens, 1):
        text += spellings[token]
        if token == 0 or any(stop.encode() in text for stop in stops):
            return count
    return None


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "stops",
    [
        [],
        ["b"],
        ["ba"],
        ["aab"],
        ["abab"],
        ["abaa", "ba ", "bb"],
        ["\n\n"],
        ["b a", "   "],
        ["é"],
        ["aé", "éb"],
        ["l>a"],
    ],
    ids=ascii,
)
def test_every_short_completion_ends_at_the_token_that_completes_a_stop_string(style, stops):
    spellings = [*STYLES[style][0].values(), b""]  # The model has one id more than the tokenizer.
    transitions = Stopping.build(make_tokenizer(style), len(spellings), stops).transitions.tolist()
    for tokens in itertools.product(range(len(spellings)), repeat=4 if style == "byte-level" else 3):
        assert length_by_automaton(transitions, tokens) == length_by_search(spellings, stops, tokens), tokens


def test_tokens_that_the_model_lacks_are_left_out():
    transitions = Stopping.build(make_tokenizer("byte-level"), 4, ["b"]).transitions
    assert transitions.tolist() == [[STOPPED, 0, 0, STOPPED]]


def test_the_automaton_is_the_same_in_every_process():
    program = (
        "from rlx.generation.stopping import Stopping; from rlx.models.tokenizer import byte_tokenizer;"
        "print(Stopping.build(byte_tokenizer(), 257, ['abc', 'def', 'ghi', 'jkl']).transitions.tolist())"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    here = Stopping.build(byte_tokenizer(), 257, ["abc", "def", "ghi", "jkl"])
    assert printed.strip() == str(here.transitions.tolist())


@pytest.mark.parametrize(
    ("stops", "text", "trimmed"),
    [
        ([], "a.b", "a.b"),
        (["!"], "a.b", "a.b"),
        (["."], "a.b.", "a."),
        (["abcd", "bc"], "abcde", "abc"),
        (["é"], "cafés", "café"),
    ],
)
def test_text_is_cut_where_the_first_stop_string_ends(stops, text, trimmed):
    assert Stopping.build(byte_tokenizer(), 257, stops).trim(text) == trimmed


@pytest.mark.parametrize(("stop", "message"), [("", "cannot be empty"), ("\udce9", "not valid Unicode")], ids=ascii)
def test_an_impossible_stop_string_is_refused(stop, message):
    with pytest.raises(UserError, match=message):
        Stopping.build(byte_tokenizer(), 257, [stop])
