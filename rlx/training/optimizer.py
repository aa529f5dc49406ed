"""AdamW with a schedule and gradient clipping, whose numbers may differ between members."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from rlx.parallel import shards
from rlx.parallel.devices import PyTree, sum_over_devices
from rlx.parallel.shards import Sharded, is_sharded

_DECAYS, _EPSILON = (0.9, 0.999), 1e-8
_NOT_DECAYED = ("bias", "scale")  # As in transformers.


class Moments(NamedTuple):
    """The state of optax's AdamW, with moments that the devices share out. Checkpoints hold these names."""

    updates: jax.Array
    mean: PyTree
    square: PyTree


class Optimizer(struct.PyTreeNode):
    """An optimizer's settings. Its schedule counts training steps, so a rollout's updates share a learning rate."""

    lr: Any
    warmup_steps: Any
    schedule_steps: Any
    weight_decay: Any
    max_grad_norm: Any  # None for no clipping.
    schedule: str = struct.field(pytree_node=False)
    custom: optax.GradientTransformation | None = struct.field(pytree_node=False, default=None)

    def rate(self, step: jax.Array) -> jax.Array:
        """Return the learning rate of step `step` + 1. After `schedule_steps`, a decaying schedule stays at 0."""
        decay_steps = jnp.maximum(self.schedule_steps - self.warmup_steps, 1)
        done = jnp.clip((step - self.warmup_steps) / decay_steps, 0, 1)
        decay = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + jnp.cos(jnp.pi * done)) / 2}[self.schedule]
        return self.lr * jnp.minimum((step + 1) / jnp.maximum(self.warmup_steps, 1), 1) * decay

    def init(self, params: PyTree) -> PyTree:
        if self.custom is not None:
            return self.custom.init(params)
        return Moments(jnp.int32(0), *(jax.tree.map(_first_moment, params, is_leaf=is_sharded) for _ in range(2)))

    def apply(
        self, gradients: PyTree, state: PyTree, params: PyTree, step: jax.Array, scale: Any = 1.0
    ) -> tuple[PyTree, PyTree, dict[str, jax.Array]]:
        """Return the new weights, the new optimizer state, and metrics. `scale` multiplies the weights' change."""
        metrics = {"grad_norm": _norm(gradients)}
        if self.max_grad_norm is not None:
            gradients = optax.tree.scale(jnp.minimum(self.max_grad_norm / metrics["grad_norm"], 1), gradients)
        if self.custom is None:
            rate = metrics["learning_rate"] = self.rate(step)
            return *_adamw(gradients, state, params, scale * rate, self.weight_decay), metrics
        updates, state = self.custom.update(gradients, state, params)
        return optax.apply_updates(params, optax.tree.scale(scale, updates)), state, metrics


def _first_moment(weight: Any) -> Sharded:
    """Make zeros that are cut as the weight is, if it is sharded."""
    if is_sharded(weight):
        return Sharded(jnp.zeros_like(weight.array), weight.cut_from, weight.axes)
    return Sharded(jnp.zeros_like(weight))


def _norm(gradients: PyTree) -> jax.Array:
    """Compute the global norm. Before JAX 0.12, a CPU is three times as fast if it sums over the first axis first."""
    sums = jax.tree.map(lambda x: jnp.square(jnp.atleast_1d(x)).sum(0), gradients)
    wholes, parts = shards.take_out(jax.lax.optimization_barrier(sums))
    return jnp.sqrt(optax.tree.sum(wholes) + (sum_over_devices(optax.tree.sum(parts)) if parts else 0))


def _adamw(gradients: PyTree, moments: Moments, params: PyTree, rate: Any, weight_decay: Any) -> tuple[PyTree, Moments]:
    """Take a step of optax's AdamW on this device's part of the weights, and gather those that are not sharded."""

    def each(function: Any, *trees: PyTree) -> PyTree:
        return jax.tree.map(function, moments.mean, *trees, is_leaf=is_sharded)

    def with_gradients(adam: optax.ScaleByAdamState) -> Any:
        return optax.scale_by_adam(*_DECAYS).update(each(Sharded.local_part, gradients), adam)[1]

    adam = optax.ScaleByAdamState(moments.updates, *(each(lambda _, x: x.array, tree) for tree in moments[1:]))
    # The condition always holds. Without this boundary, which `optax.adamw` has no place for, XLA on a CPU works the
    # weights out from the old moments, and copies both to do so.
    count, mean, square = jax.lax.cond(adam.count >= 0, with_gradients, lambda same: same, adam)
    unbiased = (optax.tree.bias_correction(x, decay, count) for x, decay in zip((mean, square), _DECAYS, strict=True))
    direction = jax.tree.map(lambda mean, square: mean / (jnp.sqrt(square) + _EPSILON), *unbiased)

    is_decayed = jax.tree.map_with_path(lambda path, _: path[-1].key not in _NOT_DECAYED, shards.plain_weights(params))
    rest = optax.chain(optax.add_decayed_weights(weight_decay, is_decayed), optax.scale_by_learning_rate(rate))
    mine = each(Sharded.local_part, params)
    moved = optax.apply_updates(mine, rest.update(direction, rest.init(mine), mine)[0])
    mean, square = (each(lambda old, new: old.replace(array=new), tree) for tree in (mean, square))
    return each(_as_weight, params, moved), Moments(count, mean, square)


def _as_weight(moment: Sharded, old: Any, part: jax.Array) -> Any:
    return old.replace(array=part) if is_sharded(old) else moment.gather(part)
