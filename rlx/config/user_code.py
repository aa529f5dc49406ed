"""Load a user's own code from FILE.py:NAME, name it in config.yaml, and remember which files the user trusts."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlx.config import source_files
from rlx.config.schema import function_name
from rlx.errors import UserError, blaming, suggestion

OBJECT = "python:"  # How config.yaml marks what was passed as an object, and so cannot be found by name.
UNTRUSTED = "untrusted:"  # How a stored run's FILE.py:NAME is marked where the user has not accepted that file.


def file_and_name(spec: str) -> tuple[str, str] | None:
    """Split FILE.py:NAME, or return None for any other text."""
    file, _, name = spec.rpartition(":")
    return (file, name) if file.endswith(".py") and not re.match(r"\w{2,}:", file) else None  # As regex:a.py:b has.


def module_in(spec: str) -> str | None:
    """Return the module that gymnasium:MODULE:ID imports, or None for any other text."""
    found = re.fullmatch(r"gymnasium:((?:\w+\.)*\w+):[^:]+", spec)
    return found[1] if found and not found[1].endswith(".py") else None


def is_same(first: Any, second: Any) -> bool:
    """Compare two options. A FILE.py:NAME stays the same where its file moves, since the hash covers its code."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    if all(isinstance(spec, str) and re.fullmatch(r"[^\n]*/[^\n]*\.py:\w+", spec) for spec in (first, second)):
        return first.rpartition("/")[2] == second.rpartition("/")[2]
    return first == second


def find(spec: Any, kind: str, built_in: Mapping[str, Any], other_forms: Sequence[str] = ()) -> Any:
    """Return what `spec` stands for: a built-in name, FILE.py:NAME, or the object itself.

    `other_forms` are those that the caller reads itself, which an error offers too.
    """
    if not isinstance(spec, str):
        return spec
    if spec in built_in:
        return built_in[spec]
    if spec.startswith(OBJECT):
        raise UserError(
            f"the {kind} {spec.removeprefix(OBJECT)} was passed as a Python object: "
            "pass it again, or give it as FILE.py:NAME"
        )
    file, _, name = spec.rpartition(":")
    if spec.startswith(UNTRUSTED):
        if module := module_in(spec.removeprefix(UNTRUSTED)):
            raise UserError(
                f"the run's {kind} imports the module {module}, which is not done unasked. "
                "Allow it with `rlx trust RUN`, or name it yourself"
            )
        file = file.removeprefix(UNTRUSTED)
        if not Path(file).is_file():
            raise UserError(f"there is no file {file}, from which the run took its {kind} {name}")
        raise UserError(
            f"the {kind} {file}:{name} came with the run, so it is not executed unasked. "
            "Read the file, then allow it with `rlx trust RUN`, or name it yourself"
        )
    if not file_and_name(spec):
        choices = f"{', '.join([*built_in, *other_forms])}, or " if built_in else ""
        raise UserError(f"unknown {kind} {spec!r}{suggestion(file or spec, built_in)}: give {choices}FILE.py:NAME")
    loaded = _load(file)
    if not hasattr(loaded, name):
        raise UserError(f"{file} has no {name!r}{suggestion(name, vars(loaded))}")
    return getattr(loaded, name)


def recorded(spec: Any, built_in: Mapping[str, Any]) -> str:
    """Return the name that config.yaml holds, which works from any working directory."""
    if not isinstance(spec, str):
        return next((name for name, known in built_in.items() if known is spec), OBJECT + function_name(spec))
    parts = file_and_name(spec)
    return f"{Path(parts[0]).expanduser().resolve()}:{parts[1]}" if parts else spec


def is_in_place(file: Path, run: Path) -> bool:
    is_plain = file.is_file() and file == file.resolve() and not file.is_relative_to(run)
    return is_plain and (not hasattr(os, "getuid") or file.stat().st_uid in (0, os.getuid()))


def is_accepted(file: Path, run: Path) -> bool:
    """Tell whether the user has accepted a file and all that it imports. One in the run counts only at its own path."""
    files = source_files.with_imports(file)
    return all(_mark(each, each.is_relative_to(run)).exists() for each in files)


def accept_code(file: Path) -> None:
    """Remember the code of a file that the user has named, and of all that it imports."""
    for each in source_files.with_imports(file):
        for mark in (_mark(each, False), _mark(each, True)):
            _touch(mark)


def import_module(name: str) -> None:
    """Import a module that the user has named, and remember that they have."""
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        raise UserError(f"there is no module {name}: install it, or put its folder in PYTHONPATH")
    with blaming(f"importing {name}"):
        importlib.import_module(name)
    accept_module(name)


def is_module_accepted(name: str) -> bool:
    return _module_mark(name).exists()


def accept_module(name: str) -> None:
    _touch(_module_mark(name))


def _load(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    try:
        return _execute(path, path.read_bytes())
    except (Exception, SystemExit) as error:
        if not path.is_file():
            raise UserError(f"there is no file {file}") from None
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{file} line {lines[-1]}" if lines else file
        raise UserError(f"{place} raised {type(error).__name__}: {error}") from error


@functools.cache
def _execute(path: Path, source: bytes) -> ModuleType:
    """Execute each version of a file once, so that two functions from it share their globals."""
    name = f"rlx_user_{path.stem}_{hashlib.sha256(source).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import its neighbours, as a script could.
    # From the bytes that are hashed: cached bytecode misses an edit made within the same second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    accept_code(path)
    return module


def _mark(file: Path, at_its_path: bool) -> Path:
    name = f"{source_files.normalised(file.read_bytes(), keeps_credentials=True)} {file if at_its_path else ''}"
    return _mark_named(name)


def _module_mark(name: str) -> Path:
    """A module is known by its name and its place, so that another of that name is not taken for it."""
    top, *inner = name.split(".")
    found = importlib.util.find_spec(top)  # Finding a submodule would import its package.
    folders = [Path(each, *inner) for each in (found and found.submodule_search_locations) or ()]
    holding = (str(each) for each in folders if each.exists() or each.with_suffix(".py").exists())
    return _mark_named(f"module {name} {found and (found.origin or next(holding, None))}")


def _touch(mark: Path) -> None:
    with contextlib.suppress(OSError):  # With no home to write to, the user is only asked again.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _mark_named(name: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "rlx" / "trusted" / hashlib.sha256(os.fsencode(name)).hexdigest()
