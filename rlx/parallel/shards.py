"""Arrays of which each device holds only a part. `devices.py` cuts and joins them at the edge of a step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

DEVICES = "data"  # The name of the axis over which a step is mapped.


class Sharded(struct.PyTreeNode):
    """An array that is only ever changed element by element, such as one of Adam's moments.

    It is whole on the host, in a checkpoint and on a lone device. To cut it, its last `axes` are flattened and shared
    out. `array` is then this device's `[*other axes, part]` inside a step, and `[members, local devices, *other axes,
    part]` outside. So a slice along another axis, such as one layer of a stack, is a Sharded too.
    """

    array: Any
    cut_from: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)  # The shape of those axes.
    axes: int | None = struct.field(pytree_node=False, default=None)  # None for all of one member's.

    def local_part(self, whole: Any) -> jax.Array:
        """Return this device's part of `whole`, which may be that part already, inside a step."""
        if is_sharded(whole):
            return whole.array
        if self.cut_from is None:
            return whole
        return in_parts(whole[None], self.cut_from, jax.lax.axis_size(DEVICES), jnp)[0, jax.lax.axis_index(DEVICES)]

    def gather(self, part: jax.Array) -> jax.Array:
        """Gather every device's `part` into the whole array, inside a step. The gradient is summed and scattered."""
        return part if self.cut_from is None else joined(_all_gather(part), self.cut_from, jnp)


class ShardedWeight(Sharded):
    """A weight that is gathered only while it is used. A checkpoint stores it under the plain weight's name."""


@jax.custom_vjp
def _all_gather(part: jax.Array) -> jax.Array:
    return jax.lax.all_gather(part, DEVICES)


def _scatter(_: None, gradient: jax.Array) -> tuple[jax.Array]:
    """Sum in float32. JAX's own rule would round a bfloat16 gradient at every device."""
    return (jax.lax.psum_scatter(gradient.astype(jnp.float32), DEVICES).astype(gradient.dtype),)


_all_gather.defvjp(lambda part: (_all_gather(part), None), _scatter)


def in_parts(whole: Any, shape: tuple[int, ...], count: int, numpy: Any) -> Any:
    """Reshape `[members, *other axes, *shape]` to `[members, count, *other axes, part]`, padded with zeros."""
    others, size = whole.shape[: whole.ndim - len(shape)], math.prod(shape)
    flat = whole.reshape(*others, size)
    if size % count:  # Otherwise NumPy need not copy.
        flat = numpy.pad(flat, [(0, 0)] * len(others) + [(0, -size % count)])
    return numpy.moveaxis(flat.reshape(*others, count, -1), -2, 1)


def joined(parts: Any, shape: tuple[int, ...], numpy: Any) -> Any:
    """Reshape `[count, *other axes, part]` to `[*other axes, *shape]`."""
    others = parts.shape[1:-1]
    return numpy.moveaxis(parts, 0, -2).reshape(*others, -1)[..., : math.prod(shape)].reshape(*others, *shape)


def is_sharded(node: Any) -> bool:
    return isinstance(node, Sharded)


def is_cut(node: Any) -> bool:
    return is_sharded(node) and node.cut_from is not None


def sharded_nodes(tree: Any) -> list[Sharded]:
    return [*filter(is_sharded, jax.tree.leaves(tree, is_leaf=is_sharded))]


def map_sharded(function: Callable[[Sharded], Any], tree: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if is_sharded(x) else x, tree, is_leaf=is_sharded)


def gathered(tree: Any) -> Any:
    """Return `tree` with whole, plain arrays, inside a step."""
    return map_sharded(lambda x: x.gather(x.array), tree)


def plain_weights(tree: Any) -> Any:
    """Put its array in the place of each ShardedWeight."""
    return map_sharded(lambda x: x.array if isinstance(x, ShardedWeight) else x, tree)


def take_out(tree: Any) -> tuple[Any, list[Any]]:
    """Return `tree` without the arrays that are cut, and a list of those arrays."""
    parts = [x.array for x in sharded_nodes(tree) if is_cut(x)]
    return map_sharded(lambda x: x.replace(array=None) if is_cut(x) else x, tree), parts


def put_back(tree: Any, parts: Sequence[Any]) -> Any:
    left = iter(parts)
    return map_sharded(lambda x: x.replace(array=next(left)) if is_cut(x) else x, tree)
