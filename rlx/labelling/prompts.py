"""What `rlx label` and `rlx revise` share: a model, and the training prompts that it writes answers to."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rlx.api import layers, prompt_records
from rlx.api.catalog import task_from, task_schema, task_spec, task_with_rewards_only
from rlx.api.policy import Policy
from rlx.api.provenance import absolute
from rlx.config.schema import Options, Size, Text, Values, flag, parse, require_known
from rlx.data.held_out import row_keys, select_by_key
from rlx.data.overlap import example_keys, without_prompts
from rlx.data.rows import Row, hash_rows, prompt_key
from rlx.data.sources import ColumnOptions, load_rows, refuse_data_options
from rlx.errors import UserError
from rlx.generation.options import Generation, GenerationOptions
from rlx.io.console import Display
from rlx.parallel import devices
from rlx.rewards.built_in import answer_match
from rlx.runs.saved import find_run, open_model, run_options
from rlx.supervised.examples import read_examples
from rlx.supervised.options import fit_schema
from rlx.tasks.task import Task


class WritingOptions(ColumnOptions, GenerationOptions):
    task: Any = None
    """A built-in task or FILE.py:NAME, whose training prompts are answered. Default: a run's own task or data."""
    data: Text | None = None
    """A file of prompts to answer in place of a task's. Those that a run held out are left out."""
    prompts: Size | None = None
    """How many prompts to answer, in a random order. They repeat if there are too few. Default: each once."""
    max_prompt_tokens: Size | None = None
    """Prompts with more tokens than this are left out, and counted. Default: what the model's context leaves."""


class Writer(Policy):
    """A policy with its name and its run's options. Unlike a `Model`, it reads no weights until it writes."""

    def __init__(self, name: str, checkpoint: int | str | None = None) -> None:
        devices.use_compilation_cache()
        step = run.require_policy().step(checkpoint) if (run := find_run(name)) else None
        super().__init__(open_model(name, step if run else checkpoint))
        self.name, self.run, self.identity = name, run_options(name), [absolute(name), step]


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The prompts that a model is to answer, and how it samples the answers."""

    writer: Writer
    options: Any
    task: Task
    generation: Generation
    rows: Sequence[Row]  # In the order in which they are answered.
    settings: dict[str, Any]  # All that the answers follow from.


def task_schema_for(run: Values, given: Values, schema: type[Options]) -> type[Options]:
    return task_schema(task_spec(layers.override(run, given)), schema.model_fields)


def assign_prompts(writer: Writer, given: Values, schema: type[WritingOptions], display: Display) -> Assignment:
    """Choose the prompts. Of a run's options, only its task or data, format, decoding and code limits carry over."""
    task_options = task_schema_for(writer.run, given, schema)
    require_known(given, schema, task_options)
    inherited = layers.inherit(writer.run, given)
    carried = {*WritingOptions.model_fields, *task_options.model_fields, "code_seconds", "code_megabytes"} - {"dtype"}
    values = {name: x for name, x in inherited.items() if name in carried or name in given}
    refuse_data_options(values)
    task = task_from(values) if task_spec(values) else _task_from_data(parse(schema, values), writer, display)
    if task.environment is not None or (inherited.get("environment_factory") and not given.keys() & {"data", "task"}):
        raise UserError("this works on single answers, and the task has an environment")
    options = parse(schema, {**task.defaults, **values})
    generation = Generation.resolve(options, writer.source)
    usable = generation.prompts(task.train, options.max_prompt_tokens, "training", display)
    rows = [usable.rows[index] for index in usable.draw(options.seed, 0, options.prompts or len(usable))]
    named = (name for name in GenerationOptions.model_fields if name != "dtype")
    settings = {"MODEL": writer.identity, **{flag(name): getattr(options, name) for name in named}}
    settings["set of prompts"] = hash_rows(usable.rows)
    return Assignment(writer, options, task, generation, rows, settings)


def rewards_for(rows: Sequence[Row]) -> list[Any]:
    return [answer_match] if all(row.get("answer") is not None for row in rows) else []


def _task_from_data(options: WritingOptions, writer: Writer, display: Display) -> Task:
    """Keep the rewards of a run, and leave out the prompts that it held out."""
    source, run = str(options.data), writer.run
    is_own = bool(run.get("data")) and absolute(source) == absolute(run["data"])
    if is_own and (schema := fit_schema(run)):
        examples = read_examples(source, parse(schema, run), display)
        rows, keys = [example.row for example in examples], example_keys(examples)
    else:
        rows = list(load_rows(source, options, display))
        keys = row_keys(rows)
    if is_own:
        rows = select_by_key(rows, keys, prompt_records.run_record(writer.name).trained)
    else:
        held_out = prompt_records.known_record(writer.name, display).inherited.held_out
        rows = list(without_prompts(rows, row_keys, held_out, "prompts, which the run held out", display))
    distinct = list({prompt_key(row): row for row in rows if row["prompt"]}.values())
    if not distinct:
        raise UserError(f"{source} has no prompts to answer: give --data or --task")
    uses_task_rewards = layers.uses_task_rewards(run) and getattr(options, "labeller", "") is None
    rewards = task_with_rewards_only(run).rewards if uses_task_rewards else run.get("reward")
    return Task(distinct, [], rewards or rewards_for(distinct))
