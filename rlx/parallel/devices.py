"""How work is spread over devices.

A compiled function sees whole, replicated arguments and is written as if for one device. Its heavy parts take their
share of the rows from `map_rows`, or from `my_share` and `sum_over_devices`. So every statistic is taken over the whole
batch, and devices only add. Under plain `jax.jit` those three leave all the work to the one device.

Arguments carry a leading member axis, one entry for each run that trains side by side. Where the
members divide evenly among the devices, each device takes whole members, and none waits for another.
A leaf whose member axis has length 1 is shared by all.

Where the devices share out rows, each also holds only its part of every `Sharded` array.
"""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree

from rlx.parallel import shards
from rlx.parallel.shards import DEVICES, Sharded

PyTree = Any

_SPREAD = "spread"
_SMALL_LEAF = 2**20
_CPU_ACTIVATION_BYTES = 2 * 2**30


def compile_step(function: Callable[..., Any], *, donate: int | None = None) -> Callable[..., Any]:
    """Compile `function` for every device and member. The argument at index `donate` is donated to it."""

    def per_device(arguments: tuple[Any, ...], donated: Any) -> Any:
        if donate is not None:
            arguments = (*arguments[:donate], donated, *arguments[donate:])
        return for_each_member(function, arguments)

    # Each pair is the whole arrays and the sharded ones. Were `in_axes` flat, pmap would give its entries to the leaves
    # in turn wherever those happen to be as many.
    pair = (None, 1)

    @functools.partial(jax.pmap, axis_name=DEVICES, in_axes=(0, pair, pair), out_axes=pair, donate_argnums=2)
    def by_rows(_: Any, kept: tuple[Any, list[Any]], donated: tuple[Any, list[Any]]) -> Any:
        results = per_device(shards.put_back(*kept), shards.put_back(*donated))
        return shards.take_out(_cut(results, jax.lax.axis_index(DEVICES), jnp))

    one_for_each_device = np.zeros(jax.local_device_count())

    @functools.partial(jax.jit, donate_argnums=1)
    def by_members(*both: Any) -> Any:
        specs: Any = {"in_specs": jax.tree.map(_spread_spec, both), "out_specs": jax.P(_SPREAD)}
        return jax.shard_map(per_device, mesh=_spread_mesh(), check_vma=False, **specs)(*both)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        kept = tuple(argument for index, argument in enumerate(arguments) if index != donate)
        donated = None if donate is None else arguments[donate]
        if spreads(_members(arguments)):
            return by_members(kept, donated)
        return shards.put_back(*by_rows(one_for_each_device, shards.take_out(kept), shards.take_out(donated)))

    return call


