"""The options of online RL, with their defaults and checks."""

import math
from typing import Annotated, Any

from rlx.config.schema import (
    DERIVED,
    MAY_CHANGE,
    Count,
    Idle,
    Size,
    Text,
    Values,
    as_list,
    function_name,
    parse,
    require_known,
    schema_with_only,
)
from rlx.errors import UserError
from rlx.online.off_policy import OffPolicyOptions
from rlx.online.part_checks import check_parts
from rlx.online.recipe import WEIGHTINGS, Recipe
from rlx.rewards.options import CompositionOptions
from rlx.rollout.evaluation import default_samples
from rlx.rollout.problem import ModelInputs, ProblemOptions
from rlx.runs.rollouts import RolloutLogOptions
from rlx.training.options import BUILT_IN_STEPS, WARM_START_STEPS, ModelOptions, check_model_options

RATES = (1.5e-4, 1e-5, 1e-6)  # By `size_class`. The last is the papers', at which a small model hardly moves.

_ALL_TIE = Idle(
    lambda run: run["curriculum"] == "skip-ties" and run["group_size"] == 1, "with --group-size 1, where all groups tie"
)
_BUILT_IN = {"steps": BUILT_IN_STEPS, "prompts_per_step": 16}
_PRETRAINED = {"steps": 100, "prompts_per_step": 4, "eval_prompts": 64}


class OnlineOptions(RolloutLogOptions, OffPolicyOptions, ModelOptions, CompositionOptions, ProblemOptions):
    """The options of online RL."""

    steps: Annotated[Count, MAY_CHANGE] = DERIVED
    """The rollouts to train on. Default: the algorithm's, else 300 for a built-in model, 100 for a pretrained one."""
    prompts_per_step: Size = DERIVED
    """The prompts in a rollout. Default: 16 for a built-in model, 4 for a pretrained one."""
    group_size: Size = 8
    """The completions sampled for each prompt."""
    minibatches: Size = DERIVED
    """The updates that one pass over a rollout is split into, by whole groups. Default: the algorithm's, else 1."""
    epochs: Size = DERIVED
    """The passes over each rollout. Default: the algorithm's, else 1."""
    eval_samples: Size = DERIVED
    """The completions sampled for each held-out prompt. Default: 8 for a built-in model, 2 for a pretrained one."""
    curriculum: Annotated[Any, _ALL_TIE] = "none"
    """What chooses each step's prompts: skip-ties, or FILE.py:FUNC. With none, all come in turn, shuffled."""
    teacher: Text | None = None
    """For distillation, a run folder, a model folder or a Hugging Face id, with the vocabulary of --model."""


def online_defaults(recipe: Recipe, inputs: ModelInputs) -> list[Values]:
    """List the defaults of the model, of the recipe and of the task, and then those that follow from all three."""
    task, model, given = inputs.task, inputs.model, inputs.given
    assert task is not None
    check_parts(recipe)
    require_known(recipe.defaults or {}, OnlineOptions)
    usual = {"warm_start_steps": WARM_START_STEPS, "reward": list(task.rewards) or None, "minibatches": 1, "epochs": 1}
    usual["eval_samples"] = default_samples(model)
    chosen = {**usual, **(_BUILT_IN if model.is_built_in else _PRETRAINED), **(recipe.defaults or {}), **inputs.suited}
    if "reward" in given and _reward_names(given["reward"]) != _reward_names(chosen["reward"]):
        # The weights and gates were meant for the task's own rewards.
        chosen = {name: x for name, x in chosen.items() if name not in CompositionOptions.model_fields}
    derived: dict[str, Any] = {"step_reward": task.step_reward} if "step rewards" in recipe.needs else {}
    limit = max((part.length_limit(task.defaults) for part in recipe.shaping), default=0)
    if 0 < limit < model.architecture.context // 2:
        derived["max_new_tokens"] = limit
    # On a file of long answers a warm start could take hours, so there the user asks for it.
    if model.read_params is not None or task.demonstrate is None or "data" in given:
        derived["warm_start_steps"] = 0
    is_taught_only = "teacher" in recipe.needs and recipe.advantages.smallest_group == 1
    if is_taught_only and "data" in given and not any("answer" in row for row in task.train):
        derived["reward"] = ["no_reward"]
    batch = parse(schema_with_only(OnlineOptions, "minibatches", "prompts_per_step"), {**chosen, **given})
    return [chosen, derived, {"minibatches": math.gcd(*dict(batch).values())}]


def _reward_names(rewards: Any) -> list[str]:
    return [reward if isinstance(reward, str) else function_name(reward) for reward in as_list(rewards) or ()]


def check_online_options(options: OnlineOptions, recipe: Recipe, inputs: ModelInputs) -> None:
    """Refuse a recipe, a task and options that do not fit together."""
    task, display = inputs.task, inputs.display
    assert task is not None
    if recipe.weighting not in WEIGHTINGS:
        raise UserError(f"a recipe's weighting is one of {', '.join(WEIGHTINGS)}, and not {recipe.weighting!r}")
    if ("values" in recipe.needs) != (recipe.critic is not None):
        raise UserError("a recipe has a critic if, and only if, its advantages need values: replace both together")
    if recipe.needs & {"turns", "hindsight"} and task.environment is None:
        raise UserError(
            "this algorithm credits turns, so it needs tools, or a task with an environment such as key-door"
        )
    if "step rewards" in recipe.needs and task.environment is not None:
        raise UserError("--supervision process is for tasks of one turn, and this task has an environment")
    if ("step rewards" in recipe.needs) != (options.step_reward is not None):
        raise UserError("--supervision process and --step-reward go together, unless the task has step rewards")
    if "teacher" in recipe.needs and options.teacher is None:
        raise UserError(
            "this algorithm learns from a teacher: give --teacher a run, a model folder or a Hugging Face id"
        )
    if "teacher" not in recipe.needs and options.teacher is not None:
        raise UserError("this algorithm reads no --teacher: `rlx train distill` does")
    if recipe.reset_reference_every is not None and "reference" not in recipe.needs:
        raise UserError("--reset-reference-every needs a reference, and --kl-coef 0 keeps none")
    if recipe.critic is not None and 0 < options.steps <= recipe.critic.pretrain_steps:
        display.warn("every step goes to the critic alone: give more --steps, or pretrain the critic for fewer")
    if options.group_size < recipe.advantages.smallest_group:
        raise UserError(
            f"--group-size {options.group_size} is too small: this algorithm compares a prompt's completions "
            f"with each other, and needs a group size of {recipe.advantages.smallest_group} or more"
        )
    if options.routing_replay and not getattr(inputs.model.architecture, "experts", 0):
        raise UserError("--routing-replay needs a mixture of experts, such as tiny-moe, and this model is dense")
    if options.temperature == 0:
        raise UserError("--temperature 0 is greedy, and training needs samples that differ")
    if options.prompts_per_step % options.minibatches:
        raise UserError(
            f"--minibatches {options.minibatches} must divide --prompts-per-step {options.prompts_per_step}"
        )
    if options.warm_start_steps and task.demonstrate is None:
        raise UserError("--warm-start-steps needs demonstrations: an `answer` in every row, or a task that has them")
    has_more_turns = (options.max_turns or 0) > task.defaults.get("max_turns", math.inf)
    if has_more_turns and "max_new_tokens" not in inputs.given:
        display.warn("--max-new-tokens bounds the whole episode, so raise it with --max-turns")
    check_model_options(options, inputs)
