"""Find a run's record of the prompts that it trained on and held out."""

import contextlib
import functools
import zipfile
from typing import Any

from rlx.config.schema import parse
from rlx.data import first_split
from rlx.data.examples import hash_examples
from rlx.data.held_out import Past, PromptRecord, hold_out, row_keys
from rlx.data.overlap import example_keys
from rlx.data.rows import hash_rows
from rlx.data.sources import ColumnOptions, eval_sets, load_rows
from rlx.errors import UserError, explaining
from rlx.io import storage
from rlx.io.console import Display, warn
from rlx.runs.folder import PROMPTS, RunFolder
from rlx.runs.saved import find_run
from rlx.supervised.examples import read_examples
from rlx.supervised.options import fit_schema


def stored_record(folder: RunFolder) -> PromptRecord | None:
    if not folder.has(PROMPTS):
        return None
    with explaining(f"{folder.path / PROMPTS} is damaged", OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return PromptRecord.from_bytes(storage.read(folder.path / PROMPTS))


def run_record(name: Any) -> PromptRecord:
    """Return the record of a run, which is empty for any other model."""
    if not (run := find_run(name)):
        return PromptRecord()
    with explaining(f"cannot tell which prompts {name} was trained on", UserError):
        return stored_record(run.folder) or _rebuilt(run.options, run.summary.get("data"))


def known_record(name: str | None, display: Display) -> PromptRecord:
    """Return the record of a run, or an empty one with a warning where it cannot be read."""
    try:
        return run_record(name)
    except UserError as error:
        display.warn(str(error))
        return PromptRecord()


def _rebuilt(run: Any, facts: Any) -> PromptRecord:
    """Make the record of a run of the first release. A task splits its own rows, and needs none."""
    quiet = Display(silent=True)
    past = known_record(run["model"], quiet).inherited if run.get("model") and facts else Past()
    if not (run.get("data") and facts):
        return PromptRecord(past=past)
    if schema := fit_schema(run):
        options = parse(schema, run)
        read: Any = functools.partial(read_examples, options=options, display=quiet)
        split: Any = functools.partial(first_split.split_examples, share=options.held_out_share)
        get_hash, get_keys = hash_examples, example_keys
    else:
        read = functools.partial(load_rows, options=parse(ColumnOptions, run), display=quiet)
        split, get_hash, get_keys = hold_out, hash_rows, row_keys  # type: ignore[assignment]
    if sources := eval_sets(run.get("eval_data")).values():
        trained, held_out = [], [key for source in sources for key in get_keys(read(source))]
        try:
            trained = get_keys(read(run["data"]))
        except UserError as error:
            warn(f"cannot tell which prompts the run trained on: {error}")
    else:
        items = read(run["data"])
        key_of_row = {id(getattr(x, "row", x)): key for x, key in zip(items, get_keys(items), strict=True)}
        parts = first_split.recover_split(items, split, facts["train"], get_hash)
        trained, held_out = ([key_of_row[id(getattr(x, "row", x))] for x in part] for part in parts)
    test = []
    with contextlib.suppress(UserError):  # Scoring it will say why it cannot be read.
        test = get_keys(read(run["test_data"])) if run.get("test_data") else []
    return PromptRecord(frozenset(trained), frozenset(held_out), frozenset(test), past)
