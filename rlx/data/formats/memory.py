"""Rows that were passed as a Python object, held as JSONL for the length of one call.

Their source is the path at which the run or the sweep will keep them. So later commands and Slurm jobs read an ordinary
file, and nothing is written before every check has passed.
"""

import contextlib
import contextvars
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from etils import epath

from rlx.data.formats.files import is_unicode
from rlx.data.formats.hub import dataset_rows
from rlx.data.formats.rows import FileRow, Rows, quoted, require_distinct, too_deep, within_limits
from rlx.errors import UserError
from rlx.io import storage

FOLDER = "user-data"

# Each source's name in messages, and its JSONL.
_held = contextvars.ContextVar[dict[str, tuple[str, bytes]]]("held")


@contextlib.contextmanager
def holding_rows() -> Iterator[None]:
    """Hold rows until the call ends. Its errors name them as the caller did, since their file may never be written."""
    token = _held.set({})
    try:
        yield
    except UserError as error:
        for source, (name, _) in _held.get().items():
            error.args = (str(error).replace(source, name),)
        raise
    finally:
        _held.reset(token)


def as_source(data: Any, name: str, folder: epath.Path | None = None) -> Any:
    """Hold a copy of rows and return their source. A source, or a value that cannot be rows, is returned as it is."""
    if isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        return data
    content = b"".join(_line(row, f"row {at} of {name}") for at, row in enumerate(_rows(data, name), 1))
    # With the hash in its name, a file that an earlier command refers to is never replaced by other rows.
    file = re.sub(r"\W+", "-", name).strip("-") + f".{hashlib.sha256(content).hexdigest()[:12]}.jsonl"
    source = name if folder is None else str(storage.absolute(folder) / FOLDER / file)
    _held.get()[source] = name, content
    return source


def read(source: str) -> Rows | None:
    """Return a fresh copy of held rows, or None for any other source."""
    if source not in _held.get({}):
        return None
    name, content = _held.get()[source]
    lines = enumerate(content.splitlines(), 1)
    return Rows(within_limits(FileRow(json.loads(line), f"row {at} of {name}")) for at, line in lines)


def keep_rows(folder: epath.Path, write: Callable[[str, bytes], None]) -> None:
    """Write the held rows that belong in this folder."""
    for source, (_, content) in _held.get({}).items():
        if (path := epath.Path(source)).parent == storage.absolute(folder) / FOLDER:
            write(f"{FOLDER}/{path.name}", content)


def are_columns(data: Mapping[Any, Any]) -> bool:
    """Tell a dict of columns from a dict of data sets, which holds sources, tables or lists of dicts."""
    columns: list[Any] = [x for x in data.values() if isinstance(x, Sized) and not isinstance(x, str | Mapping)]
    cells: Iterable[Any] = (next(iter(x), {}) for x in columns if not hasattr(x, "columns"))
    return len(columns) == len(data) and not all(isinstance(cell, Mapping) for cell in cells)


def _rows(data: Any, name: str) -> Iterable[Any]:
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # A DataFrame.
        require_distinct(map(str, data.columns), name)
        data = {k: [None if gap else x for x, gap in zip(c.array, c.isna(), strict=True)] for k, c in data.items()}
    elif isinstance(data, Mapping) and not are_columns(data):
        raise UserError(f"{name} is a dict of [{quoted(data)}]: pass a list of rows or one split, as dataset['train']")
    elif not isinstance(data, Sized):
        raise UserError(f"{name} is a stream, which may never end: pass a list, such as list(dataset.take(10_000))")
    if not isinstance(data, Mapping):
        return dataset_rows(data) if hasattr(data, "with_format") else data
    if len({len(column) for column in data.values()}) > 1:
        raise UserError(f"the columns of {name} differ in length: { {k: len(x) for k, x in data.items()}!s:.200}")
    return (dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True))


def _line(row: Any, place: str) -> bytes:
    if not _is_object(row):
        raise UserError(f"{place} is {row!r:.60}, and not a dict whose keys are text")
    try:
        cells = {name: _plain(value, f"{place}: the column {name!r}") for name, value in row.items()}
        return json.dumps(cells, ensure_ascii=False).encode() + b"\n"
    except RecursionError:
        raise too_deep(place) from None


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) and is_unicode(key) for key in value)


def _plain(value: Any, place: str) -> Any:
    """Copy a value in Python's own types. One that would not come back from JSON is refused."""
    if value is None or isinstance(value, int | float) or (isinstance(value, str) and is_unicode(value)):
        return value
    if isinstance(value, np.floating):
        return float(str(value))  # Widened to 64 bits, a float32's 0.1 would be 0.10000000149.
    if _is_object(value):
        return {key: _plain(item, place) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple or (hasattr(value, "tolist") and np.ndim(value)):
        return [_plain(item, place) for item in value]
    if hasattr(value, "tolist") and np.asarray(value).dtype.kind in "biuf":
        return _plain(value.tolist(), place)
    raise UserError(f"{place} holds {value!r:.60}, which JSON cannot hold: convert it, or use an rlx.Task")
