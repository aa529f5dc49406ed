"""The options of SFT, DPO and reward models, with their defaults and checks."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from rlx.config.schema import DERIVED, MAY_CHANGE, Count, Follows, Size, Text, Values, flag
from rlx.data.sources import ColumnOptions, SourceOptions
from rlx.errors import UserError
from rlx.rollout.problem import ModelInputs
from rlx.supervised.objective import Objective
from rlx.training.options import BUILT_IN_STEPS, WARM_START_STEPS, ModelOptions, check_model_options

_TASK_PAIRS = 8192


class FitOptions(ModelOptions, SourceOptions):
    """The options of the algorithms that train on fixed examples. A task's examples are its demonstrations."""

    prompt_column: Text | None = ColumnOptions.model_fields["prompt_column"]  # type: ignore[assignment]
    skip_bad_rows: Annotated[bool, Follows("task")] = False
    """Leave out rows with a missing, empty or repeated answer, and do not stop at them."""
    held_out_share: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, Follows("task")] = None
    """Without --eval-data, the share of the data's prompts to hold out. Default: a tenth, of which 256 are scored."""
    eval_prompts: Size | None = None
    """The most held-out prompts to score. Default: all, or 256 of those that are split from --data."""
    steps: Annotated[Count, MAY_CHANGE] = DERIVED
    """The number of updates. Default: a pass for a pretrained model, else 300, or for sft the task's warm start."""
    epochs: PositiveFloat | None = None
    """The passes over the examples. It sets --steps."""
    prompts_per_step: Size = DERIVED
    """The examples in an update, each a prompt with its answers. Default: 64 for a built-in model, else 8."""
    lr: NonNegativeFloat = DERIVED
    """AdamW's peak learning rate. Default: the algorithm's for the model's size. With LoRA, ten times that."""
    max_new_tokens: Size | None = None
    """Longer answers lose their end, and are counted. Default: the task's, else 1024 or half the context."""
    max_prompt_tokens: Size | None = None
    """Longer prompts lose their beginning, and are counted. Default: what the model's context leaves."""


class SftOptions(FitOptions):
    answer_column: Text | None = None
    """The column to imitate. Default: one with a usual name, such as completion, answer or text."""


class PreferenceOptions(FitOptions):
    task_pairs: Annotated[Size | None, Follows("task")] = None
    """With a task, the pairs of demonstrations that its reward is asked to compare. Default: 8192."""


def fit_schema(run: Values) -> type[FitOptions] | None:
    """Tell from a stored run's options which of these it has, or return None if it had no fixed examples.

    Its algorithm cannot tell, since that may be a user's file which is gone or not trusted.
    """
    if "skip_bad_rows" not in run:
        return None
    return PreferenceOptions if "task_pairs" in run else SftOptions


def fit_defaults(objective: Objective, inputs: ModelInputs) -> list[Values]:
    """List the defaults. A task's defaults for RL do not carry over, but for its length limit and its warm start."""
    model, task = inputs.model, inputs.task
    warm_start = inputs.suited.get("warm_start_steps", WARM_START_STEPS) if task and model.read_params is None else 0
    model_defaults = {"steps": BUILT_IN_STEPS, "prompts_per_step": 64} if model.is_built_in else {"prompts_per_step": 8}
    if objective.compares:
        own = {"warm_start_steps": warm_start, "task_pairs": _TASK_PAIRS if task else None}
    else:  # Imitating the task is what its warm start would do.
        own = {"warm_start_steps": 0, "steps": warm_start or None}
    return [model_defaults, own, {"max_new_tokens": inputs.suited.get("max_new_tokens")}]


def check_fit_options(options: FitOptions, inputs: ModelInputs) -> None:
    """Refuse options that do not suit the source of the examples."""
    check_model_options(options, inputs)
    if inputs.task and (unused := [name for name in ("held_out_share", "skip_bad_rows") if getattr(options, name)]):
        raise UserError(f"{flag(unused[0])} goes with --data: a task has prompts of its own")
    if inputs.task and inputs.task.demonstrate is None:
        raise UserError("this algorithm learns from a task's demonstrations, and this task has none: give --data")
    if not inputs.task and getattr(options, "task_pairs", None):
        raise UserError("--task-pairs goes with a task, and not with --data")
    if options.held_out_share and options.eval_data:
        raise UserError("give --held-out-share or --eval-data, not both")
