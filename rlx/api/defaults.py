"""The training options whose defaults belong to the model or to the machine."""

import math

import jax

from rlx.api.options import TrainOptions
from rlx.api.problem import with_defaults
from rlx.models.architecture import Architecture
from rlx.models.network import Network
from rlx.models.source import ModelSource
from rlx.run import devices

_CPU_CACHE_FRIENDLY_BYTES = 96 * 2**20


def for_model(options: TrainOptions, model: ModelSource) -> TrainOptions:
    if model.is_built_in:
        options = with_defaults(options, steps=600, prompts_per_step=32, lr=1e-4, eval_samples=8)
    else:
        # Papers use 1e-6 on models of billions of weights. At that rate a small one hardly moves.
        lr = 1e-5 if Network(model.architecture).size < 1e9 else 1e-6
        options = with_defaults(options, steps=100, prompts_per_step=4, lr=lr, eval_samples=2, eval_prompts=64)
    options = with_defaults(options, warm_start_steps=0)
    if options.warm_start_steps:
        options = with_defaults(options, warm_start_lr=3e-3 if model.read_params is None else options.lr)
    return options if options.lr_schedule == "constant" else with_defaults(options, schedule_steps=options.steps)


def to_fit_memory(
    architecture: Architecture,
    prompt_tokens: int,
    new_tokens: int,
    groups: int,
    group_size: int,
    recompute: bool | None,
) -> tuple[int, bool]:
    """(microbatches, gradient checkpointing) for an update on `groups` groups.

    Microbatches cost almost no time, so layers are recomputed only where a single group does not fit.
    """
    budget = devices.activation_budget()
    one_layer = architecture.activation_bytes(prompt_tokens, new_tokens, group_size)
    if recompute is None:
        recompute = one_layer * architecture.layers > budget
    layer_inputs = 4 * architecture.width * architecture.layers * (prompt_tokens + group_size * new_tokens)
    one_group = 2 * one_layer + layer_inputs if recompute else one_layer * architecture.layers
    if jax.default_backend() == "cpu":
        # Small pieces stay in the processor's cache, which gains more than it costs to add up a small model's gradients.
        budget = min(budget, max(_CPU_CACHE_FRIENDLY_BYTES, 32 * Network(architecture).size))
    return math.ceil(groups / jax.device_count() / max(1, budget // one_group)), recompute
