"""A user's own recipe, task, reward or optimizer: finding it, naming it in config.yaml, and hashing it."""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rlx.errors import UserError, suggestion
from rlx.rewards.built_in import WITH_ARGUMENT, split
from rlx.rewards.calling import name_of

OBJECT = "python:"  # How config.yaml marks what was passed as an object, and so cannot be found by name.


def find(spec: Any, kind: str, built_in: Mapping[str, Any]) -> Any:
    """What `spec` stands for: a built-in name, FILE.py:NAME, or the object itself."""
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
    if not file.endswith(".py"):
        choices = "".join(f"{known}, " for known in built_in)
        raise UserError(f"unknown {kind} {spec!r}{suggestion(file or spec, built_in)}: give {choices}or FILE.py:NAME")
    module = _load(file)
    if not hasattr(module, name):
        raise UserError(f"{file} has no {name!r}{suggestion(name, vars(module))}")
    return getattr(module, name)


def recorded(spec: Any, built_in: Mapping[str, Any]) -> str:
    """The name that config.yaml holds, which works from any working directory."""
    if not isinstance(spec, str):
        return next((name for name, known in built_in.items() if known is spec), OBJECT + name_of(spec))
    if parts := split(spec):
        name, argument = parts
        return f"{name}:{Path(argument).expanduser().resolve() if WITH_ARGUMENT[name].reads_file else argument}"
    file, _, name = spec.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if file.endswith(".py") else spec


def code_hash(spec: Any, built_in: Mapping[str, Any]) -> str | None:
    """Covers the whole of FILE.py or of a schema, or an object's source and constants. None for rlx's own code."""
    if parts := split(spec):
        return _file_hash(parts[1]) if WITH_ARGUMENT[parts[0]].reads_file else None
    if recorded(spec, built_in) in built_in:
        return None
    if isinstance(spec, str):
        return _file_hash(spec.rpartition(":")[0])
    return hashlib.sha256(_describe(spec, frozenset()).encode()).hexdigest()


def _file_hash(file: str) -> str:
    return hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()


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
    """Once for each version of a file, so that two functions from it share their globals."""
    name = f"rlx_user_{path.stem}_{hashlib.sha256(source).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import its neighbours, as a script could.
    # From the bytes that are hashed: cached bytecode misses an edit made within the same second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _describe(thing: Any, seen: frozenset[int]) -> str:
    """Leaves out lists, dicts and other things that a function may change as it runs."""
    if isinstance(thing, str | bytes | int | float | None):
        return repr(thing)
    if id(thing) in seen:
        return ""
    parts: Any = ()
    if isinstance(thing, tuple):
        parts = thing
    elif isinstance(thing, functools.partial):
        parts = (thing.func, thing.args, tuple(thing.keywords.items()))
    elif inspect.ismethod(thing):
        parts = (thing.__func__,)
    elif inspect.iscode(thing):
        parts = (thing.co_code, thing.co_consts, thing.co_names)
    elif inspect.isfunction(thing):
        used = inspect.getclosurevars(thing)
        # Functions of other modules are libraries' code, which this does not follow.
        nearby = {
            k: x for k, x in used.globals.items() if getattr(x, "__module__", thing.__module__) == thing.__module__
        }
        parts = (_source(thing), thing.__defaults__, *_only_read(nearby | dict(used.nonlocals), thing))
    elif hasattr(thing, "__wrapped__"):
        parts = (thing.__wrapped__,)
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        parts = tuple(getattr(thing, field.name) for field in dataclasses.fields(thing))
    elif inspect.isfunction(call := inspect.getattr_static(type(thing), "__call__", None)):
        parts = (call, *_only_read(getattr(thing, "__dict__", {}), call))
    return f"{type(thing).__name__}({','.join(_describe(part, seen | {id(thing)}) for part in parts)})"


def _only_read(variables: Mapping[str, Any], function: Any) -> list[Any]:
    """Without those that the function assigns to, such as a count of its calls."""
    assigned = {step.argval for step in dis.get_instructions(function) if step.opname.startswith("STORE")}
    return [variables[name] for name in sorted(variables) if name not in assigned]


def _source(function: Any) -> Any:
    try:
        return inspect.getsource(function.__code__)
    except OSError:  # Typed at the prompt.
        return function.__code__