def for_each_member(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Map `function` over the member axis of its `arguments`, on one device."""
    leaves, structure = jax.tree.flatten(arguments)
    # A lone member skips the batching rules, which take time to trace and give slower code.
    axes = [0 if len(x) > 1 else None for x in leaves]
    mapped = jax.vmap(lambda row: function(*jax.tree.unflatten(structure, row)), (axes,), axis_size=_members(arguments))
    # A GPU would otherwise multiply float32 matrices with 10-bit mantissas. bfloat16 is unaffected.
    with jax.default_matmul_precision("float32"):
        return mapped([x if len(x) > 1 else x[0] for x in leaves])


def count() -> int:
    """Count the devices of all processes."""
    return jax.device_count()


def axis_size() -> int:
    """Count the devices that share the work of the function being traced. Under plain `jax.jit` that is one."""
    try:
        return jax.lax.axis_size(DEVICES)
    except NameError:
        return 1


def map_rows(function: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
    """Return `function(batch)`, for a function that treats each row of the leading axis alone."""
    return gather_rows(function(my_rows(batch)), len(jax.tree.leaves(batch)[0]))


def my_rows(batch: PyTree) -> PyTree:
    """Take this device's rows. Each device takes as many, and rows of zeros fill in where they do not divide."""
    size = axis_size()

    def mine(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(size, -1, *x.shape[1:])[jax.lax.axis_index(DEVICES)]

    return batch if size == 1 else jax.tree.map(mine, batch)


def gather_rows(mine: PyTree, rows: int) -> PyTree:
    """Join every device's results for `my_rows` of a batch of `rows`."""
    return mine if axis_size() == 1 else jax.tree.map(lambda x: x[:rows], jax.lax.all_gather(mine, DEVICES, tiled=True))


def leave_on_device(tree: PyTree) -> PyTree:
    """Wrap a result that differs by device, so that each gets its own back when a later step calls `pick_up`."""
    return jax.tree.map(lambda x: Sharded(x, None if axis_size() == 1 else ()), tree)


def pick_up(tree: PyTree) -> PyTree:
    return shards.map_sharded(lambda x: x.array, tree)


def my_share(costs: jax.Array) -> jax.Array:
    """Mark this device's items. Each device gets a run of them, and the runs cost about the same."""
    if axis_size() == 1:
        return jnp.ones(costs.shape, bool)
    middles = costs.cumsum() - (costs + 1) // 2
    return middles // jnp.maximum(-(-costs.sum() // axis_size()), 1) == jax.lax.axis_index(DEVICES)


def largest_of_devices(value: jax.Array) -> jax.Array:
    """Return the largest of the devices' counts or conditions."""
    return jax.lax.pmax(value.astype(jnp.int32), DEVICES).astype(value.dtype)


def sum_over_devices(tree: PyTree) -> PyTree:
    """Add up a tree of float32 arrays over the devices. The parts of a sharded gradient are such sums already."""
    if axis_size() == 1:
        return tree
    tree, parts = shards.take_out(tree)
    # One collective for all the small leaves: one for each is many times slower between processes. Joining the large
    # ones too would copy them.
    flat, unflatten = ravel_pytree([x for x in jax.tree.leaves(tree) if x.size <= _SMALL_LEAF])
    small = iter(unflatten(jax.lax.psum(flat, DEVICES)))
    sums = jax.tree.map(lambda x: next(small) if x.size <= _SMALL_LEAF else jax.lax.psum(x, DEVICES), tree)
    return shards.put_back(sums, parts)


def stack_members(members: Sequence[PyTree]) -> PyTree:
    """Stack trees of one structure into a single tree with a member axis, on the host."""
    if len(members) == 1:
        return jax.tree.map(lambda x: np.asarray(x)[None], members[0])  # A view: weights can be large.
    return jax.tree.map(lambda *xs: np.stack(xs), *members)


def stack_or_share(members: Sequence[PyTree]) -> PyTree:
    """Stack weights that never change, but keep one copy of each leaf that is equal in all members."""

    def leaf(first: Any, *others: Any) -> np.ndarray:
        return np.asarray(first)[None] if all(np.array_equal(first, x) for x in others) else np.stack([first, *others])

    return jax.tree.map(leaf, *members)


def share_equal_leaves(tree: PyTree, other: PyTree) -> PyTree:
    """Return `tree`, with `other`'s own array wherever the two are equal."""
    return jax.tree.map(lambda mine, theirs: theirs if np.array_equal(mine, theirs) else mine, tree, other)


def member(tree: PyTree, index: int) -> PyTree:
    """Return one member's part of a tree, whole and on the host. If it is sharded, every process must call this."""

    def join(x: Sharded) -> Sharded:
        if x.cut_from is None:
            return x
        return x.replace(array=shards.joined(_from_every_process(x.array), x.cut_from, np), cut_from=None)

    return shards.map_sharded(join, jax.tree.map(lambda x: np.asarray(x)[index if len(x) > 1 else 0, ...], tree))


def is_finite(tree: PyTree, index: int) -> bool:
    """Tell whether all that this process holds of one member is finite."""
    return all(np.isfinite(np.asarray(x)[index if len(x) > 1 else 0]).all() for x in jax.tree.leaves(tree))


def place(tree: PyTree) -> PyTree:
    """Copy `tree` to where a compiled step wants it. The copy may be donated to that step."""

    def put(arrays: PyTree, sharding: Any) -> PyTree:
        return jax.device_put(arrays, sharding, may_alias=False)

    if spreads(_members(tree)):
        return put(tree, jax.tree.map(lambda x: jax.NamedSharding(_spread_mesh(), _spread_spec(x)), tree))
    first = jax.process_index() * jax.local_device_count()
    wholes, parts = shards.take_out(_cut(tree, slice(first, first + jax.local_device_count()), np))
    over = functools.partial(jax.NamedSharding, jax.sharding.Mesh(np.array(jax.local_devices()), DEVICES))
    return shards.put_back(put(wholes, over(jax.P())), put(parts, over(jax.P(None, DEVICES))))


def spreads(members: int) -> bool:
    """Tell whether the devices share out that many members, and not the rows of each."""
    return jax.device_count() > 1 and members % jax.device_count() == 0


def default_dtype() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def activation_budget() -> int:
    """Return the bytes that one device can spare for activations or a decoding cache."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return memory["bytes_limit"] // 3 if "bytes_limit" in memory else _CPU_ACTIVATION_BYTES


def memory_bytes() -> int:
    """Return the size of one device's memory. For a CPU that is the machine's."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return memory.get("bytes_limit") or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def use_compilation_cache() -> None:
    """Keep compiled programs between commands, unless the user has chosen a place for them already."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "rlx" / "jax"))


def _cut(tree: PyTree, mine: Any, numpy: Any) -> PyTree:
    """Keep only the shards of the devices at `mine` in each `Sharded` array that is still whole."""

    def cut(x: Sharded) -> Sharded:
        if x.cut_from is not None or jax.device_count() == 1:
            return x
        shape = x.array.shape[1 if x.axes is None else -x.axes :]
        return x.replace(array=shards.in_parts(x.array, shape, jax.device_count(), numpy)[:, mine], cut_from=shape)

    return shards.map_sharded(cut, tree)


def _from_every_process(parts: np.ndarray) -> np.ndarray:
    """Join the processes' `[local devices, ..., part]`. They pass through the devices, so one layer goes at a time."""
    if jax.process_count() == 1:
        return parts
    every = np.empty((jax.device_count(), *parts.shape[1:]), parts.dtype)
    for at in np.ndindex(parts.shape[1:-1]):
        every[:, *at] = multihost_utils.process_allgather(parts[:, *at], tiled=True)
    return every


def _spread_mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.local_devices())[:, None], (_SPREAD, DEVICES))


def _spread_spec(leaf: Any) -> jax.P:
    return jax.P(_SPREAD) if len(leaf) > 1 else jax.P()


def _members(tree: PyTree) -> int:
    return max(map(len, jax.tree.leaves(tree)), default=1)
