"""A model's present weights on the devices, and the log-probabilities that they give to sampled tokens."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.data.held_out import row_keys
from rlx.data.rows import Row
from rlx.errors import UserError
from rlx.generation.options import Generation
from rlx.generation.sampler import Drawn, Sampler
from rlx.models.architecture import Architecture
from rlx.models.base import Prompts, Sequences
from rlx.models.logprobs import logprobs
from rlx.models.network import Network, Params, mark_sharded
from rlx.models.source import ModelSource
from rlx.parallel import devices
from rlx.parallel.memory import explaining_out_of_memory, tree_bytes
from rlx.parallel.shards import plain_weights
from rlx.training.memory import BatchShape, plan_pass

IN_A_PASS = (
    "Give model.trainer more microbatches or gradient_checkpointing=True, or lower max_new_tokens or the batch's size"
)


class Pass(NamedTuple):
    """What is fixed in a compiled pass over a batch, besides the batch's shape."""

    network: Network
    microbatches: int


def shards_when_loaded(source: ModelSource, wanted: bool | None) -> bool:
    """Choose whether the devices share out a model's weights. By default they do if one lacks room to sample."""
    if not isinstance(source.architecture, Architecture):
        if wanted:
            raise source.architecture.refusal("--shard-weights", "port it as a family")
        return False
    if devices.count() == 1:
        return False
    return 3 * tree_bytes(Network(source.architecture).shapes) > devices.memory_bytes() if wanted is None else wanted


class Policy:
    """The weights that a Model and its trainers share. They are read when they are first needed."""

    def __init__(self, source: ModelSource, is_sharded: bool = False) -> None:
        self.source, self.is_sharded, self.has_changed = source, is_sharded, False
        self._placed: Params | None = None
        # Log-probabilities under the present weights, for as long as their batch lives.
        self._known = weakref.WeakKeyDictionary[Drawn, np.ndarray]()

    @property
    def placed(self) -> Params:
        """The weights with a member axis of length 1. An update donates them, so they are never handed to a user."""
        if self._placed is None:
            self._placed = self._place(self.source.params(seed=0))
        return self._placed

    @placed.setter
    def placed(self, params: Params) -> None:
        self._placed, self.has_changed = params, True
        self._known.clear()

    def on_device(self) -> Params:
        """Copy the weights, without their member axis. Sharded ones fit only on the host."""
        return self.on_host() if self.is_sharded else _first_member(self.placed)

    def on_host(self) -> Params:
        """Copy the weights to NumPy, without their member axis."""
        return jax.tree.map(np.array, plain_weights(devices.member(self.placed, 0)))

    def assign(self, params: Params) -> None:
        """Take a copy of `params` as the weights."""
        shapes = Network(self.source.architecture).shapes
        wanted, given = (
            {jax.tree_util.keystr(path): np.shape(x) for path, x in jax.tree.leaves_with_path(tree)}
            for tree in (shapes, params)
        )
        for name in (*wanted, *given):
            if wanted.get(name) != given.get(name):
                raise UserError(
                    f"params{name} is {given.get(name, 'missing')}, and in the model {wanted.get(name, 'absent')}"
                )
        typed = [np.array(x, like.dtype) for x, like in zip(*map(jax.tree.leaves, (params, shapes)), strict=True)]
        self.placed = self._place(jax.tree.unflatten(jax.tree.structure(shapes), typed))

    def generate(self, generation: Generation, rows: Sequence[Row], group_size: int, seed: int) -> Drawn:
        drawn = Sampler(generation, self.placed).draw(generation.encode(rows), group_size, seed)
        drawn = dataclasses.replace(drawn, prompt_keys=np.array(row_keys(rows), np.uint64))
        if generation.dtype == "float32":  # In bfloat16 the sampler's rounding is not the trainer's.
            self._known[drawn] = drawn.logprobs
        return drawn

    def token_logprobs(self, drawn: Drawn, plan: Pass) -> np.ndarray:
        inputs = devices.stack_members([(self.sequences(drawn), drawn.temperature)])
        with explaining_out_of_memory(IN_A_PASS):
            self._known[drawn] = devices.member(_compile_logprobs(plan)(self.placed, *inputs), 0)
        self._known[drawn].flags.writeable = False
        return self._known[drawn]

    def known_logprobs(self, drawn: Drawn, plan: Pass) -> np.ndarray:
        """Return the same as `token_logprobs`, with no forward pass if these weights have already scored `drawn`."""
        return self._known[drawn] if drawn in self._known else self.token_logprobs(drawn, plan)

    def plan(self, drawn: Drawn, microbatches: int | None = None, gradient_checkpointing: bool | None = None) -> Pass:
        """Check that this model can read `drawn`, and choose what is None as `rlx train` does."""
        self._require_readable(drawn)
        architecture, (groups, group_size, new_tokens) = self.source.architecture, drawn.tokens.shape
        shape = BatchShape(self.sequences(drawn).prompts.tokens.shape[1], new_tokens, groups, group_size)
        dtype = drawn.generation.dtype if isinstance(architecture, Architecture) else "float32"
        network, fitting = plan_pass(Network(architecture, dtype), shape, gradient_checkpointing)
        return Pass(network, microbatches or fitting)

    def sequences(self, drawn: Drawn) -> Sequences:
        """Return `drawn`'s tokens, less any padding that only a model with a longer context has room for."""
        room = max(self.source.architecture.context - drawn.tokens.shape[-1], 2)
        return Sequences(Prompts(*(x[:, -room:] for x in drawn.prompts)), drawn.tokens, drawn.mask)

    def _place(self, params: Params) -> Params:
        return devices.place(devices.stack_members([mark_sharded(params) if self.is_sharded else params]))

    def _require_readable(self, drawn: Drawn) -> None:
        if not isinstance(drawn, Drawn):
            raise UserError(f"give what model.generate returned, not {drawn!r:.60}")
        if not drawn.texts:
            raise UserError("the batch has no groups")
        if drawn.generation.model is self.source:
            return
        architecture, mine, theirs = self.source.architecture, self.source.tokenizer, drawn.generation.model.tokenizer
        # Only the ids in use are compared: a chat model often has a few more special tokens than its base.
        ids = np.union1d(drawn.prompts.tokens[drawn.prompts.mask], drawn.tokens[drawn.mask]).tolist()
        if ids[-1] >= architecture.vocab_size or mine.spell(ids) != theirs.spell(ids):
            raise UserError("these completions were drawn by a model with another vocabulary")
        if (length := drawn.prompts.mask.sum(-1).max() + drawn.tokens.shape[-1]) > architecture.context:
            raise UserError(
                f"a prompt and max_new_tokens come to {length} tokens, and this model reads {architecture.context}"
            )


@jax.jit
def _first_member(params: Params) -> Params:
    return jax.tree.map(lambda x: x[0], params)


@functools.lru_cache(maxsize=16)
def _compile_logprobs(plan: Pass) -> Callable[..., jax.Array]:
    """Compile the forward pass once for all models of one architecture, such as a policy and its reference."""

    def token_logprobs(params: Params, batch: Sequences, temperature: Any) -> jax.Array:
        return logprobs(plan.network.bind(params), *batch, temperature, plan.microbatches)

    return devices.compile_step(token_logprobs)
