import dataclasses
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx.generation.decoding import Decoding, draw_token, keep_nucleus
from rlx.generation.engine import generate
from rlx.generation.stopping import Stopping
from rlx.models.base import Prompts
from rlx.models.logprobs import logprobs
from rlx.models.network import Network
from rlx.models.source import find_model
from rlx.models.tokenizer import byte_tokenizer
from rlx.parallel import devices

FIXTURES = Path(__file__).parents[1] / "models" / "fixtures"
VOCABULARY, GROUP, LIMIT = 10, 256, 5
NEVER = -1e4
UNIFORM = np.zeros(VOCABULARY)


@dataclasses.dataclass
class Bigram:
    """Stands in for a transformer: row n of `logits` is for the token that follows token n."""

    logits: jax.Array
    cache_shape = (1, 1, 1)

    def output_matrix(self):
        return jnp.eye(VOCABULARY)

    def __call__(self, tokens, positions, attend, cache=None):
        return self.logits[tokens], cache


@devices.compile_step
def sample_and_score_bigram(logits, prompts, key, decoding, transitions, first):
    drawn = generate(Bigram(logits), prompts, key, decoding, Stopping(transitions, ()), first)
    return drawn, logprobs(Bigram(logits), prompts, drawn.tokens, drawn.mask, decoding.temperature[-1])


def inputs_of(logits, prompts=([1], [1]), temperature=1.0, top_p=None, ends=(), stops=(), seed=0, first=0):
    # Token n is byte n, so that a stop string can be written for these tokens.
    stopping = Stopping.build(dataclasses.replace(byte_tokenizer(), end_ids=ends), VOCABULARY, stops)
    return (
        np.broadcast_to(logits, (VOCABULARY, VOCABULARY)).astype(np.float32),
        Prompts.pad(prompts, 2),
        np.array([0, seed], np.uint32),
        Decoding(np.broadcast_to(temperature, (GROUP,)).astype(np.float32), top_p, GROUP, LIMIT),
        np.resize(stopping.transitions, (2, VOCABULARY)),  # One shape, and so one program, for every test.
        first,
    )


def run(*arguments, **settings):
    """The completions of two prompts, and the trainer's log-probabilities of them."""
    return devices.member(sample_and_score_bigram(*devices.stack_members([inputs_of(*arguments, **settings)])), 0)


def only(*logits):
    return np.array([*logits, *[NEVER] * (VOCABULARY - len(logits))])


def chains(*sequences):
    """Logits under which each token of a sequence is always followed by the next."""
    logits = np.full((VOCABULARY, VOCABULARY), NEVER)
    for sequence in sequences:
        logits[sequence[:-1], sequence[1:]] = 0
    return logits


def assert_drawn_from(tokens, probabilities):
    """Within 4.5 standard errors, which for an impossible or certain token is exactly."""
    probabilities = np.asarray(probabilities)
    frequencies = np.bincount(np.ravel(tokens), minlength=len(probabilities)) / np.size(tokens)
    errors = np.sqrt(probabilities * (1 - probabilities) / np.size(tokens))
    assert np.all(np.abs(frequencies - probabilities) <= 4.5 * errors), frequencies


def test_temperature_counts_in_sampling_and_in_scoring():
    drawn, scored = run(only(2, 1, 0), temperature=0.5)
    probabilities = np.exp([4, 2, 0]) / np.exp([4, 2, 0]).sum()
    assert_drawn_from(drawn.tokens, probabilities)
    np.testing.assert_allclose(drawn.logprobs[drawn.tokens == 0], -0.142932, atol=1e-5)
    np.testing.assert_allclose(scored, drawn.logprobs, atol=1e-5)
    np.testing.assert_allclose(drawn.entropies, -probabilities @ np.log(probabilities), atol=1e-5)


