import functools
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from rlx.models.base import Prompts
from rlx.models.lora import Lora
from rlx.models.network import Network
from rlx.models.source import find_model
from tests import dense

FIXTURES = Path(__file__).parent / "fixtures"
LORA = Lora(rank=2, alpha=3.0)
PROMPTS, COMPLETIONS = Prompts.pad([[11, 12, 13]], 3), np.array([[[21, 22, 23]]])


@functools.cache
def load(name):
    source = find_model(str(FIXTURES / name))
    network, rng = Network(source.architecture, lora=LORA), np.random.default_rng(0)
    trained = jax.tree.map(lambda x: 0.2 * rng.standard_normal(x.shape, np.float32), network.shapes)
    return network, source.params(seed=0), trained


@functools.partial(jax.jit, static_argnums=0)
def hidden(network, base, params):
    return dense.hidden(network.over(base).bind(params), PROMPTS, COMPLETIONS)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "qwen3_moe"])
def test_an_adapter_over_its_base_is_the_merged_model(name):
    network, base, trained = load(name)
    adapted, plain = hidden(network, base, trained), Network(network.architecture)
    np.testing.assert_allclose(adapted, hidden(plain, None, network.merged(base, trained)), atol=2e-5)
    assert np.abs(adapted - hidden(plain, None, base)).max() > 0.1


def test_a_new_adapter_changes_nothing_but_can_learn():
    network, base, _ = load("qwen3")
    new = network.init(seed=0)
    chex.assert_trees_all_equal(network.merged(base, new), base)
    np.testing.assert_allclose(hidden(network, base, new), hidden(Network(network.architecture), None, base), atol=1e-6)
    assert all(matrix["lora_a"].all() for matrix in new["blocks"].values())  # B's gradient is a multiple of A.


@pytest.mark.parametrize(
    ("name", "matrix", "widths"),
    [("qwen3", "qkv", [32, 16, 16]), ("qwen3", "mlp_in", [12, 12]), ("gpt2", "qkv", [48])],
)
def test_each_projection_in_a_fused_matrix_has_the_rank_on_its_own(name, matrix, widths):
    network, base, trained = load(name)
    change = (network.merged(base, trained)["blocks"][matrix]["kernel"] - base["blocks"][matrix]["kernel"])[0]
    parts = np.split(change, np.cumsum(widths)[:-1], axis=1)
    assert [np.linalg.matrix_rank(part, tol=1e-4) for part in parts] == [LORA.rank] * len(widths)
    assert np.linalg.matrix_rank(change, tol=1e-4) == LORA.rank * len(widths)
