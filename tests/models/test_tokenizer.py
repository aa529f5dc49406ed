import dataclasses

import pytest
import tokenizers

from rlx.errors import UserError
from rlx.models.tokenizer import Tokenizer, byte_tokenizer

MESSAGES = [{"role": "user", "content": "x y"}]


def word_tokenizer(wrapping="<s> $A", template=None):
    vocabulary = {word: n for n, word in enumerate(["<unk>", "<s>", "</s>", "v", "w", "x", "y"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens(["<s>", "</s>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(wrapping, special_tokens=[("<s>", 1), ("</s>", 2)])
    # Some published tokenizers are saved with these on.
    core.enable_padding(length=8)
    core.enable_truncation(4)
    return Tokenizer(core.to_str(), [2], template, {"bos_token": "<s>"})


@pytest.mark.parametrize("wrapping", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_prompt_has_one_bos_and_no_eos_whether_plain_or_chat(wrapping, opening):
    tokenizer = word_tokenizer(wrapping, opening + "{{ messages[0].content }}")
    assert tokenizer.encode(["x y", "<s>x y", tokenizer.render_chat(MESSAGES)]) == [[1, 5, 6]] * 3


def test_no_bos_goes_on_an_answer_or_where_the_tokenizer_adds_none():
    assert word_tokenizer().encode(["x y"], as_prompt=False) == [[5, 6]]
    assert word_tokenizer("$A </s>").encode(["x y"]) == [[5, 6]]


def test_texts_are_neither_padded_nor_truncated():
    assert word_tokenizer().encode(["x " * 9, "y"]) == [[1] + [5] * 9, [1, 6]]


def test_decoding_drops_the_end_token_even_if_it_is_an_ordinary_one():
    tokenizer = dataclasses.replace(word_tokenizer(), end_ids=[2, 6])
    assert tokenizer.decode([[5, 2], [5, 6], [5, 4], []]) == ["x", "x", "x w", ""]


def test_the_built_in_tokens_are_the_bytes_of_the_text():
    text = "a é\n\x00語🙂"
    assert byte_tokenizer().encode([text]) == [list(text.encode())]
    assert byte_tokenizer().decode([[*text.encode(), 256]]) == [text]
    assert byte_tokenizer().token_bytes == {n: bytes([n]) for n in range(256)} | {256: b"<|end|>"}


def test_text_that_is_not_unicode_is_refused():
    with pytest.raises(UserError, match="not valid Unicode"):
        byte_tokenizer().encode(["caf\udce9"])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ("{% for message in messages %}", "chat template failed"),
        ("{{ messages[3].content }}", "chat template failed"),
        ("{{ messages.clear() }}", "chat template failed.*unsafe"),
    ],
)
def test_a_chat_template_that_fails_says_why(template, message):
    with pytest.raises(UserError, match=message):
        word_tokenizer(template=template).render_chat(MESSAGES)
