"""One gradient step on a loss of a model's outputs at each token.

The loss sees the whole batch, however that is split over blocks and devices. Its gradient in the outputs is taken
first, and then pulled back through the model block by block. A row in which that gradient is 0 is never computed.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.models.base import LanguageModel, Sequences
from rlx.models.logprobs import Head, masked, token_outputs
from rlx.models.network import Params
from rlx.models.packing import Block, Packing
from rlx.parallel import devices
from rlx.training.optimizer import Optimizer

# From the outputs `[B, G, T]`, which are 0 where the mask is not set, to a scalar and its metrics.
Loss = Callable[[Any], tuple[jax.Array, Mapping[str, jax.Array]]]
Bind = Callable[[Params], tuple[LanguageModel, Head]]  # From weights to the model, and the head that gives its outputs.


class TrainState(NamedTuple):
    params: Params
    optimizer: Any


class Updated(NamedTuple):
    state: TrainState
    metrics: dict[str, jax.Array]  # The loss's own, the optimizer's, and "loss".
    outputs: Any  # Under the weights before the step.
    computed: jax.Array  # [B, G, T]: where `outputs` come from the model, and not from `known`.


def update(
    loss: Loss,
    bind: Bind,
    state: TrainState,
    batch: Sequences,
    optimizer: Optimizer,
    step: jax.Array,
    *,
    microbatches: int = 1,
    known: Any = None,
    is_guess: bool = False,
    lr_scale: Any = 1.0,
) -> Updated:
    """Take one step of `optimizer` down the gradient of `loss`.

    Args:
        step: the place in the learning rate's schedule.
        known: the model's outputs to rounding, such as the sampler's, or any at all for a loss that is linear. They
            spare a forward pass, by standing in for the rows outside a block while its gradient is taken.
        is_guess: `known` may be far off, which does for a loss that treats each row alone. The forward pass is then
            made only for the rows that seem to have no gradient.
    """
    gradients, outputs, computed = _gradients(loss, bind, state.params, batch, microbatches, known, is_guess)
    value, metrics = loss(outputs)
    params, moments, optimizer_metrics = optimizer.apply(gradients, state.optimizer, state.params, step, lr_scale)
    return Updated(TrainState(params, moments), {**metrics, **optimizer_metrics, "loss": value}, outputs, computed)


def _gradients(
    loss: Loss, bind: Bind, params: Params, batch: Sequences, microbatches: int, known: Any, is_guess: bool
) -> tuple[Params, Any, jax.Array]:
    def forward(params: Params, mask: jax.Array = batch.mask) -> Any:
        return token_outputs(*bind(params), batch._replace(mask=mask), microbatches)

    def loss_gradient(outputs: Any) -> Any:
        return masked(jax.grad(lambda outputs: loss(outputs)[0])(outputs), batch.mask)

    def in_rows_with(cotangents: Any) -> jax.Array:
        is_set = [(x != 0).any(tuple(range(2, x.ndim))) for x in jax.tree.leaves(cotangents)]
        return batch.mask & jnp.stack(is_set).any(0)[..., None]

    model, _ = bind(params)
    if Packing(model, batch, microbatches).is_one_block:  # One pass does it all, and no sum of gradients is held.
        outputs, pull_back = jax.vjp(forward, params)
        return pull_back(loss_gradient(outputs))[0], outputs, batch.mask

    outputs = forward(params) if known is None else masked(known, batch.mask)
    cotangents = loss_gradient(outputs)
    needed = in_rows_with(cotangents)
    if is_guess:
        outputs = jax.tree.map(jnp.add, masked(outputs, needed), forward(params, batch.mask & ~needed))
        needed |= in_rows_with(loss_gradient(outputs))

    def add_block(block: Block, sums: tuple[Params, Any]) -> tuple[Params, Any]:
        entries, pull_back = jax.vjp(lambda params: block.outputs(*bind(params)), params)
        # `known` is rounded otherwise than these entries, and a KL term would take the difference for a signal.
        exact = (
            cotangents
            if known is None
            else loss_gradient(masked(jax.tree.map(block.put, outputs, entries), batch.mask))
        )
        (gradients,) = pull_back(jax.tree.map(block.take, exact))
        return jax.tree.map(jnp.add, sums[0], gradients), jax.tree.map(block.put, sums[1], entries)

    packing = Packing(model, batch._replace(mask=needed), microbatches)
    gradients, fresh = devices.sum_over_devices(
        packing.fold(add_block, jax.tree.map(jnp.zeros_like, (params, outputs)))
    )
    if known is None:
        return gradients, outputs, batch.mask
    outputs = jax.tree.map(jnp.add, masked(fresh, needed), masked(outputs, ~needed))
    return gradients, outputs, batch.mask if is_guess else needed
