"""What a run needs of a device's memory, and what to say when there is too little."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from rlx.api.family import Needs, Setup
from rlx.api.microbatches import block_bytes
from rlx.errors import RunFailed, UserError, first_line
from rlx.online.learner import OnlineLearner
from rlx.parallel import devices
from rlx.parallel.shards import is_sharded
from rlx.run.console import Display

IN_TRAINING = (
    "These save memory and keep the results: more --microbatches, --gradient-checkpointing, and in a sweep "
    "--runs-per-batch 1. These change the run: --lora-rank 16, no KL term or critic, and a lower --max-new-tokens, "
    "--max-prompt-tokens, --group-size, --prompts-per-step or --eval-samples"
)
IN_EXPORT = "An export holds the model twice: use a machine with more memory, or --adapter"
IN_SAMPLING = "Lower --max-new-tokens, or for an evaluation --samples or --max-prompt-tokens"

_XLA_WORDS = ("RESOURCE_EXHAUSTED", "Out of memory allocating")


def of_online_run(learner: OnlineLearner, config: Mapping[str, Any]) -> Needs:
    network, prompts = learner.step.updater.network, config["prompts_per_step"]
    group = (learner.prompts.longest, config["max_new_tokens"], config["group_size"])
    cached = (*learner.step.grader.cached_lengths(*group[:2]), config["group_size"])
    caches = max(prompts * network.architecture.cache_bytes(*cached), learner.evaluator.cache_bytes)
    first = learner.weight_shapes
    return Needs(
        weights=bytes_of(learner.shapes()),
        gradients=2 * bytes_of(first.params),  # The sum so far, and a microbatch's.
        activations=block_bytes(
            network, *group[:2], prompts // config["minibatches"], group[2], config["microbatches"]
        ),
        # The decoder takes a transformer's layers out of their stack, which copies them.
        sampling=2 * caches // devices.count() + bytes_of((first.base or first.params).get("blocks")),
        sharded=sharded_bytes(learner.shapes()),
    )


def warn_if_too_much(setup: Setup, display: Display, runs: int = 1) -> None:
    """Before the run, since a system that is short of memory may end a process without a word."""
    needs = setup.needs().over(1 if devices.spreads(runs) else devices.count())
    needed, there = math.ceil(runs / devices.count()) * needs.peak, devices.memory_bytes()
    if needed > there:
        display.warn(f"training needs about {in_gib(needed)}, and a device has {in_gib(there)}. {IN_TRAINING}")


def in_gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


@contextlib.contextmanager
def explaining(remedies: str) -> Iterator[None]:
    try:
        yield
    except UserError:  # A reward's own failure, whatever it says.
        raise
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        # XLA has no class for this. Which one it raises depends on the device, and on when the failure is seen.
        if not isinstance(error, MemoryError) and not any(x in str(error) for x in _XLA_WORDS):
            raise
        raise RunFailed(f"out of memory ({first_line(error)}). {remedies}") from error


def sharded_bytes(shapes: Any) -> int:
    return bytes_of([*filter(is_sharded, jax.tree.leaves(shapes, is_leaf=is_sharded))])


def bytes_of(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
