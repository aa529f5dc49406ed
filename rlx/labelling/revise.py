"""`rlx.revise`: critique and revision, the supervised stage of Constitutional AI (arXiv:2212.08073)."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlx.config.schema import Size, Text, merged
from rlx.data.formats.memory import holding_rows
from rlx.data.prompts import PromptSet, padded_length
from rlx.data.rows import Row
from rlx.data.sources import with_sources
from rlx.errors import UserError
from rlx.generation.options import Generation
from rlx.generation.sampler import Sample, Sampler
from rlx.io.console import Display
from rlx.labelling.ledger import Written, check_out, open_ledger
from rlx.labelling.prompts import Writer, WritingOptions, assign_prompts
from rlx.parallel.signals import StopRequest
from rlx.preference.labellers.labels import unlabelled
from rlx.preference.labellers.principles import as_text, fill, read_principles, require_fields

_SHOWN = "Prompt: {prompt}\n\nAnswer: {answer}\n\nPrinciple: {principle}\n\n"
CRITIQUE = _SHOWN + "Say in what ways the answer falls short of the principle.\n\nCritique:"
REVISION = _SHOWN + "Critique: {critique}\n\nRewrite the answer so that it meets the principle.\n\nNew answer:"

_PROMPTS_AT_ONCE, _MIN_WIDTH = 32, 64


class ReviseOptions(WritingOptions):
    principles: Text
    """A text file with a principle on each line. One is drawn for each answer."""
    critic: Text | None = None
    """The model that writes the critiques and the revisions. Default: MODEL itself."""
    critique_tokens: Size = 128
    """The maximum number of tokens in a critique. --max-new-tokens bounds the answer and the revision."""
    critique_template: Text | None = None
    """The text that asks for a critique, in which {prompt}, {answer} and {principle} are filled in."""
    revision_template: Text | None = None
    """The text that asks for a revision, in which {prompt}, {answer}, {principle} and {critique} are filled in."""


@holding_rows()
def revise(
    model: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    checkpoint: int | str | None = None,
    resume: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Written:
    """Have a model answer prompts, then critique and revise each answer, and append it to the JSONL file `out`.

    The keywords are the options of `rlx revise`. The result has `path`, `rows` and `counts`, and can be given as `data`
    to `sft`.
    """
    given, out, display = with_sources(merged(options)), os.fspath(out), Display(quiet)
    check_out(out, resume)
    work = assign_prompts(Writer(os.fspath(model), checkpoint), given, ReviseOptions, display)
    reviser = _Reviser(work.writer, work.generation, work.options)
    with open_ledger(out, resume, work.settings | reviser.settings) as ledger, StopRequest() as stop, display:
        start = ledger.next - ledger.next % _PROMPTS_AT_ONCE if ledger.next < len(work.rows) else ledger.next
        for first in range(start, len(work.rows), _PROMPTS_AT_ONCE):
            for number, result in enumerate(reviser(work.rows[first : first + _PROMPTS_AT_ONCE], first), first):
                if number < ledger.next:
                    continue
                if isinstance(result, str):
                    ledger.skip(number, result)
                else:
                    ledger.add(number, result)
                    ledger.counts["revisions cut by --max-new-tokens"] += result["truncated"]
                    ledger.counts["unchanged"] += result["completion"].strip() == result["first_answer"].strip()
            display.progress("revising", ledger.next, len(work.rows), {})
            stop.raise_if_signalled()
    return ledger.finish("no answer was revised")


class _Reviser:
    def __init__(self, writer: Writer, generation: Generation, options: ReviseOptions) -> None:
        self._critic = critic = Writer(options.critic) if options.critic else writer
        self._principles, self._seed = read_principles(options.principles), options.seed
        self._templates = (
            require_fields(options.critique_template or CRITIQUE, ("answer", "principle"), "--critique-template"),
            require_fields(options.revision_template or REVISION, ("critique",), "--revision-template"),
        )
        if options.critique_tokens >= (context := critic.source.architecture.context):
            raise UserError(f"--critique-tokens {options.critique_tokens} leaves no room in the critic's {context}")
        # The task's own prompt format is no part of what the critic is asked.
        bare = {"system_prompt": None, "prompt_template": None, "max_new_tokens": generation.decoding.max_new_tokens}
        bare |= {} if critic is writer else {"chat": critic.run.get("chat")}
        later = (bare | {"max_new_tokens": options.critique_tokens, "stop": []}, bare)
        critic_stages = [(critic, Generation.resolve(options.model_copy(update=x), critic.source)) for x in later]
        self._stages = [(writer, generation), *critic_stages]
        self.settings = {
            "--critic": critic.identity,
            "--principles": self._principles,
            "--critique-tokens": options.critique_tokens,
            **dict(zip(("--critique-template", "--revision-template"), self._templates, strict=True)),
        }

    def __call__(self, rows: Sequence[Row], first: int) -> Iterator[dict[str, Any] | str]:
        """Yield each row's revision, or the reason why it has none."""
        drafts, faults = list[dict[str, str]](), dict[int, str]()
        for number, row in enumerate(rows, first):
            principle = self._principles[np.random.default_rng([self._seed, number]).integers(len(self._principles))]
            drafts.append({"prompt": as_text(row), "principle": principle})
        for stage, name in enumerate(("answer", "critique", "revision")):
            asked = {
                at: {"prompt": fill(self._templates[stage - 1], draft)} if stage else rows[at]
                for at, draft in enumerate(drafts)
                if at not in faults
            }
            samples = self._write(stage, asked, first, len(rows))
            faults |= dict.fromkeys(asked.keys() - samples.keys(), "too long for the critic's context")
            for at, sample in samples.items():
                drafts[at][name] = sample.completion
                faults |= {} if sample.completion.strip() else {at: f"empty {name}s"}
        for at, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
            yield faults.get(at) or {
                **unlabelled(row),
                "completion": draft["revision"],
                "first_answer": draft["answer"],
                "critique": draft["critique"],
                "principle": draft["principle"],
                "truncated": samples[at].truncated,
                "completion_source": "model-written",
                "critic": self._critic.name,
            }

    def _write(self, stage: int, asked: dict[int, Row], first: int, count: int) -> dict[int, Sample]:
        """Sample for the prompts that fit. A batch has `count` rows and one of a few lengths, so few shapes compile."""
        writer, generation = self._stages[stage]
        tokenizer, room = generation.model.tokenizer, generation.room
        fitting = [at for at, row in asked.items() if len(tokenizer.encode([generation.render(row)])[0]) <= room]
        if not fitting:
            return {}
        padded = [asked[at if at in fitting else fitting[0]] for at in range(count)]
        prompts = PromptSet(padded, generation.form, tokenizer, room)
        prompts.longest = min(padded_length(prompts.longest, _MIN_WIDTH), room)
        seed = int(np.random.default_rng([self._seed, first, stage]).integers(2**31))
        groups = list(Sampler(generation, writer.placed).groups(prompts, 1, seed))
        return {at: groups[at][0] for at in fitting}
