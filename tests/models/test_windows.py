"""Sliding windows in every way of attending, against the dense computation. test_references.py ties both to Gemma's."""

import functools

import jax
import numpy as np
import pytest

from rlx.errors import UserError
from rlx.generation.decoding import Decoding
from rlx.generation.engine import decode, extend, prefill, row_keys
from rlx.models import fused_attention, packing
from rlx.models.base import Prompts, Sequences
from rlx.models.logprobs import logprobs, with_old_policy
from tests import dense
from tests.generation.test_engine import KEY, THIRD_ZERO, scheduled


def windowed(window, **changes):
    """The last layer sees everything, and so shows what the prompts' tokens saw in the first."""
    return dense.small_network(sliding_layers=(0,), sliding_window=window, sliding_rope_theta=30.0, **changes)


@pytest.mark.parametrize("window", [3, 35])  # Within a tile, and across tiles.
def test_packed_values_and_gradients_are_the_dense_ones(window):
    network, weights = windowed(window), np.random.default_rng(0).standard_normal((8, 3, 37), np.float32)

    def with_gradient(score, batch):
        values, pull_back = jax.vjp(lambda params: score(network.bind(params), *batch), network.init(0))
        return values, pull_back(weights)

    packed, plain = (jax.jit(functools.partial(with_gradient, score)) for score in (logprobs, dense.logprobs))
    with jax.default_matmul_precision("float32"):
        for batch in map(dense.ragged_batch, range(3)):
            dense.assert_close(packed(batch), plain(batch))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_the_second_turn_of_a_sweeps_episodes_has_the_dense_logprobs(backend):
    """The window reaches from a turn into the reply, the turn before and the prompt, and leaves whole pages behind."""
    network, rng = windowed(11, experts=4, active_experts=2), np.random.default_rng(0)
    replies = [rng.integers(1, 13, length).tolist() for length in (0, 1, 20, *rng.integers(12, size=13))]
    members = [(network.init(seed), dense.ragged_prompts(seed)) for seed in range(2)]

    def two_turns(params, prompts):
        model, drawing = network.bind(params), (Decoding(1.0, None, 2, 14), THIRD_ZERO)
        first, context = decode(model, prefill(model, prompts, 2, 48), row_keys(KEY, 8, 2), *drawing)
        context = extend(model, context, Prompts.pad(replies, 20))
        return first, decode(model, context, row_keys(KEY + 1, 8, 2), *drawing)[0]

    with scheduled(backend, rows=(32, 5, 8), page=8):
        turns = jax.device_get(jax.jit(jax.vmap(two_turns))(*jax.tree.map(lambda *x: np.stack(x), *members)))
    for index, (params, prompts) in enumerate(members):
        first, second = (jax.tree.map(lambda x, i=index: x[i].reshape(16, 1, -1), turn) for turn in turns)
        opening = [tokens[mask] for tokens, mask in zip(*(x.repeat(2, 0) for x in prompts), strict=True)]
        histories = [[*opening[row], *first.tokens[row][first.mask[row]], *replies[row]] for row in range(16)]
        for before, turn in ((opening, first), (histories, second)):
            assert turn.mask.sum(-1).max() > 11
            expected = dense.scores(network, params, Sequences(Prompts.pad(before, 75), turn.tokens, turn.mask))
            dense.assert_close((turn.logprobs, turn.entropies), expected, 1e-5)


@pytest.mark.parametrize(("backend", "kernel"), [("gpu", "cudnn"), ("tpu", "splash")])
def test_a_fused_kernel_is_not_chosen_for_a_window_and_refuses_one(backend, kernel, monkeypatch):
    networks = (dense.small_network(head_size=64, dtype="bfloat16"), windowed(3, head_size=64, dtype="bfloat16"))
    plain, model = (network.bind(network.init(0)) for network in networks)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(fused_attention, "has_cudnn", lambda: True)
    beside_itself = with_old_policy(model, model, 1.0, np.subtract)[0]
    assert list(map(fused_attention.choose_kernel, (plain, model, beside_itself))) == [kernel, "tiled", "tiled"]
    monkeypatch.setattr(packing, "choose_kernel", lambda _: kernel)
    with pytest.raises(UserError, match=f"{kernel} attention takes no sliding window"):
        jax.eval_shape(lambda: logprobs(model, *dense.ragged_batch()))
