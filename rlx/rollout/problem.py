"""The problem that a model is trained or scored on: a task's prompts as tokens, and the grader of its answers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import optax

from rlx.config.schema import Follows, Idle, Options, Size, Text, flag, function_name
from rlx.data.held_out import Past, PromptRecord
from rlx.data.overlap import count_trained_on, first_prompts, keep_apart
from rlx.data.prompts import PromptFormat, PromptSet
from rlx.data.rows import Row, hash_rows, prompt_key
from rlx.data.sources import ColumnOptions, HeldOutOptions, SourceOptions, eval_sets
from rlx.errors import UserError
from rlx.generation.options import Generation, GenerationOptions
from rlx.io.console import Display
from rlx.models.source import ModelSource
from rlx.rewards import signatures
from rlx.rewards.checks import check_rows
from rlx.rewards.components import Rewards
from rlx.rewards.options import RewardOptions
from rlx.rollout.dialogue import Dialogue
from rlx.rollout.grading import Grader
from rlx.rollout.results import Diversity
from rlx.tasks.environment import Episode, TextEnvironments
from rlx.tasks.load import evaluation_sets, held_out_sets, problem_keys
from rlx.tasks.options import ToolOptions
from rlx.tasks.task import Task
from rlx.tasks.tools import Tools
from rlx.training.method import Inputs

_TRIAL_RESETS = 16
_BEYOND_EPISODE = Idle(
    lambda run: (run["max_turn_tokens"] or 0) > run["max_new_tokens"],
    "beyond --max-new-tokens, which bounds the episode: raise that too",
)
_NO_HINDSIGHT = Idle(
    lambda run: "hindsight" not in run.recipe.needs and not run["warm_start_steps"],
    "without credit in hindsight or --warm-start-steps",
)


class EpisodeOptions(Options):
    max_turns: Annotated[Size | None, Follows("task options")] = None
    """With an environment, the most turns in an episode. Default: the task's, else 10, or with tools no limit."""
    max_turn_tokens: Annotated[Size | None, Follows("task options"), _BEYOND_EPISODE] = None
    """The most tokens in one turn of an episode. Default: the task's, else 32, or with tools --max-new-tokens."""
    hindsight_template: Annotated[Text | None, Follows("task"), _NO_HINDSIGHT] = None
    """The {prompt} with the episode's last observation as {outcome}, for credit in hindsight and a warm start."""


class ScoringOptions(SourceOptions, EpisodeOptions, ToolOptions, ColumnOptions, RewardOptions, GenerationOptions):
    """The options of sampling answers to a task and grading them."""

    diversity: Annotated[Literal["text", "equations", "syntax"] | None, Follows("task")] = None
    """What tells right answers apart. Default: equations for a numeric reward, syntax for code, else text."""
    max_prompt_tokens: Annotated[Size | None, Follows("task options")] = None
    """Longer prompts are left out, and counted. Default: what the model's context leaves."""


class ProblemOptions(HeldOutOptions, ScoringOptions):
    step_reward: Annotated[Any, Follows("task", "supervision")] = None
    """For process supervision, FILE.py:FUNC that gives each completion's (end, reward) pairs. Default: the task's."""


@dataclasses.dataclass(frozen=True)
class ModelInputs(Inputs):
    """The Inputs of a method that trains a language model."""

    model: ModelSource
    task: Task | None  # None where fixed examples come from a file.
    past: Past
    optimizer: optax.GradientTransformation | None  # The user's own.
    build_rewards: Callable[..., Rewards]  # From RewardOptions, the task, and any step reward.


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """What is slow to build, and the same for runs that differ only in how they train."""

    task: Task
    generation: Generation
    grader: Grader
    train: PromptSet
    held_out: dict[str, PromptSet]
    data: dict[str, Any]  # What summary.json says of it.
    record: PromptRecord


def build_dialogue(options: ScoringOptions, generation: Generation, task: Task) -> Dialogue | None:
    if task.environment is None:
        for name in (name for name in EpisodeOptions.model_fields if getattr(options, name) is not None):
            raise UserError(f"{flag(name)} needs tools, or a task with an environment such as key-door")
        return None
    assert options.hindsight_template  # The task has a default.
    if "{prompt}" not in options.hindsight_template:
        raise UserError("--hindsight-template must hold {prompt}")
    limit, iterations = generation.decoding.max_new_tokens, options.max_tool_calling_iterations
    turns = min(options.max_turns or limit, limit if iterations is None else iterations + 1)
    dialogue = Dialogue(
        task.environment if isinstance(task.environment, Tools) else TextEnvironments(task.environment),
        generation.model.tokenizer,
        _prompt_format(generation, task),
        generation.stopping,
        max_turns=turns,
        max_turn_tokens=min(options.max_turn_tokens or limit, limit),
        max_tokens=limit,
        hindsight_template=options.hindsight_template,
    )
    if dialogue.has_tools:
        _ = dialogue.turn_format({"prompt": ""}).read  # Now, since it refuses calls that cannot be read.
    return dialogue


def _prompt_format(generation: Generation, task: Task) -> PromptFormat:
    """Return the run's prompt format. Only a chat template can show tools."""
    return dataclasses.replace(generation.form, chat=True) if isinstance(task.environment, Tools) else generation.form


