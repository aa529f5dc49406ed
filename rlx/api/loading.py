"""`rlx.load`: a model to sample from and to evaluate."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rlx.api import layering, memory, parsing, problem, reward_runs, rewarding
from rlx.api.control_runs import ControlRun
from rlx.api.data_tasks import data_task, eval_sets, rows_of
from rlx.api.generation import Generation
from rlx.api.layering import Values
from rlx.api.options import OF_DATA, EvalOptions, FitOptions, Options, RewardOptions, SampleOptions
from rlx.api.pair_evaluation import evaluate_pairs
from rlx.api.sampling import Sample, Sampler
from rlx.api.sources import is_control_run, open_model, options_of_run
from rlx.errors import UserError
from rlx.models.base import Prompts, Sequences
from rlx.models.logprobs import hidden_states, tempered_logits
from rlx.models.network import Network, Params
from rlx.models.source import ModelSource
from rlx.online.evaluation import evaluator_of
from rlx.parallel import devices
from rlx.preference.dpo import DPO
from rlx.preference.learned_reward import LearnedReward
from rlx.rewards.built_in import numeric_match
from rlx.rewards.components import Rewards
from rlx.rewards.keywords import TrainerState
from rlx.run.console import Display
from rlx.run.learner import as_reported
from rlx.supervised.batches import widest_encoder
from rlx.supervised.scoring import grouped, of_each_answer, outputs_of
from rlx.tasks.comparisons import has_comparisons
from rlx.tasks.task import Row, Task

_SAMPLES = 8


def load(model: str | os.PathLike[str], checkpoint: int | str | None = None) -> Any:
    """Opens a built-in size, a Hugging Face id, a model folder or a run folder, as a Model or a ControlRun.

    For a run, `checkpoint` is "last" (the default), "best" or a step.
    """
    name = os.fspath(model)
    return ControlRun(name, checkpoint) if is_control_run(name) else Model(name, checkpoint)


class Model:
    """Made by `rlx.load`. A run's model has the run's prompt format, decoding options and task as defaults."""

    def __init__(self, name: str, checkpoint: int | str | None) -> None:
        devices.use_compilation_cache()
        self._name, self._checkpoint, self._source = name, checkpoint, open_model(name, checkpoint)
        self._run = {key: x for key, x in options_of_run(name).items() if key != "dtype"}  # That is the machine's.

    @property
    def source(self) -> ModelSource:
        """The model as a run starts from it. Its `read_params` copies the present weights to the host."""
        return dataclasses.replace(self._source, read_params=lambda: devices.member(self._params, 0))

    @property
    def run_options(self) -> dict[str, Any]:
        """The options of the run that the model was loaded from, which are its defaults. Otherwise empty."""
        return dict(self._run)

    def sample(self, prompt: str | list[dict[str, Any]], **options: Any) -> Sample:
        """One completion of a text or a list of chat messages. Takes the options of `rlx sample`."""
        parsing.require_known(options, SampleOptions)
        parsed = parsing.parse(SampleOptions, layering.override({"chat": False, **self._run}, options))
        generation, row = Generation.resolve(parsed, self._source), {"prompt": prompt, "question": prompt}
        rewards = _choosing_reward(parsed, options, self._run, row)
        prompts = generation.prompts([row], None, "given", Display(quiet=True))
        (group,) = Sampler(generation, self._params).groups(prompts, parsed.best_of, parsed.seed)
        if rewards is None:
            return group[0]
        drawn = ([x.completion for x in group], [x.token_ids for x in group])
        scores = rewards.score([row] * len(group), ["the prompt"] * len(group), *drawn)[:, rewards.correct_index]
        return group[np.nan_to_num(scores, nan=-np.inf).argmax()]

    def logprobs(self, prompts: Sequence[Any], completions: Sequence[str]) -> np.ndarray:
        """The log-probability of each completion and then the end token, after the prompt at the same index."""
        options = parsing.parse(FitOptions, self._run)
        encoder = widest_encoder(options, self._source, always_opens=False)
        examples = grouped([{"prompt": prompt} for prompt in prompts], completions, encoder)
        params = jax.tree.map(lambda x: x[0], self._params)
        found = outputs_of(DPO(), Network(self._source.architecture), params, encoder, examples)
        return of_each_answer(found["logps"], examples)

    def reward(self, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
        """A reward model's centred score of each completion. This is a reward function in TRL's convention."""
        return self._reward(prompts, completions, **columns)

    def evaluate(self, *, quiet: bool = False, **options: Any) -> dict[str, Any]:
        """Results on every row of `data`, or on a task's held-out prompts. Takes the options of `rlx eval`."""
        given = layering.override({}, options)
        if "data" in given and "eval_split" in given:
            raise UserError("--data scores every row of that file, so --eval-split has nothing to choose")
        if "hindsight_template" in given:
            raise UserError("--hindsight-template is for training: an evaluation has no hindsight")
        if self._is_scored_on_pairs(given):
            with Display(quiet) as display:
                return as_reported(evaluate_pairs(self._name, self._checkpoint, self._run, given, display))
        values = layering.inherit(self._run, given)
        spec = problem.task_spec(values)
        of_task = problem.task_keywords(spec, EvalOptions.model_fields)
        parsing.require_known(given, EvalOptions, of_task)
        task, sets = _task_and_sets(values, given, of_task, Display(quiet))
        parsed = parsing.parse(EvalOptions, {**task.defaults, **values})
        samples = parsed.samples or max(_SAMPLES, parsed.best_of or 0)
        if samples < (parsed.best_of or 0):
            raise UserError(f"--best-of {parsed.best_of} needs at least that many --samples")

        generation = Generation.resolve(parsed, self._source)
        grader = generation.grader(parsed, task)
        network = Network(self._source.architecture, generation.dtype)
        with Display(quiet) as display:
            prompts = {}
            for name, (source, rows) in sets.items():
                problem.check_rows(grader, rows, source, display)
                prompts[name] = generation.prompts(rows, parsed.max_prompt_tokens, name or "evaluation", display)
            diversity, new_tokens = problem.diversity_of(parsed, task, grader), generation.decoding.max_new_tokens
            evaluator = evaluator_of(network, grader, diversity, prompts, samples, new_tokens, parsed.best_of)
            decoding = devices.stack_members([generation.decoding])
            with memory.explaining(memory.IN_SAMPLING):
                (evaluation,) = evaluator(self._params, decoding, [parsed.seed], {0: TrainerState()}, display.progress)
        return as_reported(evaluation.results) | {"too_long": sum(each.skipped for each in prompts.values())}

    def logits(self, token_ids: list[int]) -> np.ndarray:
        """Float32 logits `[len(token_ids), vocabulary]`. Row t is for the token that follows token t."""
        architecture = self._source.architecture
        if not 0 < len(token_ids) <= architecture.context or not all(
            0 <= t < architecture.vocab_size for t in token_ids
        ):
            raise UserError(f"give 1 to {architecture.context} token ids, each below {architecture.vocab_size}")

        def forward(params: Params, first: Prompts, rest: jax.Array) -> jax.Array:
            model = Network(architecture).bind(params)
            return tempered_logits(
                hidden_states(model, Sequences(first, rest, rest >= 0))[0, 0], model.output_matrix(), 1.0
            )

        inputs = (Prompts.pad([token_ids[:1]], 1), np.array([[[*token_ids[1:], 0]]]))
        return devices.member(devices.compile_step(forward)(self._params, *devices.stack_members([inputs])), 0)

    def _is_scored_on_pairs(self, given: Values) -> bool:
        if reward_runs.is_reward_model(self._name):
            return True
        source = given.get("data", self._run.get("data"))
        is_sampled = "task_pairs" not in self._run or not source or given.keys() & {"reward", "task"}
        return not is_sampled and ("data" not in given or has_comparisons(os.fspath(given["data"])))

    @functools.cached_property
    def _reward(self) -> LearnedReward:
        if not self._run:
            raise UserError(f"{self._name} is not the run folder of a reward model")
        return reward_runs.open_reward(self._name, self._checkpoint)

    @functools.cached_property
    def _params(self) -> Params:
        reward_runs.refuse_reward_model(self._name)
        return devices.place(devices.stack_members([self._source.params(seed=0)]))


