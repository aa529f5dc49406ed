"""Fit a training pass into memory, by cutting it into blocks, recomputing layers and sharding the weights."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.models.architecture import Architecture
from rlx.models.logprobs import LOGITS_PER_CHUNK
from rlx.models.network import Network, Weights
from rlx.models.packing import block_rows, block_tokens
from rlx.parallel import devices
from rlx.parallel.memory import MemoryNeeds, device_bytes, tree_bytes
from rlx.parallel.shards import sharded_nodes

# A pass pays for whole blocks, so they are as small as they can be while their matrix products stay efficient.
_CPU_BLOCK_TOKENS, _ACCELERATOR_BLOCK_TOKENS = 1024, 16_384
_PROMPTS_PER_BLOCK = 3  # A group's prompt is computed again in each block that has one of its rows.


class BatchShape(NamedTuple):
    """The sizes of a pass over a batch, at its full length."""

    prompt_tokens: int  # The longest prompt's.
    new_tokens: int
    groups: int
    group_size: int
    mean_prompt: float = 0  # Keeps one long prompt from enlarging every block.

    @property
    def device_rows(self) -> int:
        """The rows that each device computes."""
        return math.ceil(self.groups * self.group_size / devices.count())


def plan_pass(network: Network, shape: BatchShape, recomputes: bool | None = None) -> tuple[Network, int]:
    """Choose whether the network recomputes its layers, unless `recomputes` says, and the microbatches that fit."""
    if recomputes is None:  # Only if a single row would not fit: smaller blocks cost less time than recomputing does.
        a, row = network.architecture, shape.prompt_tokens + shape.new_tokens
        recomputes = isinstance(a, Architecture) and _activation_bytes(Network(a), row) > devices.activation_budget()
    network = dataclasses.replace(network, gradient_checkpointing=recomputes)
    return network, microbatches_to_fit(network, shape)


def training_needs(learner: Any, network: Network, shape: BatchShape, microbatches: int, count: int) -> MemoryNeeds:
    """Estimate what each of `count` devices holds of a learner's state, its gradients and one block's activations."""
    weights, all_rows = learner.weight_shapes, shape.groups * shape.group_size
    rows = min(block_rows(shape.device_rows, shape.group_size, microbatches), math.ceil(all_rows / count))
    tokens = _block_tokens(network, shape, rows)
    is_summed = rows < all_rows  # Over blocks or devices, beside one block's gradient.
    gradients = (1 + is_summed) * device_bytes(weights.params, count) + _gathered_bytes(weights.params, count)
    logits = 3 * 4 * min(tokens * network.architecture.vocab_size, LOGITS_PER_CHUNK)
    copies = working_bytes(network, weights, count) + _expert_copies(network)
    activations = _activation_bytes(network, tokens) + logits + copies
    return MemoryNeeds(device_bytes(learner.shapes(), count), gradients, activations)


def working_bytes(network: Network, weights: Weights, count: int) -> int:
    """Estimate the copies of weights that a pass makes: in the compute dtype, and gathered from the other devices."""
    model = weights.base or weights.params
    return (0 if network.dtype == "float32" else device_bytes(model, count) // 2) + _gathered_bytes(model, count)


def _expert_copies(network: Network) -> int:
    """Count what an accelerator copies of a layer's experts: a set for each of three tiles, and their gradients."""
    a = network.architecture
    if not isinstance(a, Architecture) or jax.default_backend() == "cpu":
        return 0
    return 2 * 3 * a.experts * 3 * a.width * a.mlp_width * jnp.dtype(network.dtype).itemsize


def _gathered_bytes(params: Any, count: int) -> int:
    """Count the embeddings and two layers, which is as much as is whole at one time."""
    nodes = sharded_nodes(params) if count > 1 else []
    return sum(tree_bytes(x) if x.axes == x.array.ndim else 2 * tree_bytes(x) // len(x.array) for x in nodes)


def microbatches_to_fit(network: Network, shape: BatchShape) -> int:
    """Choose the smallest efficient block that fits, among those that cut groups evenly."""
    least = _CPU_BLOCK_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK_TOKENS
    size, chosen = shape.group_size, 1
    for rows in (n for n in range(1, shape.device_rows + size) if n % size == 0 or size % n == 0):
        tokens = _block_tokens(network, shape, rows)
        if _activation_bytes(network, tokens) > devices.activation_budget():
            break
        chosen = rows
        if tokens >= max(least, _PROMPTS_PER_BLOCK * (shape.mean_prompt or shape.prompt_tokens)):
            break
    return math.ceil(shape.device_rows / chosen)


def _block_tokens(network: Network, shape: BatchShape, rows: int) -> int:
    """Count the tokens of a block. A module with no cache reads the prompt again in every row."""
    is_shared = isinstance(network.architecture, Architecture) or network.architecture.is_cached
    return block_tokens(rows, shape.prompt_tokens, shape.new_tokens, shape.group_size if is_shared else 1)


def _activation_bytes(network: Network, tokens: int) -> int:
    a = network.architecture
    one_layer, layer_inputs = a.activation_bytes(tokens), 4 * a.width * a.layers * tokens
    return 2 * one_layer + layer_inputs if network.gradient_checkpointing else a.layers * one_layer
