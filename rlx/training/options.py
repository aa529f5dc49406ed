"""The options of every method that trains a language model, with the defaults and checks that they share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import optax
from pydantic import NonNegativeFloat, WrapValidator

from rlx.config.schema import DERIVED, MAY_CHANGE, Count, Follows, Size, Text, flag, with_defaults
from rlx.data.sources import HeldOutOptions, refuse_data_options
from rlx.errors import UserError
from rlx.generation.options import FormatOptions
from rlx.models.architecture import Architecture
from rlx.models.lora import LoraOptions
from rlx.models.network import Network
from rlx.models.source import ModelSource
from rlx.parallel import devices
from rlx.parallel.memory import MemoryNeeds
from rlx.training.memory import BatchShape, plan_pass
from rlx.training.method import Inputs, RunOptions
from rlx.training.optimizer import Optimizer

ADAMW_OPTIONS = ("lr", "lr_schedule", "schedule_steps", "warmup_steps", "weight_decay")
WARM_START_STEPS, BUILT_IN_STEPS = 1800, 300

_WARM_START_LR = 3e-3
_LORA_LR_FACTOR = 10  # Schulman et al. (2025), "LoRA Without Regret".

SomeModelOptions = TypeVar("SomeModelOptions", bound="ModelOptions")


def is_model(value: Any) -> bool:
    """Tell whether a value is an `rlx.Model`, whose class this file cannot import."""
    return hasattr(value, "run_options")


def _name_or_model(value: Any, as_text: Any) -> Any:
    if callable(value) and not is_model(value):
        raise ValueError("give FILE.py:NAME or rlx.Model(module)")
    return value if is_model(value) else as_text(value)


class ModelOptions(RunOptions, HeldOutOptions, FormatOptions, LoraOptions):
    """The options of every algorithm that trains a language model."""

    model: Annotated[Text, WrapValidator(_name_or_model)] = "tiny"
    """A built-in size, a Hugging Face id, a model folder, a run folder, or FILE.py:NAME for a module of your own."""
    checkpoint: Annotated[Count | Literal["last", "best"] | None, Follows("model")] = None
    """Which weights to load if --model is a run: last, best or a step. Default: those with which the run ended."""
    lr: Annotated[NonNegativeFloat, Follows("model", "adapter")] = DERIVED
    """AdamW's peak learning rate. Default: 1.5e-4 for a built-in model, 1e-5 below 1B weights, and 1e-6 above.
    With LoRA it is ten times that."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up. Linear and cosine reach 0 at --schedule-steps."""
    schedule_steps: Count | None = None
    """The step at which a falling schedule ends. Default: --steps when the run began."""
    warmup_steps: Count = 0
    """The number of steps over which the learning rate rises linearly to --lr."""
    max_grad_norm: NonNegativeFloat = 1.0
    """A gradient whose global norm is larger than this is scaled down to it. 0 turns clipping off."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay, which applies to matrices and embeddings but not to biases and norms."""
    optimizer: Any = None
    """An optax optimizer in place of AdamW and its learning rate, schedule and decay: an object, or FILE.py:NAME."""
    warm_start_steps: Annotated[Count, Follows("task", "model")] = DERIVED
    """The number of supervised steps before RL, of 64 demonstrations each. Default: the task's for random weights,
    and 0 for a trained model."""
    warm_start_lr: Annotated[NonNegativeFloat | None, Follows("task", "model")] = None
    """The warm start's peak learning rate. Default: 3e-3 for random weights, else --lr."""
    microbatches: Annotated[Size, Follows("task options", "model"), MAY_CHANGE] = DERIVED
    """Into how many parts each device splits a full-length batch. This changes only memory and speed.
    Default: enough to fit in memory, or more where smaller parts are quicker."""
    gradient_checkpointing: Annotated[bool, Follows("task options", "model"), MAY_CHANGE] = DERIVED
    """Recompute each layer in the backward pass. This changes only memory and speed. Default: if needed to fit."""
    shard_weights: Annotated[bool | None, MAY_CHANGE] = None
    """Let each device hold only its part of the weights, and gather a layer as it is used. This changes only memory
    and speed. Default: if needed to fit."""

    def network(self, model: ModelSource) -> Network:
        return Network(model.architecture, self.dtype, self.gradient_checkpointing, self.lora)

    def build_optimizer(self, custom: optax.GradientTransformation | None) -> Optimizer:
        """Make AdamW, or wrap the `custom` optimizer that --optimizer named."""
        schedule = (self.lr, self.warmup_steps, self.schedule_steps or 0)
        return Optimizer(*schedule, self.weight_decay, self.max_grad_norm or None, self.lr_schedule, custom)


