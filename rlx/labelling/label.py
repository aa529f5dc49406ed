"""`rlx.label`: from a model's samples, or from pairs that exist, to labelled pairs."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat

from rlx.api.catalog import make_task, task_schema
from rlx.api.labellers import build_labeller
from rlx.api.provenance import absolute
from rlx.config.schema import Text, Values, flag, merged, parse, require_known
from rlx.data.comparisons import read_comparisons
from rlx.data.formats.memory import as_source, holding_rows
from rlx.data.prompts import PromptSet
from rlx.data.rows import hash_rows
from rlx.data.sources import with_sources
from rlx.errors import UserError
from rlx.generation.sampler import Sampler
from rlx.io.console import Display
from rlx.labelling.ledger import Ledger, Written, check_out, open_ledger
from rlx.labelling.prompts import Assignment, Writer, WritingOptions, assign_prompts, rewards_for
from rlx.parallel import devices
from rlx.parallel.signals import StopRequest
from rlx.preference.labellers.functions import PAIRS_AT_ONCE, ByFunction, ByReward
from rlx.preference.labellers.judge import Judge
from rlx.preference.labellers.labels import Labeller, LabellerOptions, Pair, Quit, labelled
from rlx.preference.labellers.person import Person
from rlx.rewards.options import CallingOptions, RewardOptions
from rlx.tasks.task import Task


class LabelOptions(CallingOptions, WritingOptions, LabellerOptions):
    samples: int = Field(2, ge=2, le=1024)
    """The number of answers to sample for each prompt. Every pair of them is labelled."""
    label_temperature: PositiveFloat | None = None
    """Make a reward's labels soft, as sigmoid(score difference / temperature). Default: the higher score wins."""
    pairs: Text | None = None
    """A file of pairs or rankings to label afresh, in place of sampling from a MODEL."""
    skip_bad_rows: bool = False
    """Leave out rows of --pairs with a missing, empty or repeated answer, and do not stop at them."""


class _Item(NamedTuple):
    number: int
    pair: Pair
    earlier: float | None = None  # The probability that the first is better, by the label that it came with.


