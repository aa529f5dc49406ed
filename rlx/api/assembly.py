"""A warm start and a Learner, from TrainOptions with every default filled in, which their types cannot say."""

import functools
from typing import Any

import optax

from rlx.api import rewarding, user_code
from rlx.api.generation import decoding_of
from rlx.api.material import Material
from rlx.api.microbatches import microbatches_to_fit
from rlx.api.options import ModelOptions
from rlx.api.sharing import Shared
from rlx.api.sources import lora_of
from rlx.errors import UserError
from rlx.models.network import Network
from rlx.models.source import ModelSource
from rlx.online.evaluation import evaluator_of
from rlx.online.learner import OnlineLearner
from rlx.online.recipe import Recipe
from rlx.online.step import Step
from rlx.online.update import Settings, Updater
from rlx.run.console import Display
from rlx.supervised.demonstrations import Demonstrations
from rlx.supervised.fitting import Fitter
from rlx.supervised.warm_start import BATCH_ROWS, WarmStart, first_weights
from rlx.tasks.task import Task
from rlx.training.optimizer import Optimizer


def network_of(options: Any, model: ModelSource) -> Network:
    return Network(model.architecture, options.dtype, options.gradient_checkpointing, lora_of(dict(options)))


def demonstrations_of(task: Task, made: Material, shared: Shared) -> Demonstrations:
    model, new_tokens = made.generation.model, made.generation.decoding.max_new_tokens
    return shared.once(Demonstrations, model, made.train, task.demonstrate, new_tokens, made.grader.dialogue)


def warm_start_of(options: Any, model: ModelSource, examples: Any, shared: Shared, display: Display) -> WarmStart:
    # An adapter needs a model to adapt, so random weights are first trained whole.
    lora = lora_of(dict(options)) if model.read_params else None
    network = Network(model.architecture, options.dtype, options.gradient_checkpointing, lora)
    of_prompt, of_answer = examples.longest
    fitter = shared.once(Fitter, network, microbatches_to_fit(network, of_prompt, of_answer, BATCH_ROWS, 1))
    if isinstance(examples, Demonstrations) and (share := examples.share_cut_short(BATCH_ROWS)):
        of_turn = " or --max-turn-tokens" if examples.dialogue else ""
        display.warn(f"about {share:.0%} of the demonstrations are longer than --max-new-tokens{of_turn}")
    return shared.once(WarmStart, fitter, examples, options.warm_start_steps, options.warm_start_lr)


def learner_of(
    options: Any, recipe: Recipe, made: Material, warm_start: WarmStart | None, shared: Shared
) -> OnlineLearner:
    model = made.generation.model
    network = network_of(options, model)
    updater = Updater(network, options.epochs, options.minibatches, options.microbatches)
    decoding = decoding_of(options, options.max_new_tokens, options.group_size)
    composition = rewarding.composition_of(options, made.grader.rewards)

    return OnlineLearner(
        seeds=[options.seed],
        settings=[Settings(recipe.replace(defaults=None), optimizer_of(options), decoding, composition, options.steps)],
        first_weights=[functools.partial(first_weights, model, network, warm_start, options.seed)],
        step=shared.once(Step, updater, made.grader),
        evaluator=shared.once(
            evaluator_of,
            network,
            made.grader,
            made.diversity,
            made.held_out,
            options.eval_samples,
            options.max_new_tokens,
        ),
        prompts=made.train,
        prompts_per_step=options.prompts_per_step,
    )


def optimizer_of(options: ModelOptions) -> Optimizer:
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
