"""`rlx.results`: metrics as a table."""

import os
from typing import TYPE_CHECKING

from rlx.errors import UserError
from rlx.run.folder import METRICS, RunFolder

if TYPE_CHECKING:
    import pandas


def results(folder: str | os.PathLike[str]) -> "pandas.DataFrame":
    """A row for each step and a column for each metric, of one run or of every run directly in `folder`.

    The `run` column is the name of the run's folder.
    """
    import pandas

    top = RunFolder(os.fspath(folder))
    inner = sorted(top.path.iterdir()) if top.path.is_dir() and not top.has(METRICS) else []
    runs = [run for run in (top, *map(RunFolder, inner)) if run.path.is_dir() and run.has(METRICS)]
    if not runs:
        raise UserError(f"{top.path} holds no run")
    return pandas.DataFrame([{"run": run.path.resolve().name, **row} for run in runs for row in run.read_rows(METRICS)])
