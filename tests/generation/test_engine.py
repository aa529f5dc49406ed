"""The engine on a transformer: what it records, that scheduling changes no sample, and going on from a cache."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx.generation import cache, engine
from rlx.generation.decoding import Decoding
from rlx.generation.engine import decode, extend, generate, prefill, row_keys
from rlx.generation.stopping import STOPPED, Stopping
from rlx.models import fused_attention
from rlx.models.base import Prompts, Sequences, Uncached
from rlx.parallel import devices
from tests import dense

NETWORK = dense.small_network()
PARAMS, PROMPTS, KEY = NETWORK.init(0), dense.ragged_prompts(), np.uint32([0, 7])
GROUP, LIMIT, TEMPERATURE = 3, 70, 1.5
# A completion ends at its third 0, so that lengths run from a few tokens to the limit.
THIRD_ZERO = Stopping(np.int32([[after, *[now] * 12] for now, after in enumerate([1, 2, STOPPED])]), ())


@contextlib.contextmanager
def scheduled(backend=None, **sizes):
    """Trace with other sizes than the engine's own, or with its choices for another kind of device."""
    constants = {
        "rows": (engine, "_CPU_ROWS"),
        "stride": (engine, "_STRIDE"),
        "piece": (engine, "_PIECE"),
        "pieces": (engine, "_CPU_PIECES", "_ACCELERATOR_PIECES"),
        "first_room": (engine, "_FIRST_ROOM"),
        "growth": (engine, "_GROWTH"),
        "page": (cache, "_CPU_PAGE", "_TPU_PAGE"),
    }
    with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision("float32"):
        for size, value in sizes.items():
            module, *names = constants[size]
            for name in names:
                patch.setattr(module, name, value)
        if backend:
            patch.setattr(jax, "default_backend", lambda: backend)
            patch.setattr(fused_attention, "has_cudnn", lambda: False)
        yield


def sample(params, prompts, key, first=0, limit=LIMIT, bind=NETWORK.bind):
    return generate(bind(params), prompts, key, Decoding(TEMPERATURE, None, GROUP, limit), THIRD_ZERO, first)


@functools.cache
def program():
    return jax.jit(sample)


def usual(prompts=PROMPTS, key=KEY, first=0, params=PARAMS):
    with scheduled():
        return jax.device_get(program()(params, prompts, key, first))


def assert_scored_densely(drawn, prompts):
    expected = dense.scores(NETWORK, PARAMS, Sequences(prompts, drawn.tokens, drawn.mask), TEMPERATURE)
    dense.assert_close((drawn.logprobs, drawn.entropies), expected, 1e-5)


@pytest.mark.parametrize(
    "lengths", [(4, 41, 1, 33, 17, 2, 34, 9), (41,) * 8, (1,) * 8], ids=["ragged", "long", "short"]
)
def test_under_plain_jit_one_program_records_the_dense_logprobs_at_any_lengths(lengths):
    prompts = dense.ragged_prompts(lengths=lengths)
    drawn = usual(prompts)
    assert_scored_densely(drawn, prompts)
    zeros = ((drawn.tokens == 0) & drawn.mask).cumsum(-1)
    np.testing.assert_array_equal(drawn.mask[..., 1:], zeros[..., :-1] < 3)
    np.testing.assert_array_equal(drawn.truncated, zeros[..., -1] < 3)
    assert program()._cache_size() == 1


@pytest.mark.parametrize(
    "schedule",
    [
        {"rows": (20, 5, 2), "stride": 4, "piece": 7, "pieces": 3, "page": 5},
        {
            "first_room": 9,
            "growth": 3,
            "page": 8,
            "rows": (32, 16, 8),
        },  # The cache grows twice, and not by whole pages.
        {"backend": "gpu", "piece": 16, "pieces": 4},  # A DenseCache.
        {"backend": "tpu"},
    ],
    ids=["small blocks", "growing", "gpu", "tpu"],
)
def test_scheduling_changes_no_sample(schedule):
    expected = usual()
    assert expected.mask.sum(-1).min() < 20 and expected.truncated.any()
    with scheduled(**schedule):
        dense.assert_close(jax.jit(lambda *inputs: sample(*inputs))(PARAMS, PROMPTS, KEY), expected, 1e-5)


def test_the_other_rows_change_no_sample():
    others = dense.ragged_prompts(seed=1, lengths=(0, 40, 3, 3, 12, 41, 0, 20))
    mixed = Prompts(*(np.concatenate([theirs[:5], ours[5:]]) for theirs, ours in zip(others, PROMPTS, strict=True)))
    dense.assert_close(*(jax.tree.map(lambda x: x[5:], usual(prompts)) for prompts in (mixed, PROMPTS)), 1e-5)


