"""Count bytes, and say what to change when a device runs out of memory."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from rlx.errors import RunFailed, UserError, first_line
from rlx.parallel.shards import sharded_nodes

IN_TRAINING = (
    "These save memory and keep the results: more --microbatches, --gradient-checkpointing, --shard-weights on "
    "several devices, and in a sweep --runs-per-batch 1. These change the run: --lora-rank 16, no KL term or critic, "
    "and a lower --max-new-tokens, --max-prompt-tokens, --group-size, --prompts-per-step or --eval-samples"
)
IN_EXPORT = "An export holds the model twice: use a machine with more memory, or --adapter"
IN_SAMPLING = "Lower --max-new-tokens, or for an evaluation --samples or --max-prompt-tokens"

_XLA_WORDS = ("RESOURCE_EXHAUSTED", "Out of memory allocating")


class MemoryNeeds(NamedTuple):
    """The bytes that a run needs on each device."""

    weights: int  # With the reference, the critic, the optimizer's moments and any replay buffer.
    gradients: int = 0
    activations: int = 0
    sampling: int = 0

    @property
    def peak(self) -> int:
        return self.weights + max(self.gradients + self.activations, self.sampling)


def tree_bytes(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def device_bytes(shapes: Any, devices: int) -> int:
    """Count what each of that many devices holds of a tree."""
    shared_out = tree_bytes(sharded_nodes(shapes))
    return tree_bytes(shapes) - shared_out + shared_out // devices


def in_gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


@contextlib.contextmanager
def explaining_out_of_memory(remedies: str) -> Iterator[None]:
    try:
        yield
    except UserError:  # A reward's own failure, whatever it says.
        raise
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        # XLA has no class for this. Which one it raises depends on the device, and on when the failure is seen.
        if not isinstance(error, MemoryError) and not any(x in str(error) for x in _XLA_WORDS):
            raise
        raise RunFailed(f"out of memory ({first_line(error)}). {remedies}") from error