@holding_rows()
def label(
    model: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    checkpoint: int | str | None = None,
    resume: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Written:
    """Label pairs of a model's answers, or the file `pairs`, and append each label to the JSONL file `out`.

    The keywords are the options of `rlx label`. The result has `path`, `rows` and `counts`, and can be given as `data`
    to any algorithm that learns from preferences.
    """
    given, out, display = with_sources(merged(options)), os.fspath(out), Display(quiet)
    check_out(out, resume)
    if (model is None) == ("pairs" not in given):
        raise UserError("give either a MODEL to sample from, or --pairs to label afresh")
    if model is None:
        parsed, task, items = _pairs_from_file(
            given | ({} if checkpoint is None else {"checkpoint": checkpoint}), display
        )
        settings: dict[str, Any] = {"--pairs": hash_rows([item.pair._asdict() for item in items])}
        total = len(items)
    else:
        work = assign_prompts(Writer(os.fspath(model), checkpoint), given, LabelOptions, display)
        parsed, task, settings = work.options, work.task, work.settings | {"--samples": work.options.samples}
        total = len(work.rows) * parsed.samples * (parsed.samples - 1) // 2
        if parsed.temperature == 0:
            raise UserError("at --temperature 0 a prompt's answers are all the same, so there is nothing to compare")
        if parsed.skip_bad_rows:
            raise UserError("--skip-bad-rows goes with --pairs")
    labeller = _labeller(parsed, task, given)
    if model is not None and isinstance(labeller, ByReward):
        rewards = dataclasses.replace(labeller.rewards, render=work.generation.render)
        labeller = dataclasses.replace(labeller, rewards=rewards)
    with open_ledger(out, resume, settings | _labeller_settings(labeller, parsed)) as ledger:
        waiting = iter(items[ledger.next :]) if model is None else _sampled(work, ledger)
        try:
            _label_each(waiting, total, labeller, ledger, display)
        except Quit:
            return ledger.written
    return ledger.finish("no pair was labelled")


def _pairs_from_file(given: Values, display: Display) -> tuple[LabelOptions, Task, list[_Item]]:
    """Read the pairs, and a task that lends its reward. Answers are shuffled, since a file has the better one first."""
    sampling_options = {*WritingOptions.model_fields, "samples", "checkpoint"} - {"task", "prompt_column"}
    for name in sorted(sampling_options & given.keys()):
        raise UserError(f"{flag(name)} is for sampling from a MODEL, and --pairs has its answers already")
    task_options = task_schema(given.get("task"), LabelOptions.model_fields)
    require_known(given, LabelOptions, task_options)
    options = parse(LabelOptions, {**given, "pairs": as_source(given["pairs"], "pairs")})
    examples, notes = read_comparisons(str(options.pairs), options.prompt_column, options.skip_bad_rows)
    for note in notes:
        display.note(note)
    items: list[_Item] = []
    for example in examples:
        for (i, first), (j, second) in itertools.combinations(enumerate(example.texts), 2):
            pair = Pair(example.row, first, second).shuffled()
            items.append(_Item(len(items), pair, example.wins[(i, j) if pair.first == first else (j, i)].item()))
    if options.task is None:
        return options, Task([], [], rewards_for([example.row for example in examples])), items
    return options, make_task(options.task, parse(task_options, given)), items


def _labeller(options: LabelOptions, task: Task, given: Values) -> Labeller:
    devices.use_compilation_cache()
    calling = options.model_dump(include=set(CallingOptions.model_fields), exclude_defaults=True)
    labeller = build_labeller(options, task, RewardOptions(**calling), options.label_temperature)
    used = {ByReward: calling, ByFunction: ("reward_timeout", "reward_retries")}.get(type(labeller), ())
    if unused := [name for name in calling if name in given and name not in used]:
        raise UserError(f"{flag(unused[0])} does nothing with this labeller")
    return labeller


def _labeller_settings(labeller: Labeller, options: LabelOptions) -> dict[str, Any]:
    """List what a resumed file must share. A function counts by its name alone, so one that raised can be mended."""
    return {
        "--labeller": absolute(labeller.credit["labeller"]),
        "--principles": labeller.principles if isinstance(labeller, Judge) else None,
        "--judge-template": options.judge_template,
        "--label-temperature": options.label_temperature,
    }


def _sampled(work: Assignment, ledger: Ledger) -> Iterator[_Item]:
    """Yield pairs of sampled answers. Their numbers follow from their places, and stay when others are left out."""
    size, generation, start = work.options.samples, work.generation, ledger.next
    places = list(itertools.combinations(range(size), 2))
    if (first := start // len(places)) >= len(work.rows):
        return
    prompts = PromptSet(work.rows, generation.form, generation.model.tokenizer, generation.room)
    sampler = Sampler(generation, work.writer.placed)
    for at, group in enumerate(sampler.groups(prompts, size, work.options.seed, first), first):
        texts = [sample.completion for sample in group]
        usable = {texts.index(text) for text in texts if text.strip()}
        if at * len(places) >= start:
            empty = sum(not text.strip() for text in texts)
            ledger.counts.update({"empty answers": empty, "identical answers": size - empty - len(usable)})
        for number, (i, j) in enumerate(places, at * len(places)):
            if number >= start and {i, j} <= usable:
                yield _Item(number, Pair(work.rows[at], texts[i], texts[j], (group[i].token_ids, group[j].token_ids)))


def _label_each(items: Iterator[_Item], total: int, labeller: Labeller, ledger: Ledger, display: Display) -> None:
    """Label the items. A signal waits a little for a call under way, which may cost money, but not for a person."""
    is_person, stop = isinstance(labeller, Person), StopRequest(patience=5)
    with contextlib.ExitStack() as held:
        for manager in () if is_person else (stop, display):
            held.enter_context(manager)
        part: Sequence[_Item]
        while part := list(itertools.islice(items, 1 if is_person else PAIRS_AT_ONCE)):
            stop.raise_if_signalled()
            for item, first_wins in zip(part, labeller([item.pair for item in part]), strict=True):
                if first_wins is None:
                    ledger.skip(item.number, "pairs skipped by the labeller")
                else:
                    ledger.add(item.number, _row(item, first_wins, labeller))
                    ledger.counts["ties"] += first_wins == 0.5
                if is_person:
                    display.note(f"{ledger.next} of {total} done")
                    continue
                display.progress("labelling", ledger.next, total, {})
                if not isinstance(labeller, ByReward) or item is part[-1]:  # A reward gives a part's labels at once.
                    stop.raise_if_signalled()


def _row(item: _Item, first_wins: float, labeller: Labeller) -> dict[str, Any]:
    row = labelled(item.pair, first_wins, labeller)
    if item.earlier is not None:
        row["earlier_preference"] = item.earlier if row["chosen"] == item.pair.first else 1 - item.earlier
    return row