def _choosing_reward(options: SampleOptions, given: Values, run: Values, row: Row) -> Rewards | None:
    """The rewards of best-of-n: those that are given, else the run's."""
    if options.best_of == 1:
        if unused := [name for name in RewardOptions.model_fields if given.get(name) is not None]:
            raise UserError(f"{parsing.flag(unused[0])} chooses among several samples: give --best-of")
        return None
    chosen = parsing.parse(RewardOptions, layering.inherit(run, given))
    task = Task([], [])
    if spec := run.get("task"):
        task = problem.make_task(spec, parsing.parse(problem.task_keywords(spec, ()), run))
    if not (chosen.reward or task.rewards):
        raise UserError("--best-of needs a --reward to choose by")
    rewards = rewarding.rewards_of(chosen, task)
    rewards.require_columns([*row], "a prompt alone")
    return rewards


def _task_and_sets(
    values: Values, given: Values, of_task: type[Options], display: Display
) -> tuple[Task, dict[str, tuple[str, Sequence[Row]]]]:
    """The sets to score, by name, each with its source: the data that was `given`, or what the run held out."""
    options = parsing.parse(EvalOptions, values)
    if options.data is None and (unused := [name for name in OF_DATA if name in given]):
        raise UserError(f"{parsing.flag(unused[0])} goes with --data: a task has prompts of its own")
    of_run = values.get("test_data" if options.eval_split == "test" else "eval_data")
    if sources := {"": str(options.data)} if "data" in given else eval_sets(of_run):
        sets = {name: (source, rows_of(source, options, display)) for name, source in sources.items()}
        return Task([], [], [numeric_match]), sets
    if options.data is None:
        task = problem.make_task(problem.task_spec(values), parsing.parse(of_task, values))
    else:
        task = data_task(options.data, None, None, options, display)
    return task, {"": (options.data or "the task", problem.evaluation_rows(task, options.eval_split))}