def build_grader(options: ScoringOptions, generation: Generation, task: Task, rewards: Rewards) -> Grader:
    tokenizer, dialogue = generation.model.tokenizer, build_dialogue(options, generation, task)
    kind = options.diversity or signatures.kind_for(rewards.correct_name)
    # A task's count is of the texts that its own reward passes.
    is_counted = kind == "text" and rewards.correct_name in map(function_name, task.rewards[:1])
    diversity = Diversity(signatures.KINDS[kind], task.count_answers if is_counted else None)
    rewards = dataclasses.replace(rewards, render=generation.render)
    return Grader(tokenizer, generation.stopping, rewards, dialogue, diversity)


def check_task_rows(grader: Grader, rows: Sequence[Row], source: str, display: Display, is_stored: bool) -> None:
    """Check that the rewards can grade the rows, to which an episode adds its own columns."""
    with_episode = grader.dialogue and [{**rows[0], **Episode(rows[0], grader.dialogue.has_tools).columns}, *rows[1:]]
    check_rows(grader.rewards, with_episode or rows, source, display, is_stored)


def build_prompts(
    generation: Generation, grader: Grader, rows: Sequence[Row], limit: int | None, kind: str, display: Display
) -> PromptSet:
    """Tokenise a task's prompts, with any tools' schemas, and with room for what an environment's reset adds."""
    if grader.dialogue is None or not isinstance(tools := grader.dialogue.environments, Tools):
        return generation.prompts(rows, limit, kind, display)
    generation = dataclasses.replace(generation, form=grader.dialogue.form)
    prompts = generation.prompts(list(map(tools.with_schemas, rows)), limit, kind, display)
    if tools.environment_factory is not None:
        tried, added = prompts.draw(0, 0, _TRIAL_RESETS), list[int]()
        for index, before in zip(tried, prompts.encode(tried).mask.sum(-1).tolist(), strict=True):
            (ids,) = grader.dialogue.prompt_ids(grader.dialogue.start([prompts.rows[index]], [f"trial {len(added)}"]))
            added.append(len(ids) - before)
        if not (any(added) or generation.form.template or any(prompts.rows[index]["prompt"] for index in tried)):
            raise UserError(
                "the environment's reset gives no prompt, so give --data with a `prompt` or --prompt-column"
            )
        prompts.longest = min(prompts.longest + 2 * max(added), generation.room)
        prompts.mean_length += sum(added) / len(added)
    return prompts


def build_problem(options: ProblemOptions, inputs: ModelInputs) -> Problem:
    """Tokenise and check the task's prompts, once for all the runs that have the same problem."""
    settings = {name: getattr(options, name) for name in ProblemOptions.model_fields}
    key = [inputs.model, inputs.task, inputs.past, settings | dict.fromkeys(("seed", "temperature", "top_p"))]
    return inputs.shared.by_key(key, functools.partial(_build_problem, options, inputs))


def _build_problem(options: ProblemOptions, inputs: ModelInputs) -> Problem:
    task, past, display = inputs.task, inputs.past, inputs.display
    assert task is not None
    generation = Generation.resolve(options, inputs.model)
    grader = build_grader(options, generation, task, inputs.build_rewards(options, task, options.step_reward))
    evaluation_sets(task, options.eval_split)
    sets = held_out_sets(task)
    sources = eval_sets(options.eval_data) or dict.fromkeys(sets, options.data or "the task")
    prompt_keys = functools.partial(problem_keys, task.environment)
    rows, sets, test, record = keep_apart(task.train, sets, task.test, prompt_keys, past, display)
    check_task_rows(grader, rows, options.data or "the task", display, past.keeps_first_split)
    train = build_prompts(generation, grader, rows, options.max_prompt_tokens, "training", display)
    if options.eval_split == "test":
        sources, sets = {"": options.test_data or "the task"}, {"": test}
    held_out = {}
    for name, rows in sets.items():
        check_task_rows(grader, rows, sources[name], display, past.keeps_first_split)
        kind = f"held-out {name}" if len(sets) > 1 else "held-out"
        rows = first_prompts(rows, list(map(prompt_key, rows)), options.eval_prompts, kind, display)
        held_out[name] = build_prompts(generation, grader, rows, options.max_prompt_tokens, kind, display)

    described = {name: _describe(prompts) for name, prompts in held_out.items()}
    data: dict[str, Any] = {"train": _describe(train), "held_out": next(iter(described.values()))}
    data |= {"held_out_sets": described} if len(described) > 1 else {}
    scored = [key for each in held_out.values() for key in prompt_keys(each.rows)]
    data["held_out_in_train"] = count_trained_on(scored, record.inherited.trained, display)
    data["repeats_left_out"] = len(task.train) - len(train) - train.skipped
    data |= {"tools": task.environment.names} if isinstance(task.environment, Tools) else {}
    return Problem(task, generation, grader, train, held_out, data, record)


def _describe(prompts: PromptSet) -> dict[str, Any]:
    return {"rows": len(prompts), "too_long": prompts.skipped, "hash": hash_rows(prompts.rows)}
