"""Build the Learner of SFT, DPO or a reward model from its options and its examples."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlx.generation.decoding import Decoding
from rlx.io.console import printable
from rlx.models.network import Network, Weights
from rlx.parallel.memory import MemoryNeeds
from rlx.rollout.evaluation import build_evaluator, default_samples
from rlx.rollout.problem import ModelInputs, Problem
from rlx.runs.saved import find_run
from rlx.supervised.batches import ExampleSet
from rlx.supervised.demonstrations import build_demonstrations
from rlx.supervised.evaluation import HeldOut
from rlx.supervised.examples import ExampleSets, build_examples
from rlx.supervised.fitting import FitSettings, Fitter
from rlx.supervised.learner import FitLearner
from rlx.supervised.objective import Objective
from rlx.supervised.options import FitOptions, SftOptions, check_fit_options, fit_defaults
from rlx.supervised.warm_start import build_warm_start, first_weights
from rlx.training.learner import Report
from rlx.training.memory import BatchShape, training_needs
from rlx.training.method import Method, Setup, tree_layout
from rlx.training.options import with_batch_defaults, with_model_defaults, with_sharding


def build_supervised(options: FitOptions, objective: Objective, inputs: ModelInputs) -> Setup:
    model, shared = inputs.model, inputs.shared
    options = with_model_defaults(options, model, objective.rates)
    check_fit_options(options, inputs)
    sets, problem = build_examples(options, objective, inputs)
    if options.epochs or options.steps is None:
        steps = math.ceil((options.epochs or 1) * len(sets.train) / options.prompts_per_step)
        options = options.model_copy(update={"steps": steps, "epochs": None})
    prompt_tokens, new_tokens = sets.train.longest
    shape = BatchShape(prompt_tokens, new_tokens, options.prompts_per_step, sets.train.max_answers)
    options = with_batch_defaults(options, model, shape)

    network = options.network(model)
    fitter = shared.once(Fitter, network, options.microbatches)

    def initial_weights(report: Report) -> Weights:
        weights, parent = first_weights(model, network, warm_start, options.seed, report), find_run(options.model)
        if objective.scores_text and parent and parent.is_reward_model and not warm_start:  # It is trained further.
            head = parent.checkpoints.restore_params(
                parent.step(options.checkpoint), objective.head(model.architecture.width)
            )
            return weights._replace(params=weights.params | head)
        return weights

    learner = FitLearner(
        seeds=[options.seed],
        settings=[FitSettings(objective, options.build_optimizer(inputs.optimizer))],
        first_weights=[initial_weights],
        fitter=fitter,
        examples=sets.train,
        held_out=shared.once(HeldOut, fitter, sets.held_out, options.prompts_per_step),
        rows_per_step=options.prompts_per_step,
        sampler=shared.once(_evaluator, network, problem) if problem and not objective.scores_text else None,
    )

    def memory(learner: FitLearner, count: int) -> MemoryNeeds:
        return training_needs(learner, network, shape, options.microbatches, count)

    learner = with_sharding(learner, options, model, memory)
    demonstrations = build_demonstrations(problem, shared) if problem else sets.train
    warm_start = build_warm_start(options, demonstrations, inputs, learner.shards_weights)
    program = (fitter, learner.held_out, learner.sampler, learner.shards_weights, tree_layout(learner.settings))
    return Setup(learner, options, sets.data, program, memory, functools.partial(_preview, sets, options), sets.record)


def _evaluator(network: Network, problem: Problem) -> tuple[Any, Decoding]:
    """Make the evaluation that online RL would make of the same task."""
    decoding, samples = problem.generation.decoding, default_samples(problem.generation.model)
    return build_evaluator(network, problem.grader, problem.held_out, samples, decoding.max_new_tokens), decoding


def _preview(sets: ExampleSets, options: FitOptions) -> Iterator[str]:
    """Show in a dry run how many examples there are, and the first as the model reads it."""
    lines = [f"{len(each)} {kind} examples" for kind, each in (("training", sets.train), ("held-out", sets.held_out))]
    passes = options.steps * options.prompts_per_step / len(sets.train)
    yield "\n".join([*lines, f"{options.steps} steps of {options.prompts_per_step}: {passes:.3g} passes over them"])
    batch = sets.train.batch(np.arange(1), np.random.default_rng(0))
    tokenizer = sets.train.encoder.tokenizer if isinstance(sets.train, ExampleSet) else sets.train.model.tokenizer
    parts = {"the first prompt as the model reads it": batch.prompts.tokens[batch.prompts.mask]}
    answers = (tokens[mask] for tokens, mask in zip(batch.tokens[0], batch.mask[0], strict=True) if mask.any())
    for title, ids in (parts | {f"answer {number}": ids for number, ids in enumerate(answers, 1)}).items():
        yield printable(f"{title} ({len(ids)} tokens):\n{tokenizer.spell(ids.tolist())}")


SUPERVISED = Method(Objective, SftOptions, fit_defaults, build_supervised)
