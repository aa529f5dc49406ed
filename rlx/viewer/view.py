"""Write one self-contained page for runs and sweeps: `rlx.view`."""

import base64
import hashlib
import importlib.resources
import os
import string
from collections.abc import Sequence
from typing import Any

from bokeh.util.paths import static_path
from etils import epath

from rlx.errors import UserError, explaining
from rlx.io import storage
from rlx.plots.study import Study
from rlx.runs.folder import strict_json
from rlx.runs.results import Folder
from rlx.viewer.contents import contents

_PAGE = "view.html"
_BOKEH = ("bokeh.min.js", "bokeh-api.min.js")
_SCRIPTS = ("base.js", "text.js", "charts.js", "runs.js", "rollouts.js", "held_out.js", "main.js")


def view(*folders: Folder | Sequence[Folder], out: Folder | None = None) -> epath.Path:
    """Write a page with the curves, options, advice and completions of runs. It needs no server and no network.

    Args:
        folders: runs, sweeps and folders of runs, or lists of those. They need not have finished.
        out: an HTML file, or a folder for `view.html`. Default: the first of `folders`.

    Returns:
        The page's path.
    """
    study = Study.read(folders)
    path = _destination(study.sources[0] if out is None else out)
    page = _render(contents(study))
    with explaining(f"cannot write {path}", OSError):
        storage.write(path, page.encode())
    return path


def _destination(out: Folder) -> epath.Path:
    path = storage.locate(out)
    if os.fspath(out).endswith("/") or path.is_dir():
        return path / _PAGE
    if path.suffix.lower() not in (".html", ".htm"):  # So that a slip cannot replace a run's own file.
        raise UserError(f"out must be a folder, or a file whose name ends in .html, not {path}")
    return path


def _render(data: dict[str, Any]) -> str:
    files = importlib.resources.files("rlx.viewer") / "page"
    scripts = {
        "bokeh": "\n".join((static_path() / "js" / name).read_text("utf-8") for name in _BOKEH),
        "script": "\n".join((files / name).read_text("utf-8") for name in _SCRIPTS),
    }
    # The page's policy lets the browser run these two scripts alone, and fetch nothing.
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    return string.Template((files / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{digest}'" for digest in digests),
        style=(files / "page.css").read_text("utf-8"),
        data=strict_json(data).replace("<", "\\u003c"),  # Only "<" can end a script, or begin a comment in one.
    )
