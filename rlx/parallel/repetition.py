"""Many training steps in one compiled loop."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from rlx.parallel.devices import PyTree
from rlx.parallel.members import largest_of_members


def repeat(
    one_step: Callable[[PyTree], tuple[PyTree, PyTree]], state: PyTree, count: jax.Array, most: int
) -> tuple[PyTree, PyTree]:
    """The state after `count` steps, and each metric `[most]`, of which the first `count` entries are filled.

    The count is traced, so one program serves any number of steps and gives the same bits.
    """
    one_step = jax.jit(one_step)  # Traced once, for its shapes and for the loop.

    def step_and_record(index: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        state, metrics = one_step(carry[0])
        return state, jax.tree.map(lambda past, new: past.at[index].set(new), carry[1], metrics)

    record = jax.tree.map(lambda x: jnp.zeros(most, x.dtype), jax.eval_shape(one_step, state)[1])
    return jax.lax.fori_loop(0, largest_of_members(count), step_and_record, (state, record))
