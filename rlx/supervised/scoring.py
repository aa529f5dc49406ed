"""Compute a model's outputs for any texts, outside any training step."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rlx.data.examples import Example, chat_prompt
from rlx.data.messages import Answer, as_answer, is_messages, normalized
from rlx.data.prompts import padded_length
from rlx.data.rows import Row
from rlx.errors import UserError
from rlx.models.network import Network, Params
from rlx.parallel import devices
from rlx.supervised.batches import Batch, Encoder, ExampleSet, over_batches
from rlx.supervised.objective import Objective

_MAX_ROWS, _MAX_ANSWERS = 256, 16


def group_by_prompt(rows: Sequence[Row], completions: Sequence[Any], encoder: Encoder) -> list[Example]:
    """Join neighbours with one prompt into one example, so that it is computed once."""
    if len(rows) != len(completions) or not rows:
        raise UserError(f"give a prompt for each of one or more completions, not {len(rows)} for {len(completions)}")
    rows, answers = zip(*map(_last_reply, rows, completions), strict=True)
    examples = []
    for _, run in itertools.groupby(range(len(rows)), lambda at: encoder.prompt_text(Example(rows[at], (), ""))):
        while places := list(itertools.islice(run, _MAX_ANSWERS)):
            examples.append(Example(rows[places[0]], tuple(answers[at] for at in places), ""))
    return examples


def _last_reply(row: Row, completion: Any) -> tuple[Row, Answer]:
    """Take the answer from a completion. If that is several messages, the earlier ones join the prompt."""
    if isinstance(completion, str):
        return row, completion
    if not is_messages(chat := normalized(completion, "a completion")):
        raise UserError(f"a completion is text, or a list of messages with role and content, not {completion!r:.60}")
    *before, last = chat
    prompt = [*chat_prompt(normalized(row["prompt"], "a prompt")), *before] if before else row["prompt"]
    return {**row, "prompt": prompt}, as_answer(last | {"role": "assistant"})


def flatten_answers(table: np.ndarray, examples: Sequence[Example]) -> np.ndarray:
    return np.concatenate([row[: len(example.answers)] for row, example in zip(table, examples, strict=True)])


def compute_outputs(
    objective: Objective, network: Network, params: Params, encoder: Encoder, examples: Sequence[Example]
) -> Any:
    """Compute the outputs `[examples, most answers]` on one device, since only one process may be asking."""
    tokenised = ExampleSet(examples, encoder, is_fixed=False)
    if tokenised.counts["answers_cut"]:
        warnings.warn(f"only the first {encoder.answer_limit} tokens of a longer answer are scored", stacklevel=1)
    prompt_length, answer_length = (padded_length(length, 1) for length in tokenised.lengths.max(0).tolist())
    one_row = network.architecture.activation_bytes(prompt_length + tokenised.max_answers * answer_length)
    fit = min(_MAX_ROWS, padded_length(len(examples), 1), devices.activation_budget() // (8 * one_row))
    compute = functools.partial(_outputs, objective, network.over(None), network.base, params)
    return over_batches(compute, tokenised, rows=1 << max(fit.bit_length() - 1, 0))


@functools.partial(jax.jit, static_argnums=1)
def _outputs(objective: Objective, network: Network, base: Params | None, params: Params, batch: Batch) -> Any:
    with jax.default_matmul_precision("float32"):
        return objective.outputs(network.over(base), params, batch)
