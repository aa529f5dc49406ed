"""Build the Learner of online RL from its options, a recipe and a task."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax

from rlx.config.schema import with_defaults
from rlx.errors import UserError
from rlx.models.architecture import Architecture
from rlx.models.network import Network
from rlx.models.source import ModelSource
from rlx.online.advice import build_advice
from rlx.online.curriculum import Curriculum, PromptHistory, Tally, choose_prompts
from rlx.online.learner import OnlineLearner
from rlx.online.options import RATES, OnlineOptions, check_online_options
from rlx.online.part_checks import check_shapes
from rlx.online.preview import preview_problem
from rlx.online.recipe import Recipe
from rlx.online.step import Step
from rlx.online.update import Settings, Updater
from rlx.parallel import devices
from rlx.parallel.memory import MemoryNeeds, device_bytes, tree_bytes
from rlx.rewards.options import build_composition
from rlx.rollout.evaluation import build_evaluator
from rlx.rollout.problem import ModelInputs, build_problem
from rlx.supervised.demonstrations import build_demonstrations
from rlx.supervised.warm_start import build_warm_start, first_weights
from rlx.training.memory import BatchShape, microbatches_to_fit, training_needs, working_bytes
from rlx.training.method import Setup, tree_layout
from rlx.training.options import with_batch_defaults, with_model_defaults, with_sharding


def build_online(
    options: OnlineOptions,
    recipe: Recipe,
    inputs: ModelInputs,
    teacher: ModelSource | None,
    curriculum: Curriculum | None,
) -> Setup:
    model, shared = inputs.model, inputs.shared
    options = with_model_defaults(options, model, RATES)
    check_online_options(options, recipe, inputs)
    problem = build_problem(options, inputs)
    rewards, new_tokens = problem.grader.rewards, problem.generation.decoding.max_new_tokens
    options = with_defaults(
        options,
        max_new_tokens=new_tokens,
        correct_reward=rewards.correct_name,
        reward_weights=[1.0] * len(rewards.names),
    )
    groups = options.prompts_per_step // options.minibatches
    shape = BatchShape(problem.train.longest, new_tokens, groups, options.group_size, problem.train.mean_length)
    options = with_batch_defaults(options, model, shape, _min_blocks(options))

    network = options.network(model)
    updater = Updater(network, options.epochs, options.minibatches, options.microbatches, options.staleness)
    updater = dataclasses.replace(updater, replays_routing=options.routing_replay)
    if teacher is not None:
        updater = _with_teacher(updater, teacher, model, shape._replace(groups=options.prompts_per_step))
    decoding = problem.generation.decoding.replace(
        temperature=options.temperature, top_p=options.nucleus, group_size=options.group_size
    )
    optimizer, composition = options.build_optimizer(inputs.optimizer), build_composition(options, rewards)
    correction = options.build_correction()
    learner = OnlineLearner(
        seeds=[options.seed],
        settings=[Settings(recipe.replace(defaults=None), optimizer, decoding, composition, options.steps, correction)],
        first_weights=[],
        step=shared.once(Step, updater, problem.grader),
        evaluator=shared.once(
            build_evaluator, network, problem.grader, problem.held_out, options.eval_samples, new_tokens
        ),
        prompts=problem.train,
        prompts_per_step=options.prompts_per_step,
        advice=build_advice(options, recipe, inputs),
        curriculum=curriculum,
        read_teacher=teacher.read_params if teacher else None,
    )
    memory = functools.partial(_memory_needs, options, shape)
    learner = with_sharding(learner, options, model, memory)
    warm_start = build_warm_start(options, build_demonstrations(problem, shared), inputs, learner.shards_weights)
    learner.first_weights = [functools.partial(first_weights, model, network, warm_start, options.seed)]
    alike = (learner.step, learner.evaluator, learner.prompts_per_step, id(curriculum), id(teacher))
    program = (*alike, learner.shards_weights, tree_layout(learner.settings))
    if not all(part.is_built_in for part in recipe.parts):  # Those are tested, and would only start later for it.
        shared.by_key(str(program), functools.partial(check_shapes, learner))

    def preview() -> Iterable[Any]:
        if curriculum is not None:  # So that a dry run meets its faults.
            choose_prompts(curriculum, PromptHistory(0, problem.train.rows, *Tally.empty(len(problem.train))), 0, 1)
        return preview_problem(problem, options)

    return Setup(learner, options, problem.data, program, memory, preview, problem.record)


def _with_teacher(updater: Updater, teacher: ModelSource, student: ModelSource, shape: BatchShape) -> Updater:
    """Check that the teacher can score the student's tokens, and plan its pass over a whole rollout."""
    if teacher.read_params is None:
        raise UserError("the --teacher has random weights: give a run, a model folder or a Hugging Face id")
    if not teacher.tokenizer.has_same_tokens(student.tokenizer):
        sizes = f"{teacher.tokenizer.size:,} tokens against {student.tokenizer.size:,}"
        raise UserError(
            f"the --teacher has another vocabulary than the --model ({sizes}), so it cannot score its tokens"
        )
    if (needed := shape.prompt_tokens + shape.new_tokens) > (context := teacher.architecture.context):
        raise UserError(
            f"the --teacher reads {context} tokens, and this run has up to {needed}: lower --max-new-tokens"
        )
    is_transformer = isinstance(teacher.architecture, Architecture)
    network = Network(teacher.architecture, teacher.dtype(updater.network.dtype if is_transformer else None))
    return dataclasses.replace(updater, teacher=network, teacher_microbatches=microbatches_to_fit(network, shape))


def _memory_needs(options: OnlineOptions, shape: BatchShape, learner: OnlineLearner, count: int) -> MemoryNeeds:
    network, weights = learner.step.updater.network, learner.weight_shapes
    # A GPU's cache holds a prompt once for each row.
    prompt_tokens = shape.prompt_tokens * (shape.group_size if jax.default_backend() == "gpu" else 1)
    one_group = network.architecture.cache_bytes(prompt_tokens, shape.new_tokens, shape.group_size)
    in_training, halved = math.ceil(options.prompts_per_step / count) * one_group, 1 + (network.dtype != "float32")
    # A cache is copied as it grows, and the decoder copies whole layers out of their stack.
    caches = 2 * max(in_training, learner.evaluator.cache_bytes // count)
    layers = 0 if learner.shards_weights and count > 1 else tree_bytes((weights.base or weights.params).get("blocks"))
    sampling = (caches + layers) // halved + working_bytes(network, weights, count)
    needs = training_needs(learner, network, shape, options.microbatches, count)._replace(sampling=sampling)
    # Two later rollouts are underway during an update, each with its own copy of the weights.
    copy = device_bytes(weights.params, count)
    ahead = 2 * (copy + in_training // halved) if options.staleness else 0
    old = copy if "vocabulary" in learner.settings[0].recipe.needs else 0
    return needs._replace(weights=needs.weights + ahead + old)


def _min_blocks(options: OnlineOptions) -> int:
    """Choose two blocks where a second costs little: a lone one is computed whole, with its padding and tied groups.

    An adapter's gradients are quick to add up, and a rollout's only update needs no forward pass before them.
    """
    halves = options.epochs == options.minibatches == 1 and options.prompts_per_step % 2 == 0
    return 2 if options.lora_rank and halves and jax.default_backend() == "cpu" and devices.count() == 1 else 1
