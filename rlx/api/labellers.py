"""Build the labeller that the options name: a person, a reward, a user's function or a judge."""

import dataclasses
import inspect
from typing import Any

from rlx.api.catalog import find_optimizer
from rlx.api.rewards import build_rewards, reward_names
from rlx.config import user_code
from rlx.config.schema import flag, function_name, parse
from rlx.errors import UserError, suggestion
from rlx.preference.labellers.functions import ByFunction, ByReward, compares
from rlx.preference.labellers.judge import Judge
from rlx.preference.labellers.labels import BY_A_MODEL, Labeller, LabellerOptions
from rlx.preference.labellers.person import Person
from rlx.preference.labellers.principles import read_principles, require_fields
from rlx.preference.learned_reward import LearnedReward
from rlx.preference.refitting import Refit, RefitOptions, RefittingLearner
from rlx.rewards.built_in import WITH_ARGUMENT
from rlx.rewards.calling import Caller
from rlx.rewards.options import CallingOptions, RewardOptions
from rlx.rollout.grading import Grader
from rlx.rollout.problem import ModelInputs
from rlx.runs.saved import find_run, open_model, open_run, run_options
from rlx.supervised.fitting import Fitter
from rlx.supervised.options import PreferenceOptions
from rlx.tasks.task import Task
from rlx.training.method import Setup

PERSON = "person"


def build_labeller(
    options: LabellerOptions, task: Task, calling: RewardOptions | None = None, temperature: float | None = None
) -> Labeller:
    """Build a labeller, without reading any weights yet.

    `calling` has the time limit, retries and code options, and `temperature` softens a reward's labels.
    """
    calling, spec = calling or RewardOptions(), options.labeller
    labeller: Labeller
    if options.principles:
        labeller = _judge(spec, options.principles, options.judge_template)
    elif options.judge_template:
        raise UserError("--judge-template is for a judge: give a model as --labeller, and --principles")
    elif isinstance(spec, str) and spec == PERSON:
        labeller = Person()
    else:
        labeller = _from_function(_find(spec, task), task, calling, temperature)
    if temperature and not isinstance(labeller, ByReward):
        raise UserError("--label-temperature softens a reward's labels, and this labeller is no reward")
    return labeller


def _judge(name: Any, principles: str, template: str | None) -> Judge:
    if not isinstance(name, str) or name == PERSON or ".py:" in name:
        raise UserError("--principles are for a language model to judge by: give one as --labeller")
    if (run := find_run(name)) and run.is_reward_model:
        raise UserError(f"{name} is a reward model, which reads no principles: leave out --principles")
    written = read_principles(principles)
    template = template and require_fields(template, ("principle", "a", "b"), "--judge-template")
    model = open_model(name)
    chat = run_options(name).get("chat")
    chat = model.tokenizer.is_chat_model if chat is None else chat
    return Judge(model, chat, written, template, {"label_source": BY_A_MODEL, "labeller": name})


def _find(spec: Any, task: Task) -> Any:
    """Find the function that `spec` names, or return it as the name of a reward."""
    known = reward_names(task)
    if spec is None:
        if not task.rewards:
            raise UserError("there is no reward to label by: give a --labeller")
        return task.rewards[0]
    if not isinstance(spec, str) or spec in known or spec.partition(":")[0] in (*known, *WITH_ARGUMENT):
        return spec
    if ".py:" in spec or spec.startswith("python:"):
        return user_code.find(spec, "labeller", {})
    if (run := find_run(spec)) and run.is_reward_model:
        return spec
    raise UserError(
        f"unknown labeller {spec!r}{suggestion(spec, [PERSON, *known])}: give {PERSON}, a reward's name, "
        "a reward model's run, FILE.py:FUNC, or a language model with --principles"
    )


def _from_function(found: Any, task: Task, calling: RewardOptions, temperature: float | None) -> Labeller:
    """Make a labeller of a function or a reward. One that asks a model says so in its attribute `label_source`."""
    if compares(found) and not any(found is reward for reward in task.rewards):
        credit = {"label_source": str(getattr(found, "label_source", "function")), "labeller": function_name(found)}
        return ByFunction(found, credit, Caller(calling.reward_timeout, calling.reward_retries))
    if not isinstance(found, str) and not _is_reward(found):
        raise UserError(
            f"the labeller {function_name(found)} must be a function of (prompt, first, second), "
            "or a reward, which takes `completions`"
        )
    alone = calling.model_copy(update={"reward": [found], "correct_reward": None, "reward_range": []})
    rewards = build_rewards(alone, task)
    (function,) = rewards.functions
    source = BY_A_MODEL if isinstance(function, LearnedReward) else str(getattr(function, "label_source", "reward"))
    name = found if isinstance(found, str) else function_name(function)
    return ByReward(rewards, {"label_source": source, "labeller": name}, temperature)


def _is_reward(function: Any) -> bool:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values() if callable(function) else ()
    return any(x.name in ("completions", "completion_ids") or x.kind is x.VAR_KEYWORD for x in parameters)


def with_refitting(setup: Setup, inputs: ModelInputs) -> Setup:
    """Let the reward model of an online run go on learning, if --refit-every asks for it."""
    learner, values = setup.learner, dict(setup.options)
    options = parse(RefitOptions, values)
    if not options.refit_every:
        if unused := options.model_dump(exclude_defaults=True):
            raise UserError(f"{flag(next(iter(unused)))} goes with --refit-every")
        return setup
    calling = parse(CallingOptions, values)
    refit = inputs.shared.once(_build_refit, options, calling, values["reward"], learner.step.grader, inputs.task)
    fields = {field.name: getattr(learner, field.name) for field in dataclasses.fields(learner)}
    return dataclasses.replace(setup, learner=RefittingLearner(**fields, refit=refit), program=(setup.program, refit))


def _build_refit(options: RefitOptions, calling: CallingOptions, specs: list[Any], grader: Grader, task: Task) -> Refit:
    if grader.dialogue is not None:
        raise UserError("--refit-every compares single answers, and this task has an environment")
    given = zip(specs, grader.rewards.functions, strict=True)
    learned = [(spec, function) for spec, function in given if isinstance(function, LearnedReward)]
    if not learned:
        raise UserError("--refit-every needs the run folder of a reward model among the --reward")
    run, reward = learned[0]
    own = parse(PreferenceOptions, open_run(run).options)
    optimizer = own.build_optimizer(find_optimizer(own.optimizer)).replace(schedule="constant", warmup_steps=0)
    network = dataclasses.replace(reward.network, gradient_checkpointing=own.gradient_checkpointing)
    labeller = build_labeller(options, task, RewardOptions(**dict(calling)))
    counts = (options.refit_every, options.refit_pairs, options.refit_updates)
    return Refit(*counts, reward, labeller, Fitter(network, own.microbatches), optimizer, own.prompts_per_step)
