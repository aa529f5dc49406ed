"""From a training run's options to its Learner, checking everything before anything is written."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optax
from etils import epath

from rlx.api import defaults, parsing, problem, user_code
from rlx.api.catalog import ALGORITHMS, TASKS
from rlx.api.options import Options, TrainOptions
from rlx.api.problem import Generation, with_defaults
from rlx.errors import UserError
from rlx.models.architecture import SIZES
from rlx.models.network import Network
from rlx.models.source import ModelSource
from rlx.online.evaluation import Evaluator
from rlx.online.learner import OnlineLearner
from rlx.online.recipe import Recipe
from rlx.online.update import Settings, Updater
from rlx.run.console import Display
from rlx.run.optimizer import Optimizer
from rlx.supervised.warm_start import BATCH_ROWS, WarmStart
from rlx.tasks.data import data_task
from rlx.tasks.prompts import PromptSet
from rlx.tasks.task import Row, Task, in_fixed_shuffle, prompt_key

_ADAMW_OPTIONS = ("lr", "lr_schedule", "schedule_steps", "warmup_steps", "weight_decay")
_WARM_START_STEPS = 800


@dataclasses.dataclass(frozen=True)
class Setup:
    learner: OnlineLearner
    config: dict[str, Any]  # Every option, resolved, as config.yaml holds it.
    facts: dict[str, Any]  # What summary.json says of the data and the user's code.


def schemas(algorithm: Any, values: Mapping[str, Any]) -> tuple[type[Options], type[Options]]:
    """The options that the recipe and the task add to TrainOptions."""
    reserved = [*TrainOptions.model_fields, "algorithm", "config", "out", "resume", "quiet"]
    of_recipe = parsing.keywords_of(problem.factory(algorithm, "algorithm", ALGORITHMS, Recipe), reserved)
    return of_recipe, problem.task_keywords(problem.task_spec(values), [*reserved, *of_recipe.model_fields])


def set_up(algorithm: Any, values: Mapping[str, Any], model: ModelSource, display: Display) -> Setup:
    of_recipe, of_task = (parsing.parse(schema, values) for schema in schemas(algorithm, values))
    recipe = problem.make(problem.factory(algorithm, "algorithm", ALGORITHMS, Recipe), of_recipe, Recipe)
    options, spec = parsing.parse(TrainOptions, values), problem.task_spec(values)
    if options.data is None and options.eval_data is not None:
        raise UserError("--eval-data goes with --data: a task holds out prompts of its own")
    task = data_task(options.data, options.eval_data) if options.data else problem.make_task(spec, of_task)

    task_defaults = dict(task.defaults)
    parsing.require_known(task_defaults, TrainOptions)
    warm_start_steps = task_defaults.pop("warm_start_steps", _WARM_START_STEPS)
    if model.read_params is None and task.demonstrate and not options.data:
        task_defaults["warm_start_steps"] = warm_start_steps
    options = defaults.for_model(parsing.parse(TrainOptions, task_defaults | dict(values)), model)
    _check(options, values, recipe, task, display)

    generation = Generation.resolve(options, model)
    grader = generation.grader(options, task)
    grader.rewards.require_columns(list(task.train[0]), options.data or "the task")
    grader.rewards.require_columns(list(task.held_out[0]), options.eval_data or "the task")
    train = generation.prompts(task.train, options.max_prompt_tokens, "training", display)
    held_out = generation.prompts(
        _chosen(task.held_out, options, display), options.max_prompt_tokens, "held-out", display
    )
    new_tokens = generation.decoding.max_new_tokens
    assert options.prompts_per_step and options.eval_samples

    def to_fit(groups: int, group_size: int) -> tuple[int, bool]:
        sizes = (train.longest, new_tokens, groups, group_size)
        return defaults.to_fit_memory(model.architecture, *sizes, options.gradient_checkpointing)

    microbatches, recompute = to_fit(options.prompts_per_step // options.minibatches, options.group_size)
    options = with_defaults(
        options,
        max_new_tokens=new_tokens,
        chat=generation.form.chat,
        dtype=generation.dtype,
        reward=list(task.rewards),
        reward_weights=[1.0] * len(grader.rewards.names),
        correct_reward=grader.rewards.correct_name,
        microbatches=microbatches,
        gradient_checkpointing=recompute,
    )
    assert options.prompts_per_step and options.eval_samples and options.reward and options.reward_weights is not None
    if len(options.reward_weights) != len(options.reward):
        raise UserError(f"--reward-weights needs a weight for each of: {', '.join(grader.rewards.names)}")

    network, warm_start = Network(model.architecture, generation.dtype, recompute), None
    if options.warm_start_steps and options.warm_start_lr and task.demonstrate:
        sizes = (options.warm_start_steps, options.warm_start_lr, new_tokens, to_fit(BATCH_ROWS, 1)[0])
        warm_start = WarmStart(network, model.tokenizer, train, task.demonstrate, *sizes)
    decoding = generation.decoding.replace(group_size=options.group_size)
    learner = OnlineLearner(
        seeds=[options.seed],
        settings=[Settings(recipe, _optimizer(options), decoding, np.array(options.reward_weights, np.float32))],
        updater=Updater(network, options.epochs, options.minibatches, options.microbatches or 1),
        grader=grader,
        evaluator=Evaluator(network, grader, held_out, options.eval_samples, new_tokens),
        prompts=train,
        prompts_per_step=options.prompts_per_step,
        first_params=model.params,
        warm_start=warm_start,
    )

    rewards = problem.reward_names(task)
    code = {"algorithm": (algorithm, ALGORITHMS), "task": (spec, TASKS), "optimizer": (options.optimizer, {})}
    code = {name: found for name, found in code.items() if found[0] is not None}
    config = {"algorithm": None, **dict(of_recipe), "task": None, **dict(of_task), **dict(options)}
    config |= {name: user_code.recorded(*found) for name, found in code.items()}
    config |= {"reward": [user_code.recorded(reward, rewards) for reward in options.reward]}
    config |= {name: _absolute(config[name]) for name in ("model", "data", "eval_data")}
    if options.optimizer is not None:
        config = {name: value for name, value in config.items() if name not in _ADAMW_OPTIONS}
    code |= {f"reward {name}": (r, rewards) for name, r in zip(grader.rewards.names, options.reward, strict=True)}
    hashes = {name: digest for name, found in code.items() if (digest := user_code.code_hash(*found))}
    return Setup(learner, config, {"user_code": hashes, "data": _data_facts(train, held_out, display)})


def _check(options: TrainOptions, given: Mapping[str, Any], recipe: Recipe, task: Task, display: Display) -> None:
    if options.group_size < recipe.advantages.smallest_group:
        raise UserError(
            f"--group-size {options.group_size} is too small: this algorithm compares a prompt's completions "
            f"with each other, and needs a group size of {recipe.advantages.smallest_group} or more"
        )
    if options.temperature == 0:
        raise UserError("--temperature 0 is greedy, and training needs samples that differ")
    if (options.prompts_per_step or 0) % options.minibatches:
        raise UserError(
            f"--minibatches {options.minibatches} must divide --prompts-per-step {options.prompts_per_step}"
        )
    if options.warm_start_steps and task.demonstrate is None:
        raise UserError("--warm-start-steps needs demonstrations: an `answer` in every row, or a task that has them")
    if options.optimizer is not None and (unused := [name for name in _ADAMW_OPTIONS if name in given]):
        raise UserError(f"{parsing.flag(unused[0])} sets AdamW, which --optimizer replaces: set it on your optimizer")
    if options.warm_start_lr and not options.warm_start_steps:
        display.warn("--warm-start-lr does nothing without --warm-start-steps")
    if options.schedule_steps is not None and options.lr_schedule == "constant":
        display.warn("--schedule-steps does nothing unless --lr-schedule is linear or cosine")


def _optimizer(options: TrainOptions) -> Optimizer:
    custom = user_code.find(options.optimizer, "optimizer", {})
    if not isinstance(custom, optax.GradientTransformation | None):
        raise UserError(f"--optimizer must be an optax optimizer such as optax.lion(1e-4), not {custom!r:.60}")
    return Optimizer(
        lr=options.lr,
        warmup_steps=options.warmup_steps,
        schedule_steps=options.schedule_steps or 0,
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm or None,
        schedule=options.lr_schedule,
        custom=custom,
    )


def _chosen(rows: Sequence[Row], options: TrainOptions, display: Display) -> Sequence[Row]:
    """The held-out rows to score: the same ones for every seed."""
    prompts = in_fixed_shuffle({prompt_key(row) for row in rows})
    chosen = set(prompts[: options.eval_prompts])
    if len(chosen) < len(prompts):
        display.note(f"evaluating on {len(chosen)} of the {len(prompts)} held-out prompts (--eval-prompts)")
    return [row for row in rows if prompt_key(row) in chosen]


def _data_facts(train: PromptSet, held_out: PromptSet, display: Display) -> dict[str, Any]:
    trained_on = set(map(prompt_key, train.rows))
    seen = sum(prompt_key(row) in trained_on for row in held_out.rows)
    if seen:
        display.warn(f"{seen} of the {len(held_out)} evaluation prompts are training prompts too, so not held out")
    return {
        name: {"rows": len(prompts), "too_long": prompts.skipped, "hash": _hash(prompts.rows)}
        for name, prompts in (("train", train), ("held_out", held_out))
    } | {"held_out_in_train": seen}


def _hash(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(dict(row), sort_keys=True, default=_plain).encode())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _absolute(name: str | None) -> str | None:
    """A file's full path, so that config.yaml works from anywhere. Other names stay as they are."""
    return str(epath.Path(name).resolve()) if name and name not in SIZES and epath.Path(name).exists() else name