def test_rows_at_temperature_zero_are_greedy_beside_rows_that_are_not():
    drawn, _ = run(only(1, 0, 2), temperature=np.arange(GROUP) % 2)
    np.testing.assert_array_equal(drawn.tokens[:, ::2], 2)
    np.testing.assert_allclose(drawn.logprobs[:, ::2], -0.407606, atol=1e-5)  # 2 - log(1 + e + e^2)
    assert_drawn_from(drawn.tokens[:, 1::2], np.exp([1, 0, 2]) / np.exp([1, 0, 2]).sum())


def test_top_p_narrows_the_draw_and_leaves_the_ratio_at_one():
    probabilities = np.array([0.5, 0.3, 0.2])
    drawn, scored = run(only(*np.log(probabilities)), top_p=0.7)
    assert_drawn_from(drawn.tokens, [0.625, 0.375, 0])
    np.testing.assert_allclose(drawn.logprobs, np.log(probabilities)[drawn.tokens], atol=1e-5)
    np.testing.assert_allclose(np.exp(scored - drawn.logprobs), 1, atol=1e-5)


@pytest.mark.parametrize("end", [2, 0])  # 0 is also the padding.
def test_the_end_token_is_inside_the_mask_and_nothing_follows_it(end):
    drawn, _ = run(chains([1, 7, 8, end, end], [3, 3]), prompts=([1], [3]), ends=[end])
    assert drawn.tokens[:, 0].tolist() == [[7, 8, end, 0, 0], [3] * 5]
    assert drawn.mask[:, 0].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert drawn.truncated[:, 0].tolist() == [False, True]


def test_nothing_is_recorded_after_the_end():
    drawn, _ = run(UNIFORM, ends=[2])
    is_end = drawn.tokens == 2
    np.testing.assert_array_equal(drawn.mask, np.cumsum(is_end, axis=-1) - is_end == 0)
    np.testing.assert_array_equal(drawn.truncated, ~is_end.any(-1))
    np.testing.assert_allclose(drawn.logprobs, -np.log(VOCABULARY) * drawn.mask, atol=1e-5)
    np.testing.assert_allclose(drawn.entropies, np.log(VOCABULARY) * drawn.mask, atol=1e-5)
    np.testing.assert_array_equal(drawn.tokens[~drawn.mask], 0)


def test_any_end_token_finishes_a_row_even_at_the_limit():
    drawn, _ = run(chains([1, 5, 9], [3, 4, 6, 7, 8, 2]), prompts=([1], [3]), ends=[2, 9])
    assert drawn.tokens[:, 0].tolist() == [[5, 9, 0, 0, 0], [4, 6, 7, 8, 2]]
    assert drawn.mask[:, 0].sum(-1).tolist() == [2, 5]
    assert not drawn.truncated.any()


def test_a_stop_string_ends_a_row_but_does_not_begin_in_its_prompt():
    drawn, _ = run(chains([3, 4, 5, 3]), prompts=([5], [3]), stops=["\x03\x04"])
    assert drawn.tokens[:, 0].tolist() == [[3, 4, 0, 0, 0], [4, 5, 3, 4, 0]]
    assert not drawn.truncated.any()


def test_a_row_that_only_pads_the_batch_gets_no_tokens():
    drawn, _ = run(UNIFORM, prompts=([1], []))
    assert drawn.mask.sum((1, 2)).tolist() == [GROUP * LIMIT, 0]


def test_rows_tokens_keys_and_batches_are_all_drawn_independently():
    tokens, next_key, next_batch = (run(UNIFORM, **given)[0].tokens for given in ({}, {"seed": 1}, {"first": 2}))
    pairs = [
        (tokens[0], tokens[1]),
        (tokens[:, 1:], tokens[:, :-1]),
        (tokens[..., 1:], tokens[..., :-1]),
        (tokens[:, 1:, :-1], tokens[:, :-1, 1:]),
        (tokens, next_key),
        (tokens, next_batch),
    ]
    for one, other in pairs:
        assert_drawn_from((one - other) % VOCABULARY, [1 / VOCABULARY] * VOCABULARY)


