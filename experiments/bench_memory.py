"""Set the memory that `--dry-run` estimates beside that of the compiled GRPO step: python -m experiments.bench_memory

The step is compiled for simulated CPU devices from shapes alone, so no weight is ever allocated.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import rlx
from rlx.api.setup import set_up
from rlx.io.console import Display
from rlx.models.architecture import Architecture
from rlx.models.base import Prompts
from rlx.models.source import ModelSource
from rlx.models.tokenizer import byte_tokenizer
from rlx.online.step import Round
from rlx.parallel import devices, shards
from rlx.rollout.grading import Scores
from rlx.training.method import Setup

# Each has its prompts a step, and the tokens of a prompt and of a completion. Groups have 8 completions.
SIZES = {
    "small": (Architecture(4096, 8, 256, 768, 4, 4, 64, context=8192), 8, 64, 64),
    "135m": (Architecture(49_152, 30, 576, 1536, 9, 3, 64, context=8192), 8, 128, 256),
    "8b": (Architecture(128_256, 32, 4096, 14_336, 32, 8, 128, context=8192, tied_embeddings=False), 32, 256, 2048),
}


def length(completions: list[str], **_: object) -> list[int]:
    return [len(text) for text in completions]


def abstract_run(size: str, **options: Any) -> Setup:
    """Set up GRPO, with its reference, on a Llama of that size whose weights are never read."""
    architecture, prompts, prompt_tokens, new_tokens = SIZES[size]
    tokenizer = dataclasses.replace(byte_tokenizer(), ids_are_bytes=False, model_vocab_size=architecture.vocab_size)
    held_out, *rows = ({"prompt": str(n).rjust(prompt_tokens, "x")} for n in range(prompts + 1))
    options |= {"task": rlx.Task(rows, [held_out], [length]), "prompts_per_step": prompts, "group_size": 8}
    options |= {"max_new_tokens": new_tokens, "warm_start_steps": 0, "eval_samples": 1}
    return set_up("grpo", options, ModelSource(architecture, tokenizer, None), Display(quiet=True))


def step_programs(learner: Any) -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    """Return the sampler and the update, each with the shapes of its arguments as they lie on the devices."""
    whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), learner.shapes())
    step, settings = learner.step, devices.stack_members(learner.settings)
    wholes, parts = shards.take_out(jax.eval_shape(devices.compile_step(lambda tree: tree), whole))
    mesh = jax.sharding.Mesh(np.array(jax.devices()), shards.DEVICES)
    by_device = jax.NamedSharding(mesh, jax.P(None, shards.DEVICES))
    frozen, state = shards.put_back(wholes, [x.update(sharding=by_device) for x in parts])
    ids = np.arange(learner.prompts_per_step)[None]
    prompts: Prompts = learner.prompts.encode(ids)
    to_sample = (settings, frozen, state, prompts, np.zeros(1, int))
    drawn = jax.eval_shape(step.sample, *to_sample)
    scores = Scores(np.zeros((*drawn.truncated.shape, 1), np.float32), None)
    pool, _ = jax.eval_shape(step.collect, settings, None, Round(ids, prompts, drawn, scores))
    return {
        "sampling": (jax.jit(step.sample, keep_unused=True), to_sample),
        "update": (jax.jit(step.learn, donate_argnums=2, keep_unused=True), (settings, frozen, state, pool)),
    }


def compiled_and_estimated(size: str, **options: Any) -> dict[str, tuple[int, int]]:
    """Return a device's bytes in each program: as XLA has laid them out, and as rlx estimates them."""
    setup = abstract_run(size, **options)
    needs, found = setup.memory(setup.learner, devices.count()), {}
    estimates = {"sampling": needs.sampling, "update": needs.gradients + needs.activations}
    for name, (program, arguments) in step_programs(setup.learner).items():
        used = program.lower(*arguments).compile().memory_analysis()  # type: ignore[attr-defined]
        held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        found[name] = (held + used.temp_size_in_bytes, needs.weights + estimates[name])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--shard-weights", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    found = compiled_and_estimated(arguments.size, shard_weights=arguments.shard_weights)
    for name, (compiled, estimated) in found.items():
        sizes = {"compiled_gib": round(compiled / 2**30, 3), "estimated_gib": round(estimated / 2**30, 3)}
        print(json.dumps({"program": name, **sizes, "ratio": round(estimated / compiled, 2)}))


if __name__ == "__main__":
    main()
