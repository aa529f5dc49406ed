"""The migration for runs that the first release stored. They have no record of their prompts, and keep their split.

That release held out the tenth of a file's prompts with the lowest hashes, and at most 256.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from rlx.data.examples import Example, example_groups
from rlx.data.held_out import split_by_rank
from rlx.data.questions import Implied
from rlx.data.rows import prompt_key
from rlx.errors import UserError

Split = tuple[list[Any], list[Any]]


def regrouped(examples: Sequence[Example]) -> list[Example]:
    """Give examples the groups that they had then, which a run's hashes cover."""
    roots, root = dict[str, Any](), None
    for prompt in sorted({x.row["prompt"] for x in examples if isinstance(x.row["prompt"], Implied)} - {""}):
        is_longer = root is not None and prompt.startswith(root) and prompt[len(root)].isspace()
        roots[prompt] = root = root if is_longer else prompt

    def group(example: Example) -> Any:
        prompt = example.row["prompt"]
        if isinstance(prompt, str):
            return roots.get(prompt, prompt) or min(example.texts)
        asked = next((n for n, message in enumerate(prompt) if message["role"] == "user"), 0)
        return prompt if example.ranks else prompt[: asked + 1]

    return [example._replace(group=prompt_key({"prompt": group(example)})) for example in examples]


def split_examples(examples: Sequence[Example], share: float | None) -> Split:
    examples = regrouped(examples)
    return split_by_rank(examples, example_groups(examples), share, limit=None)


def recover_split(
    items: Sequence[Any], split: Callable[[Any], Split], facts: Any, get_hash: Callable[[Any], str]
) -> Split:
    """Split the rows that the file had when the run began, of which `facts` are in its summary."""
    trained = facts["rows"] + facts["too_long"]
    if len((whole := split(items))[0]) == trained and (facts["too_long"] or get_hash(whole[0]) == facts["hash"]):
        return whole
    counts = range(trained + 1, len(items))
    first = bisect.bisect_left(counts, trained, key=lambda count: len(split(items[:count])[0]))
    for count in counts[first:]:
        if len((parts := split(items[:count]))[0]) != trained:
            break
        if get_hash(parts[0]) == facts["hash"]:
            return parts
    raise UserError("its data has changed since, and it has no record of the prompts that it held out")
