"""Groups that share a padded prompt, against each row read alone: the path that is compared with transformers."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rlx.models.base import Prompts
from rlx.models.heads import RewardHead, ValueHead
from rlx.models.logprobs import completion_logprobs
from rlx.models.network import Network
from rlx.models.source import find_model

FIXTURES = Path(__file__).parent / "fixtures"
ROWS, GROUP, LENGTH = [[11, 12, 13], [21, 22, 23, 24, 25], [31]], 2, 6
PROMPTS = Prompts.pad(ROWS, 5)
COMPLETIONS = np.random.default_rng(0).integers(3, 266, (len(ROWS), GROUP, LENGTH))
COMPLETIONS[0, 0] = [5, 2, 6, 7, 2, 2]  # With 2 as both the end token and the padding.
LOSS_WEIGHTS = np.random.default_rng(1).normal(size=COMPLETIONS.shape).astype(np.float32)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("float32"):
        yield


@functools.cache
def load(name):
    source = find_model(str(FIXTURES / name))
    return source.architecture, source.params(seed=0)


def alone(function, count=LENGTH):
    """`function` with each prompt and completion as a sequence of its own, at `count` places after the prompt."""
    sequences = np.zeros((len(ROWS) * GROUP, 12), np.int32)
    for index, completion in enumerate(COMPLETIONS.reshape(-1, LENGTH)):
        whole = [*ROWS[index // GROUP], *completion]
        sequences[index, : len(whole)] = whole
    results = function(Prompts.pad(sequences[:, :1], 1), sequences[:, None, 1:])
    results = results.reshape(len(ROWS), GROUP, *results.shape[2:])
    return jnp.stack([results[index, :, len(row) - 1 :][:, :count] for index, row in enumerate(ROWS)])


def shared(function):
    return function(PROMPTS, COMPLETIONS)


@functools.cache
def logprobs_and_gradients(layout, gradient_checkpointing=False):
    architecture, params = load("llama")
    network = Network(architecture, "float32", gradient_checkpointing)

    def loss(params):
        logprobs = layout(functools.partial(completion_logprobs, network.bind(params)))
        return jnp.sum(logprobs * LOSS_WEIGHTS), logprobs

    gradients, logprobs = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params))
    return logprobs, gradients


def test_neither_sharing_a_prompt_nor_gradient_checkpointing_changes_a_value_or_gradient():
    together, apart = logprobs_and_gradients(shared), logprobs_and_gradients(alone, gradient_checkpointing=True)
    assert all(np.abs(gradient).max() > 1e-2 for gradient in jax.tree.leaves(apart[1]))
    chex.assert_trees_all_close(together, apart, rtol=1e-4, atol=1e-4)


def test_gradient_checkpointing_keeps_less_for_the_backward_pass():
    architecture, params = load("llama")

    def kept(recompute):
        def forward(params):
            return Network(architecture, "float32", recompute).bind(params)(PROMPTS, COMPLETIONS)

        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda p: jax.vjp(forward, p)[1], params)))

    assert kept(recompute=True) < kept(recompute=False) / 3


def test_bfloat16_stays_close_and_gives_float32_logprobs():
    architecture, params = load("llama")
    network = Network(architecture, "bfloat16")
    logprobs = jax.jit(lambda params: completion_logprobs(network.bind(params), PROMPTS, COMPLETIONS))(params)
    assert logprobs.dtype == jnp.float32
    assert 1e-4 < np.abs(np.asarray(logprobs) - logprobs_and_gradients(shared)[0]).mean() < 0.05


@pytest.fixture(scope="module")
def gpt2():
    """Log-probs, what each head gives, and the heads' map of the states that have read 0 to LENGTH tokens."""
    architecture, params = load("gpt2")
    kernel = np.random.default_rng(2).normal(size=(architecture.width, 1)).astype(np.float32)
    mask = np.arange(LENGTH) < np.array([[5, 6], [1, 3], [6, 6]])[..., None]
    mask[2, 1, 1:3] = False

    @jax.jit
    def run(params):
        model = Network(architecture).bind(params)
        value, reward = (kind(architecture.width, nnx.Rngs(0)) for kind in (ValueHead, RewardHead))
        new_kernels = [head.linear.kernel[...] for head in (value, reward)]
        for head in (value, reward):
            head.linear.kernel[...], head.linear.bias[...] = jnp.asarray(kernel), jnp.full(1, 0.5)
        return {
            "logprobs": [layout(functools.partial(completion_logprobs, model)) for layout in (shared, alone)],
            "new_kernels": new_kernels,
            "values": value(model, PROMPTS, COMPLETIONS),
            "rewards": reward(model, PROMPTS, COMPLETIONS, mask),
            "after_reading": (alone(model, LENGTH + 1) @ kernel)[..., 0] + 0.5,
        }

    with jax.default_matmul_precision("float32"):
        return jax.device_get(run(params))


def test_left_padding_does_not_shift_learned_positions(gpt2):
    # RoPE sees only distances, and would hide a shift.
    np.testing.assert_allclose(*gpt2["logprobs"], atol=1e-4)


def test_new_heads_start_at_zero(gpt2):
    np.testing.assert_array_equal(gpt2["new_kernels"], 0)


def test_a_value_belongs_to_the_state_before_its_token(gpt2):
    np.testing.assert_allclose(gpt2["values"], gpt2["after_reading"][..., :LENGTH], atol=1e-4)


def test_a_reward_is_read_at_the_last_unmasked_token(gpt2):
    tokens_read = np.array([[5, 6], [1, 3], [6, 6]])
    expected = np.take_along_axis(gpt2["after_reading"], tokens_read[..., None], axis=-1)[..., 0]
    np.testing.assert_allclose(gpt2["rewards"], expected, atol=1e-4)
