"""`rlx eval` of a language model: its completions graded, or its accuracy on comparisons."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from rlx.api import layers, provenance
from rlx.api.catalog import call_factory, task_from, task_schema, task_spec, task_with_rewards_only
from rlx.api.eval_table import write_table
from rlx.api.policy import Policy
from rlx.api.prompt_records import run_record
from rlx.api.rewards import build_rewards
from rlx.api.setup import algorithm_factory, set_up
from rlx.api.tools import with_tools
from rlx.config.code_hash import is_unchanged
from rlx.config.schema import Size, Values, flag, keyword_schema, merged, parse, require_known, with_defaults
from rlx.data.held_out import Past, row_keys
from rlx.data.overlap import GetKeys, count_trained_on, example_keys, own_rows, without_prompts
from rlx.data.rows import Row
from rlx.data.sources import eval_sets, refuse_data_options
from rlx.errors import UserError
from rlx.generation.options import Generation
from rlx.io.console import TRAINED_ON, Display
from rlx.models.network import Network, Params, mark_sharded
from rlx.models.source import ModelSource
from rlx.online.advice import advice_on
from rlx.parallel import devices
from rlx.parallel.memory import IN_SAMPLING, explaining_out_of_memory
from rlx.rewards.built_in import answer_match
from rlx.rewards.keywords import TrainerState
from rlx.rewards.options import CompositionOptions, build_composition
from rlx.rollout.evaluation import build_evaluator
from rlx.rollout.grading import Grader
from rlx.rollout.problem import ScoringOptions, build_grader, build_prompts, check_task_rows
from rlx.runs.record import NOTHING_SCORED, Evaluation, as_reported
from rlx.runs.saved import SavedRun
from rlx.runs.stored import changed_files
from rlx.supervised.batches import build_encoder
from rlx.supervised.evaluation import HeldOut
from rlx.supervised.examples import read_examples, tokenised
from rlx.supervised.fitting import Fitter
from rlx.supervised.objective import Objective
from rlx.supervised.options import PreferenceOptions
from rlx.tasks.load import evaluation_sets, problem_keys, row_loader
from rlx.tasks.task import Task

_SAMPLES = 8

_PAIR_OPTIONS = ("data", "prompt_column", "max_new_tokens", "max_prompt_tokens", "eval_split", "dtype")


class EvalOptions(ScoringOptions):
    samples: Size | None = None
    """The completions sampled for each prompt, besides a greedy one. Default: 8, or --best-of if that is more."""
    best_of: Size | None = None
    """Also score the best of this many by --correct-reward, and of each power of two below it."""


@dataclasses.dataclass(frozen=True)
class EvalRequest:
    """What to evaluate on: the options that were `given`, over those `saved` by the `run` that the model came from."""

    run: SavedRun | None
    saved: Values
    given: Values
    past: Past
    display: Display
    out: epath.PathLike | None = None

    @property
    def is_on_own_data(self) -> bool:
        return bool(self.saved.get("data")) and not self.given.keys() & {"data", "task"}

    def sets(self, values: Values, read: Callable[[str], Any], get_keys: GetKeys) -> dict[str, tuple[str, Any]]:
        """Read by name the file that was given, or the rows that the run held out. Each comes with its source."""
        if not (self.run and self.is_on_own_data):
            return {"": (str(values["data"]), read(str(values["data"])))}
        is_test, record = values.get("eval_split") == "test", run_record(self.run.folder.path)
        if is_test and not values.get("test_data"):
            raise UserError("there are no test prompts: give --test-data with --data")
        sources = {"": values["test_data"]} if is_test else eval_sets(values.get("eval_data")) or {"": values["data"]}
        own = record.test if is_test else record.held_out
        return {name: (at, own_rows(rows := read(at), get_keys(rows), own, at)) for name, at in sources.items()}

    def reported(self, evaluation: Evaluation, keys: Sequence[int], too_long: int) -> dict[str, Any]:
        write_table(self.out, evaluation.samples)
        seen = count_trained_on(keys, self.past.trained, self.display)
        return as_reported(evaluation.results | ({TRAINED_ON: seen} if seen else {}) | {"too_long": too_long})


def evaluate_samples(policy: Policy, request: EvalRequest) -> dict[str, Any]:
    """Sample completions of a task's held-out prompts or of a file's, and grade them."""
    run, given, display = request.saved, request.given, request.display
    values = layers.inherit(run, given)
    require_known(given, EvalOptions, task_schema(task_spec(values), EvalOptions.model_fields))
    refuse_data_options({**given, "data": values.get("data")})
    task, sets = _task_and_sets(values, request)
    if "data" in given and "reward" not in given and layers.uses_task_rewards(run):
        rewards = {name: x for name, x in run.items() if name in CompositionOptions.model_fields}
        task, values = with_tools(task_with_rewards_only(run), values), merged(rewards, values)
    parsed = parse(EvalOptions, {**task.defaults, **values})
    samples = parsed.samples or max(_SAMPLES, parsed.best_of or 0)
    if samples < (parsed.best_of or 0):
        raise UserError(f"--best-of {parsed.best_of} needs at least that many --samples")

    generation = Generation.resolve(parsed, policy.source)
    grader = build_grader(parsed, generation, task, build_rewards(parsed, task))
    network = Network(policy.source.architecture, generation.dtype)
    if request.run and not given.keys() & {"reward", "task"}:
        is_loaded = "data" not in given or layers.uses_task_rewards(run)
        used = {"task": run.get("task") if is_loaded else None, "reward": parsed.reward or ()}
        used |= {name: run.get(name) for name in ("tools", "environment_factory") if name not in given}
        _warn_of_changes(request.run, used, task, grader, display)
    prompts = {}
    for set_name, (source, rows) in sets.items():
        check_task_rows(grader, rows, source, display, is_stored=request.is_on_own_data and "reward" not in given)
        kind = set_name or "evaluation"
        prompts[set_name] = build_prompts(generation, grader, rows, parsed.max_prompt_tokens, kind, display)
    composed = parse(CompositionOptions, {**({} if "reward" in given else task.defaults), **values})
    composition = build_composition(composed, grader.rewards)
    sizes = (samples, generation.decoding.max_new_tokens, parsed.best_of)
    evaluator = build_evaluator(network, grader, prompts, *sizes, request.out is not None)
    params, decoding = policy.placed, devices.stack_members([generation.decoding])
    with explaining_out_of_memory(IN_SAMPLING):
        (evaluation,) = evaluator(
            params, decoding, [parsed.seed], {0: TrainerState()}, display.progress, None, [composition]
        )
    if all(evaluation.results[f"rewards/{reward}/unscored"] == 1 for reward in grader.rewards.names):
        raise UserError(NOTHING_SCORED)
    for warning in advice_on([evaluation.results], ties_matter=False):
        display.warn(warning)
    keys = [key for each in prompts.values() for key in problem_keys(task.environment, each.rows)]
    return request.reported(evaluation, keys, sum(each.skipped for each in prompts.values()))


def _task_and_sets(values: Values, request: EvalRequest) -> tuple[Task, dict[str, tuple[str, Sequence[Row]]]]:
    options, display = parse(EvalOptions, values), request.display
    if options.data:
        sets = request.sets(values, row_loader(options, display), row_keys)
        return with_tools(Task([], [], [answer_match]), values), sets
    task = with_tools(task_from(values), values)
    get_keys = functools.partial(problem_keys, task.environment)
    why = "rows, since the model was trained on them"
    return task, {
        name: ("the task", without_prompts(rows, get_keys, request.past.trained, why, display))
        for name, rows in evaluation_sets(task, options.eval_split).items()
    }


def _warn_of_changes(run: SavedRun, used: Values, task: Task, grader: Grader, display: Display) -> None:
    before = run.summary.get("user_code", {})
    for name, now in provenance.code_hashes(used, task, grader.rewards.names).items():
        if name in before and not is_unchanged(now, before[name]):
            display.warn(f"the {name} has changed since the run{changed_files(run.folder)}")


def evaluate_pairs(
    model: ModelSource, step: int, request: EvalRequest, changed: Params | None, shards: bool
) -> dict[str, Any]:
    """Score a preference run on comparisons. `changed` is a whole model's weights, in place of the checkpoint's."""
    run, given, display = request.run, request.given, request.display
    assert run is not None
    if unused := [name for name in given if name not in _PAIR_OPTIONS]:
        raise UserError(f"{flag(unused[0])} does not apply: {run} is scored on comparisons, not on samples")
    values = layers.override({**request.saved} | ({"prompt_column": None} if "data" in given else {}), given)
    options = with_defaults(parse(PreferenceOptions, values), dtype=model.dtype(), microbatches=1, prompts_per_step=1)
    factory = algorithm_factory(values["algorithm"])
    objective = call_factory(factory, parse(keyword_schema(factory, ()), values), Objective)
    if options.data:
        ((_, pairs),) = request.sets(values, lambda at: read_examples(at, options, display), example_keys).values()
        examples = tokenised(pairs, build_encoder(options, model, objective.scores_text), "evaluation", display)
    else:
        del values["model"]  # It is open already, and may have been an object that its name cannot find.
        setup = set_up(values["algorithm"], values, model, Display(silent=True), past=Past(request.past.trained))
        examples = setup.learner.held_out.examples
    network = options.network(model)
    held_out = HeldOut(Fitter(network, options.microbatches), examples, options.prompts_per_step)
    trained, base = run.weights(step, network, objective.head(model.architecture.width))

    def outputs(params: Params, base: Params | None) -> Any:
        base, params = mark_sharded((base, params)) if shards else (base, params)
        objectives, bases, weights = devices.place(devices.stack_members([(objective, base, params)]))
        return devices.member(held_out.outputs(objectives, bases, weights, display.progress), 0)

    reference = None
    if objective.needs_reference:
        reference = outputs(run.checkpoints.restore_frozen("reference", network.weight_shapes.params), base)[0]
    if changed is not None:  # Any adapter is merged into them already.
        trained, base = (jax.tree.map(np.zeros_like, trained), changed) if base else (trained | changed, base)
    evaluation = held_out.results(objective, outputs(trained, base), reference, lists_all=request.out is not None)
    return request.reported(evaluation, example_keys(examples.examples), examples.counts["too_long"])
