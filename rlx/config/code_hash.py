"""Hash a user's code, so that a run can tell when it has changed."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rlx.config import source_files
from rlx.config.tunable import later_defaults
from rlx.config.user_code import file_and_name, recorded
from rlx.io.credentials import is_credential


class CodeHash(str):
    """A hash of what code says. `exact` is the hash that the first release stored, which a comment changes."""

    exact: str

    def __new__(cls, digest: str, exact: str = "") -> Self:
        self = super().__new__(cls, digest)
        self.exact = exact
        return self


def is_unchanged(now: str | None, stored: str | None) -> bool:
    return stored in (now, getattr(now, "exact", now))


def code_hash(spec: Any, built_in: Mapping[str, Any]) -> str | None:
    """Hash FILE.py with the files that it imports, or an object's source and constants. None for any other name."""
    if recorded(spec, built_in) in built_in or (isinstance(spec, str) and not file_and_name(spec)):
        return None
    if isinstance(spec, str):
        file = spec.rpartition(":")[0]
        return CodeHash(source_files.fingerprint(source_files.with_imports(Path(file).expanduser())), file_hash(file))
    return CodeHash(*(hashlib.sha256(_describe(spec, frozenset(), x).encode()).hexdigest() for x in (False, True)))


def file_hash(file: str) -> str:
    return hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()


def _describe(thing: Any, seen: frozenset[int], exact: bool) -> str:
    """Describe an object as text, without the lists, dicts and other things that a function may change as it runs."""
    if isinstance(thing, str | bytes | int | float | None):
        return repr(thing)
    if id(thing) in seen:
        return ""
    parts: Any = ()
    if isinstance(thing, tuple):
        parts = thing
    elif isinstance(thing, functools.partial):
        parts = (thing.func, thing.args, tuple(x for x in thing.keywords.items() if exact or not is_credential(*x)))
    elif inspect.ismethod(thing):
        parts = (thing.__func__,)
    elif inspect.iscode(thing):
        parts = (thing.co_code, thing.co_consts, thing.co_names)
    elif not exact and _is_built_in(thing):
        parts = (thing.__name__,)  # So that a run can be resumed after an upgrade.
    elif inspect.isfunction(thing):
        used = inspect.getclosurevars(thing)
        nearby = {k: x for k, x in used.globals.items() if _is_followed(x, thing, exact)}
        variables = _only_read(nearby | dict(used.nonlocals), thing, exact)
        names = thing.__code__.co_varnames[: thing.__code__.co_argcount]
        defaults = dict(zip(names[::-1], (thing.__defaults__ or ())[::-1], strict=False)) | (thing.__kwdefaults__ or {})
        kept = tuple(value for name, value in defaults.items() if not is_credential(name, value))
        parts = (_source(thing, exact), thing.__defaults__ if exact else kept, *variables)
    elif inspect.ismodule(thing) and not exact and source_files.is_users(file := getattr(thing, "__file__", None)):
        parts = (source_files.fingerprint(source_files.with_imports(Path(str(file)))),)
    elif hasattr(thing, "__wrapped__"):
        parts = (thing.__wrapped__,)
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        values, later = {x.name: getattr(thing, x.name) for x in dataclasses.fields(thing)}, later_defaults(thing)
        parts = tuple(x for name, x in values.items() if name not in later or x != later[name])
    elif inspect.isfunction(call := inspect.getattr_static(type(thing), "__call__", None)):
        parts = (call, *_only_read(getattr(thing, "__dict__", {}), call, exact))
    return f"{type(thing).__name__}({','.join(_describe(part, seen | {id(thing)}, exact) for part in parts)})"


def _is_built_in(thing: Any) -> bool:
    """Tell whether this is a function of rlx's own, with nothing of the user's inside it."""
    is_ours = inspect.isfunction(thing) and str(thing.__module__).startswith("rlx.")
    return is_ours and not getattr(inspect.unwrap(thing), "__closure__", True)


def _is_followed(used: Any, function: Any, exact: bool) -> bool:
    """Tell whether a global that the function uses is the user's own, and not a library's."""
    module = getattr(used, "__module__", function.__module__)
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return module == function.__module__ or (not exact and source_files.is_users(file))


def _only_read(variables: Mapping[str, Any], function: Any, exact: bool) -> list[Any]:
    """Leave out credentials, and the variables that the function assigns to, such as a count of its calls."""
    assigned = {step.argval for step in dis.get_instructions(function) if step.opname.startswith("STORE")}
    read = (name for name in sorted(variables) if name not in assigned)
    return [variables[name] for name in read if exact or not is_credential(name, variables[name])]


def _source(function: Any, exact: bool) -> Any:
    try:
        source = inspect.getsource(function.__code__)
    except OSError:  # Typed at the prompt.
        return function.__code__
    return source if exact else source_files.normalised(textwrap.dedent(source).encode())
