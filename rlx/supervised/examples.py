"""The examples of SFT, DPO or a reward model: a user's file, or a task's demonstrations."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx.config.schema import parse
from rlx.data import first_split
from rlx.data.answers import read_answers
from rlx.data.comparisons import read_comparisons
from rlx.data.examples import Example, example_groups, hash_examples, tool_names
from rlx.data.held_out import MAX_SCORED, Past, PromptRecord, split, text_key
from rlx.data.overlap import count_trained_on, example_keys, first_prompts, keep_apart
from rlx.data.rows import Columns, Row, prompt_key, row_location
from rlx.data.sources import ColumnOptions, HeldOutOptions, SourceOptions, eval_sets
from rlx.errors import UserError
from rlx.generation.options import FormatOptions
from rlx.io.console import Display
from rlx.models.chat import cleaned
from rlx.rewards.options import RewardOptions
from rlx.rollout.problem import ModelInputs, Problem, ProblemOptions, build_problem
from rlx.supervised.batches import Encoder, ExampleSet, build_encoder
from rlx.supervised.demonstrations import build_demonstrations
from rlx.supervised.objective import Objective
from rlx.supervised.options import FitOptions, PreferenceOptions
from rlx.tasks.task import Task

_HELD_OUT_PAIRS = 1024
# The options that the examples follow from, besides the model and the task.
_INPUTS = {*SourceOptions.model_fields, *HeldOutOptions.model_fields, *FormatOptions.model_fields}
_INPUTS |= {*ColumnOptions.model_fields, "max_new_tokens", "max_prompt_tokens"}
_INPUTS |= {"held_out_share", "skip_bad_rows", "task_pairs"}


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleSets:
    train: Any  # Each is an ExampleSet, or a task's Demonstrations.
    held_out: Any
    data: dict[str, Any]  # What summary.json says of them.
    record: PromptRecord


def read_examples(source: str, options: FitOptions, display: Display) -> list[Example]:
    if isinstance(options, PreferenceOptions):
        examples, notes = read_comparisons(source, options.prompt_column, options.skip_bad_rows)
    else:
        columns = Columns(options.prompt_column, getattr(options, "answer_column", None))
        examples, notes = read_answers(source, columns, options.skip_bad_rows)
    for note in notes:
        display.warn(note) if note.startswith("left out") else display.note(note)
    return examples


def build_examples(
    options: FitOptions, objective: Objective, inputs: ModelInputs
) -> tuple[ExampleSets, Problem | None]:
    """Tokenise the examples, once for all the runs that have the same. With a task, give its Problem too."""
    chosen = {name: value for name, value in options if name in _INPUTS and value is not None}

    def build() -> tuple[ExampleSets, Problem | None]:
        encoder = build_encoder(options, inputs.model, always_opens=objective.scores_text)
        if inputs.task is None:
            return _from_file(options, encoder, inputs.past, inputs.display), None
        problem = build_problem(parse(ProblemOptions, {**inputs.suited, **chosen}), inputs)
        first_set = next(iter(problem.held_out.values()))  # The model's own completions are scored on all.
        if isinstance(options, PreferenceOptions):
            sizes = ((problem.train, options.task_pairs or 0), (first_set, _HELD_OUT_PAIRS))
            train, held_out = (_judged_pairs(prompts.rows, count, problem.task, inputs) for prompts, count in sizes)
            return _tokenised_sets(train, held_out, problem.record, options, encoder, inputs.display), problem
        shown = build_demonstrations(problem, inputs.shared)
        unseen = dataclasses.replace(shown, prompts=first_set)
        return ExampleSets(shown, unseen, problem.data, problem.record), problem

    return inputs.shared.by_key((inputs.model, inputs.task, inputs.past, type(objective), chosen), build)


def _from_file(options: FitOptions, encoder: Encoder, past: Past, display: Display) -> ExampleSets:
    assert options.data is not None
    rows, sources = read_examples(options.data, options, display), [*eval_sets(options.eval_data).values()]
    if len(sources) > 1:
        raise UserError("this algorithm takes one --eval-data")
    if options.eval_split == "test" and not options.test_data:
        raise UserError("there are no test prompts: give --test-data with --data")
    test = read_examples(options.test_data, options, display) if options.test_data else []
    if sources:
        held_out = read_examples(sources[0], options, display)
    elif past.keeps_first_split:
        rows, held_out = first_split.split_examples(rows, options.held_out_share)
    else:
        limit = None if options.held_out_share else max(MAX_SCORED, options.eval_prompts or 0)
        rows, held_out = split(rows, list(map(text_key, example_groups(rows))), past, options.held_out_share, limit)
    if past.keeps_first_split:
        test = first_split.regrouped(test)
        rows, held_out = map(first_split.regrouped, (rows, held_out)) if sources else (rows, held_out)
    train, by_name, test_rows, record = keep_apart(rows, {"": held_out}, test, example_keys, past, display)
    sets = _tokenised_sets(
        train, test_rows if options.eval_split == "test" else by_name[""], record, options, encoder, display
    )
    sets.data["repeats_left_out"] = len(rows) - len(train)
    return sets


def tokenised(examples: Sequence[Example], encoder: Encoder, kind: str, display: Display) -> ExampleSet:
    if not any(word in encoder.tokenizer.template for word in ("think", "reasoning")):
        messages = (x for example in examples for x in example.answers if isinstance(x, dict))
        if count := sum("reasoning_content" in cleaned(message) for message in messages):
            display.warn(f"the model's chat template has no place for reasoning, so {count} {kind} answers lose theirs")
    encoded = ExampleSet(examples, encoder)
    limit = f"{encoder.answer_limit} tokens (--max-new-tokens)"
    if not len(encoded):
        raise UserError(f"in every {kind} example the answers are the same for their first {limit}")
    said = {
        "prompts_cut": f"lose the beginning of a prompt over {encoder.prompt_limit} tokens (--max-prompt-tokens)",
        "answers_cut": f"lose the end of an answer over {limit}",
        "too_long": f"are left out: their answers are the same for the first {limit}",
    }
    for name, words in said.items():
        if encoded.counts[name]:
            display.warn(f"{encoded.counts[name]} of {len(examples)} {kind} examples {words}")
    return encoded


def _tokenised_sets(
    train: Sequence[Example],
    held_out: Sequence[Example],
    record: PromptRecord,
    options: FitOptions,
    encoder: Encoder,
    display: Display,
) -> ExampleSets:
    scored = first_prompts(held_out, example_groups(held_out), options.eval_prompts, "held-out", display)
    seen = count_trained_on(example_keys(scored), record.inherited.trained, display)
    both = tokenised(train, encoder, "training", display), tokenised(scored, encoder, "held-out", display)
    data = {"train": _describe(both[0]), "held_out": _describe(both[1]), "held_out_in_train": seen}
    if tools := tool_names(train):
        data["tools"] = tools
    return ExampleSets(*both, data, record)


def _describe(encoded: ExampleSet) -> dict[str, Any]:
    counts = {name: encoded.counts[name] for name in ("too_long", "prompts_cut", "answers_cut")}
    return {"rows": len(encoded), **counts, "hash": hash_examples(encoded.examples)}


def _judged_pairs(rows: Sequence[Row], count: int, task: Task, inputs: ModelInputs) -> list[Example]:
    """Draw `count` pairs of demonstrations, and keep those that the task's first reward tells apart."""
    if task.environment is not None:
        raise UserError("preferences are between single answers, and this task has an environment")
    assert task.demonstrate is not None
    rng = np.random.default_rng(0)  # The pairs are the task's, and do not change with a run's seed.
    twice = [rows[index] for index in np.resize(rng.permutation(len(rows)), count).repeat(2).tolist()]
    texts = [task.demonstrate(row, rng) for row in twice]
    rewards = inputs.build_rewards(RewardOptions(reward=[task.rewards[0]]), task)
    scores = rewards.score(twice, list(map(row_location, twice)), texts, [list(text.encode()) for text in texts])[:, 0]
    pairs = []
    for at in range(0, len(twice), 2):
        if abs(gap := scores[at] - scores[at + 1]) > 1e-6:
            answers = (texts[at], texts[at + 1]) if gap > 0 else (texts[at + 1], texts[at])
            pairs.append(Example(twice[at], answers, prompt_key(twice[at])))
    if not pairs:
        raise UserError("the task's reward tells none of its demonstrations apart, so there are no pairs to learn from")
    return pairs