def test_the_batchs_size_its_padding_and_the_length_limit_change_no_sample():
    prompts = Prompts(*(np.pad(x[2:4], [(0, 0), (59, 0)]) for x in PROMPTS))
    with scheduled():
        found = jax.jit(functools.partial(sample, first=2, limit=33))(PARAMS, prompts, KEY)
    dense.assert_close(found[:4], tuple(x[2:4, :, :33] for x in usual()[:4]), 1e-5)


def test_a_function_of_whole_sequences_draws_the_same():
    def bind(params):
        model = NETWORK.bind(params)

        def module(tokens):
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
            return model(tokens, positions, dense.attend)[0] @ model.output_matrix().T

        return Uncached(module)

    with scheduled(rows=(32, 7, 3)):
        dense.assert_close(jax.jit(functools.partial(sample, bind=bind))(PARAMS, PROMPTS, KEY), usual(), 1e-5)


def members(count=2):
    """The last one's prompts are all short."""
    prompts = [PROMPTS, dense.ragged_prompts(lengths=(3,) * 8)]
    return [(NETWORK.init(seed), prompts[seed], KEY + seed) for seed in range(count)]


def side_by_side(count, **schedule):
    with scheduled(**schedule):
        drawn = devices.compile_step(sample)(*devices.stack_members(members(count)))
    return [devices.member(drawn, index) for index in range(count)]


def alone(count):
    return [usual(prompts, key, params=params) for params, prompts, key in members(count)]


def test_members_draw_what_they_would_alone():
    dense.assert_close(side_by_side(2, rows=(32, 10, 8), first_room=40), alone(2), 1e-5)


def test_rows_that_have_ended_cost_nothing():
    """Four rows are decoded at a time, and places stay empty only once fewer than four are left."""
    calls = []

    class Counting:
        def __init__(self, params):
            self.model = NETWORK.bind(params)
            self.cache_shape, self.output_matrix = self.model.cache_shape, self.model.output_matrix

        def __call__(self, tokens, *rest):
            jax.debug.callback(lambda: calls.append(tokens.shape))
            return self.model(tokens, *rest)

    with scheduled("cpu", rows=(32, 4, 1), piece=8, pieces=1):
        lengths = jax.jit(functools.partial(sample, bind=Counting))(PARAMS, PROMPTS, KEY).mask.sum(-1)
    jax.effects_barrier()
    read, decoded = (sum(n * t for n, t in calls if (t == 1) == is_decoding) for is_decoding in (False, True))
    assert read == sum(-(-(length - 1) // 8) * 8 for length in PROMPTS.mask.sum(-1))  # Each prompt once.
    assert lengths.sum() <= decoded <= lengths.sum() + 3 * LIMIT < lengths.size * LIMIT


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_going_on_from_a_cache_is_reading_it_all_afresh(backend):
    """Replies run from none to 40 tokens. The last is too long for its row, and one row runs out of room."""
    rng, room, rows = np.random.default_rng(0), 64, 8 * GROUP
    replies = [rng.integers(1, 13, length).tolist() for length in (0, 1, 40, 33, *rng.integers(30, size=rows - 5), 64)]
    decoding = Decoding(TEMPERATURE, None, GROUP, 20)

    def two_turns(params, prompts, replies):
        model = NETWORK.bind(params)
        first, context = decode(
            model, prefill(model, prompts, GROUP, room), row_keys(KEY, 8, GROUP), decoding, THIRD_ZERO
        )
        context = extend(model, context, replies)
        return first, decode(model, context, row_keys(KEY + 1, 8, GROUP), decoding, THIRD_ZERO)[0]

    with scheduled(backend, rows=(32, 10, 8)):
        turns = jax.device_get(jax.jit(two_turns)(PARAMS, PROMPTS, Prompts.pad(replies, 64)))
    dense.assert_close(turns[0][:4], tuple(x[..., :20] for x in usual()[:4]), 1e-5)

    first, second = (jax.tree.map(lambda x: x.reshape(rows, -1), turn) for turn in turns)
    prompts = [tokens[mask] for tokens, mask in zip(*(x.repeat(GROUP, 0) for x in PROMPTS), strict=True)]
    histories = [[*prompts[row], *first.tokens[row][first.mask[row]], *replies[row]] for row in range(rows)]
    with scheduled():
        afresh = jax.jit(lambda p, h: generate(NETWORK.bind(p), h, KEY + 1, decoding.replace(group_size=1), THIRD_ZERO))
        expected = jax.device_get(afresh(PARAMS, Prompts.pad(histories, 125)))
    left = room - first.mask.sum(-1) - list(map(len, replies))
    assert left[-1] < 0 < left[2] < expected.mask[2].sum()
    dense.assert_close(second[:4], tuple(x[:, 0] * (np.arange(20) < left[:, None]) for x in expected[:4]), 1e-5)
    np.testing.assert_array_equal(second.truncated[:, 0], ((second.tokens == 0) & second.mask).sum(-1) < 3)