def test_a_prompts_draws_follow_from_its_place_and_not_from_its_batch():
    np.testing.assert_array_equal(run(UNIFORM, first=1)[0].tokens[0], run(UNIFORM)[0].tokens[1])


def test_members_draw_what_they_would_alone_though_one_finishes_first():
    members = [{"logits": chains([1, 2]), "ends": [2]}, {"logits": UNIFORM, "seed": 3, "temperature": 0.5}]
    together, _ = sample_and_score_bigram(*devices.stack_members([inputs_of(**member) for member in members]))
    for index, member in enumerate(members):
        chex.assert_trees_all_close(devices.member(together, index), run(**member)[0], atol=1e-6)


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("llama", "float32", 1e-4), ("gpt2", "bfloat16", 0.2)])
def test_the_samplers_logprobs_are_the_trainers(name, dtype, tolerance):
    source = find_model(str(FIXTURES / name))
    stopping = Stopping.build(source.tokenizer, source.architecture.vocab_size, list("aeiou0123456789"))

    def sample_and_score(params, prompts, key, decoding):
        model = Network(source.architecture, dtype).bind(params)
        drawn = generate(model, prompts, key, decoding, stopping)
        return drawn, logprobs(model, prompts, drawn.tokens, drawn.mask, decoding.temperature)

    prompts = Prompts.pad([[11, 12, 13], [21, 22, 23, 24, 25], [31]], 5)
    inputs = (source.params(seed=0), prompts, np.zeros(2, np.uint32), Decoding(0.8, None, 8, 9))
    drawn, scored = devices.member(devices.compile_step(sample_and_score)(*devices.stack_members([inputs])), 0)
    assert 0 < drawn.truncated.mean() < 1
    np.testing.assert_allclose(drawn.logprobs[drawn.mask], scored[drawn.mask], atol=tolerance)


@jax.jit
def draw_many(logprobs, greedy):
    return jax.vmap(lambda key: draw_token(key, logprobs, greedy))(jax.random.split(jax.random.key(0), 20_000))


# In blocks of four, the last of them padded. The likeliest token is not in the likeliest block.
SPREAD = np.array([0.15, 0.14, 0.13, 0.12, 0, 0.3, 0, 0, 0.1, 0.05, 0.01])
TAIL = np.array([0, 0, 0, 0, 0, 0, 0, 0, 0.25, 0, 0.75])


def log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


@pytest.mark.parametrize("probabilities", [SPREAD, TAIL])
@pytest.mark.parametrize("total", [1.0, 0.2])
def test_tokens_are_drawn_in_proportion(probabilities, total):
    assert_drawn_from(draw_many(log(total * probabilities), False), probabilities)


@pytest.mark.parametrize(("probabilities", "likeliest"), [(SPREAD, 5), (TAIL, 10), (np.full(11, 1 / 11), 0)])
def test_greedy_takes_the_first_of_the_likeliest_tokens(probabilities, likeliest):
    np.testing.assert_array_equal(draw_many(log(probabilities), True), likeliest)


@pytest.mark.parametrize(
    ("top_p", "kept"), [(1e-9, [5]), (0.29, [5]), (0.31, [0, 5]), (0.6, [0, 1, 2, 5]), (0.98, [0, 1, 2, 3, 5, 8, 9])]
)
def test_the_nucleus_is_the_fewest_likeliest_tokens_that_reach_top_p(top_p, kept):
    nucleus = jax.jit(keep_nucleus)(log(SPREAD), top_p)
    assert np.flatnonzero(np.isfinite(nucleus)).tolist() == kept
    expected = np.where(np.isin(np.arange(len(SPREAD)), kept), SPREAD, 0)
    assert_drawn_from(draw_many(nucleus, False), expected / expected.sum())
