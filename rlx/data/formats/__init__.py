"""Read any source into rows, whatever its columns mean."""

import itertools
import pathlib
import re
from collections.abc import Collection

from rlx.data.formats import delimited, hub, json_files, memory, parquet, tfds
from rlx.data.formats.files import text_lines
from rlx.data.formats.rows import MAX_COLUMNS, FileRow, Rows, SharedColumns, SparseRow, count_expected, one_more_empty
from rlx.errors import UserError

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".zst", ".bz2", ".xz", ".7z", ".tar", ".tgz")
_HEADER = re.compile(r'[\w\s,;"()-]+')


def read_source(source: str, expected: Collection[str] = ()) -> Rows:
    """Return one or more rows that all have the same columns, with None where a row has no value.

    `expected` are names of columns that the caller will look for. They tell a header from a title or from data.
    """
    rows = _read(source, expected)
    if not rows:
        raise UserError(f"{source} has no rows")
    columns = dict.fromkeys(itertools.chain.from_iterable(rows))
    if len(columns) > MAX_COLUMNS:
        raise UserError(f"{source} has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}")
    shared = SharedColumns(columns)
    for at, row in enumerate(rows):
        if len(row) < len(columns):
            rows[at] = SparseRow(row, row.place, shared)
    return rows


def _read(source: str, expected: Collection[str]) -> Rows:
    if (held := memory.read(source)) is not None:
        return held
    if source.startswith(hub.PREFIX):
        return hub.read(source)
    if source.startswith(tfds.PREFIX):
        return tfds.read(source)
    ending = pathlib.PurePath(source.lower().removesuffix(".gz")).suffix
    if ending in (".jsonl", ".ndjson"):
        return json_files.read_lines(source)
    if ending == ".json":
        return json_files.read_document(source, expected)
    if ending in (".csv", ".tsv"):
        return delimited.read(source, expected)
    if ending == ".parquet":
        return parquet.read(source)
    if ending == ".txt":
        return _read_text(source, expected)
    if ending in _WORKBOOKS:
        raise UserError(f"{source} is a workbook: save its sheet as CSV UTF-8")
    if ending in _ARCHIVES:
        raise UserError(f"{source} is packed as {ending}: unpack it. A file that ends in .gz is read as it is")
    raise UserError(
        f"cannot tell the format of {source}: "
        "give a .jsonl, .json, .csv, .tsv, .parquet or .txt file, hf:ID[:CONFIG][:SPLIT] or tfds:NAME[:SPLIT]"
    )


def _read_text(source: str, expected: Collection[str]) -> Rows:
    """Read a row from each line, unless the first shows a table or JSONL: Excel and Notepad save those as .txt."""
    rows, empty = Rows(), 0
    for number, line in enumerate(text_lines(source), 1):
        if not line.strip():
            empty = one_more_empty(empty, source)
            continue
        if not rows and line.startswith('{"') and count_expected(re.findall(r'"(\w+)":', line), expected):
            return json_files.read_lines(source)
        if not rows and _HEADER.fullmatch(line) and count_expected(re.split(r'[\t,;"]', line), expected) > 1:
            return delimited.read(source, expected)
        rows.append(FileRow({"text": line.removesuffix("\n")}, f"{source} line {number}"))
    return rows
