"""The options that name a user's data, and loading its rows."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from etils import epath
from pydantic import BeforeValidator, Field

from rlx.config.schema import MAY_CHANGE, Options, Size, Text, Values, as_list, flag, parse_one
from rlx.data.formats.memory import are_columns, as_source
from rlx.data.rows import Columns, Row, read_rows
from rlx.errors import UserError
from rlx.io.console import Display

SET_NAME = r"[\w+-]+"
DATA_OPTIONS = ("eval_data", "test_data", "prompt_column", "answer_column")  # These go with --data.

RESULT_PREFIXES = ("rewards", "completions")  # These already begin the names of results.


def _named_sources(value: Any) -> Any:
    if not isinstance(value, dict):
        return as_list(value)
    if not all(re.fullmatch(SET_NAME, str(name)) for name in value):
        raise ValueError("a set's name takes letters, digits and _ + -")
    return [f"{name}={source}" for name, source in value.items()]


class ColumnOptions(Options):
    prompt_column: Text | None = None
    """The column of the data that holds the prompts. Default: one with a usual name, such as prompt or question."""
    answer_column: Text | None = None
    """The column that rewards get as `answer`. Default: one with a usual name, such as answer or solution."""


class SourceOptions(Options):
    task: Any = None
    """A built-in task, reasoning-gym:NAME, or a function's FILE.py:NAME. Default: a run's, else the algorithm's own."""
    data: Annotated[Text | None, MAY_CHANGE] = None  # Files may move, since a resumed run compares their contents.
    """The data to use in place of a task: a JSONL, JSON, CSV, TSV, Parquet or text file, hf:ID:CONFIG:SPLIT or
    tfds:NAME[:SPLIT]. Python also takes a list of dicts, a DataFrame or a Dataset, here and for the held-out rows."""
    eval_split: Literal["validation", "test"] = "validation"
    """Which held-out prompts to score. Keep the test prompts for results that nothing is chosen on."""


class HeldOutOptions(Options):
    eval_data: Annotated[
        Annotated[list[Text], Field(min_length=1)] | None, BeforeValidator(_named_sources), MAY_CHANGE
    ] = None
    """One or more files of validation rows, each as SOURCE or NAME=SOURCE. Default: about a tenth of --data."""
    test_data: Annotated[Text | None, MAY_CHANGE] = None
    """A file of test rows, which --eval-split test scores in place of the validation rows."""
    eval_prompts: Size | None = None
    """The most held-out prompts to score. Default: 64 for a pretrained model, else all, or 256 of a split --data."""


class DataOptions(SourceOptions, HeldOutOptions, ColumnOptions):
    """All the options that a task made from files depends on."""


def refuse_data_options(values: Values) -> None:
    """Refuse the options of data files where there is no --data."""
    if values.get("data") is None and (unused := [name for name in DATA_OPTIONS if values.get(name)]):
        raise UserError(f"{flag(unused[0])} goes with --data: a task has prompts of its own")


def with_sources(options: Values, folder: epath.Path | None = None) -> dict[str, Any]:
    """Put a source in place of each option that is rows in memory. `folder` is the run or sweep that will keep them."""
    return {name: option_as_source(name, value, folder) for name, value in options.items()}


def option_as_source(name: str, value: Any, folder: epath.Path | None) -> Any:
    if name == "eval_data" and isinstance(value, Mapping) and not are_columns(value):
        return {key: as_source(x, f"{name}[{key!r}]", folder) for key, x in value.items()}
    if name == "eval_data" and isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping)):
        return [as_source(x, f"{name}[{at}]", folder) for at, x in enumerate(value)]
    return as_source(value, name, folder) if name in ("data", "eval_data", "test_data") else value


def load_rows(source: str, options: ColumnOptions, display: Display, has_tools: bool = False) -> Sequence[Row]:
    rows = read_rows(source, Columns(options.prompt_column, options.answer_column), has_tools)
    for note in rows.notes:
        display.note(note)
    return rows


def eval_sets(given: Any) -> dict[str, str]:
    """Map the name of each --eval-data set to its source. A set without a name takes its file's."""
    sets: dict[str, str] = {}
    items = parse_one(HeldOutOptions, "eval_data", given) or []
    for item in items:
        named = re.fullmatch(f"({SET_NAME})=(.+)", item)
        if named and not Path(item).is_file():  # Folders of Parquet files have names such as split=test.
            name, source = named.groups()
        else:
            name, source = re.sub(r"[^\w+-]", "-", Path(item).name.lstrip(".").partition(".")[0]) or "data", item
        if name in sets or (name in RESULT_PREFIXES and len(items) > 1):
            raise UserError(f"--eval-data: the name {name} is taken, so give {source} another, as NAME={source}")
        sets[name] = source
    return sets
