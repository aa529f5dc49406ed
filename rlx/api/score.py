"""`rlx.score`: what a reward makes of answers that a person wrote, with no model."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx.api.rewards import build_rewards
from rlx.config.schema import parse, require_known
from rlx.data.formats.memory import as_source, holding_rows
from rlx.data.rows import prompt_key, row_location
from rlx.data.sources import ColumnOptions, load_rows
from rlx.errors import UserError
from rlx.io.console import Display
from rlx.recipes.declare import AUDITS
from rlx.rewards.built_in import answer_match
from rlx.rewards.checks import check_rows
from rlx.rewards.options import CompositionOptions, build_composition
from rlx.tasks.task import Task

if TYPE_CHECKING:
    import pandas


class ScoreOptions(ColumnOptions, CompositionOptions):
    """The options of `rlx score`."""


@holding_rows()
def score(data: Any, **options: Any) -> "pandas.DataFrame":
    """Score each row of `data`, which has a `prompt`, a `completion` and any columns that the rewards read.

    Rows with one prompt are a group, and the file is one batch. Takes the options of `rlx score`.
    With no tokenizer, `completion_ids` are the text's UTF-8 bytes.
    """
    import pandas

    require_known(options, ScoreOptions)
    parsed, display = parse(ScoreOptions, options), Display()
    if parsed.correct_reward:
        raise UserError("--correct-reward defines pass@1, which `rlx score` does not report")
    source = os.fspath(as_source(data, "data"))
    rows = load_rows(source, parsed, display)
    column = "completion" if "completion" in rows[0] else next((c for c in rows[0] if c.lower() == "completion"), None)
    if column is None:
        raise UserError(f"{source} has no column 'completion'. Its columns are: {', '.join(rows[0])}")
    for row in rows:
        if not isinstance(row[column], str):
            raise UserError(f"{row_location(row)} has no text under 'completion'")
    rewards = build_rewards(parsed, Task([], rows, [answer_match]))
    check_rows(rewards, rows, source, display)
    composition, texts = build_composition(parsed, rewards), [row[column] for row in rows]
    raw = rewards.score(rows, list(map(row_location, rows)), texts, [list(text.encode()) for text in texts])
    composed = composition(raw)

    table = pandas.DataFrame({"prompt": [row["prompt"] for row in rows], "completion": texts})
    table["group"] = group = pandas.factorize(np.array(list(map(prompt_key, rows)), object))[0]
    table[[f"rewards/{name}" for name in rewards.names]] = raw
    gates = np.array(rewards.names)[list(composition.gates)]
    table["failed_gates"] = [gates[fired].tolist() for fired in np.asarray(composed.fired)]
    table["total"] = np.asarray(composed.total)
    table["rank"] = table.groupby("group")["total"].rank(method="min", ascending=False)
    place = table.groupby("group").cumcount().to_numpy()

    def in_groups(values: Any) -> np.ndarray:
        """Arrange values by group, and fill up smaller groups with unscored answers, which count for nothing."""
        grouped = np.full((group.max() + 1, place.max() + 1, *values.shape[1:]), np.nan, np.float32)
        grouped[group, place] = values
        return grouped

    for name, audit in AUDITS.items():
        advantages = audit(in_groups(composed.total), in_groups(composed.rewards), composition.weights)
        table[f"{name}_advantage"] = np.asarray(advantages)[group, place]
    return table