def size_class(model: ModelSource) -> int:
    """Return 0 for a built-in model, 1 for a pretrained one below 1B weights, and 2 for a larger one."""
    return 0 if model.is_built_in else 1 if Network(model.architecture).size < 1e9 else 2


def with_model_defaults(options: SomeModelOptions, model: ModelSource, rates: Sequence[float]) -> SomeModelOptions:
    """Fill in the options that follow from the model. `rates` has a learning rate for each `size_class`."""
    options = with_defaults(
        options,
        lr=round(rates[size_class(model)] * (_LORA_LR_FACTOR if options.lora_rank else 1), 12),
        lora_alpha=2 * options.lora_rank or None,
        chat=model.tokenizer.is_chat_model,
        dtype=model.dtype(),
    )
    warm_start_lr = _WARM_START_LR if model.read_params is None else options.lr
    return with_defaults(options, warm_start_lr=warm_start_lr if options.warm_start_steps else None)


def with_batch_defaults(
    options: SomeModelOptions, model: ModelSource, shape: BatchShape, min_blocks: int = 1
) -> SomeModelOptions:
    """Fill in the options that follow from the size of a batch, and from the number of steps."""
    network, microbatches = plan_pass(Network(model.architecture), shape, options.gradient_checkpointing)
    end = None if options.lr_schedule == "constant" else options.steps
    recomputes, microbatches = network.gradient_checkpointing, max(microbatches, min_blocks)
    return with_defaults(options, gradient_checkpointing=recomputes, microbatches=microbatches, schedule_steps=end)


def why_not_sharded(options: ModelOptions, model: ModelSource) -> str | None:
    """Say why this run's weights cannot be sharded, if they cannot."""
    if not isinstance(model.architecture, Architecture):
        return str(model.architecture.refusal("--shard-weights", "port it as a family"))
    if options.optimizer is not None and not options.lora_rank:
        return "--shard-weights needs AdamW or --lora-rank: an --optimizer of your own may need whole matrices"
    return None


def with_sharding(
    learner: Any, options: ModelOptions, model: ModelSource, memory: Callable[[Any, int], MemoryNeeds]
) -> Any:
    """Shard the learner's weights if the user asks for that, or by default where that is needed to fit."""
    reason, count = why_not_sharded(options, model), devices.count()
    if options.shard_weights and reason:
        raise UserError(reason)
    may_choose = options.shard_weights is None and count > 1 and not reason
    is_wanted = options.shard_weights or (may_choose and memory(learner, count).peak > devices.memory_bytes())
    return dataclasses.replace(learner, shards_weights=bool(is_wanted) and count > 1)


def check_model_options(options: ModelOptions, inputs: Inputs) -> None:
    """Refuse options that contradict each other, and warn of those that do nothing."""
    display = inputs.display
    if options.optimizer is not None and (unused := [name for name in ADAMW_OPTIONS if name in inputs.given]):
        raise UserError(f"{flag(unused[0])} sets AdamW, which --optimizer replaces: set it on your optimizer")
    if options.lora_alpha and not options.lora_rank:
        display.warn("--lora-alpha does nothing without --lora-rank")
    if options.shard_weights and devices.count() == 1:
        display.warn("--shard-weights does nothing on one device")
    refuse_data_options(dict(options))
    if options.warm_start_lr and not options.warm_start_steps:
        display.warn("--warm-start-lr does nothing without --warm-start-steps")
    if options.schedule_steps is not None and options.lr_schedule == "constant":
        display.warn("--schedule-steps does nothing unless --lr-schedule is linear or cosine")
    elif options.schedule_steps is not None and options.schedule_steps < (options.steps or 0):
        display.warn(f"the learning rate is 0 after step {options.schedule_steps} (--schedule-steps)")
