"""Store and reopen the options of a run or a sweep, so that they work after a move and are safe whoever wrote them."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from etils import epath

from rlx.config import source_files, user_code
from rlx.config.files import NEVER_STORED, _Dumper, read_config
from rlx.config.schema import Values
from rlx.errors import UserError
from rlx.io import credentials, storage
from rlx.runs.folder import CODE, CONFIG, SUMMARY, RunFolder
from rlx.runs.sweep_index import SWEEP, SWEEP_CONFIG

_FIRST_LINE = "# rlx wrote this file in "

WITHHELD_COMMAND = "<command>"
# Not every option: a run from an earlier release lacks those that came later.
_ALWAYS_WRITTEN = {"seed", "steps", "eval_every", "checkpoint_every", "keep_checkpoints"}
_WRITTEN_FOR_MODELS = {"model", "task", "data", "optimizer", "dtype", "microbatches", "gradient_checkpointing"}
_WRITTEN_FOR_CONTROL = {"env", "eval_episodes", "checkpoint_minutes", "track"}
_CODE: tuple[str, ...] = (
    "algorithm",
    "arms",
    "task",
    "reward",
    "step_reward",
    "optimizer",
    "model",
    "labeller",
    "env",
    "file",
)
_CODE += ("tools", "environment_factory", "curriculum", "teacher")
_PATHS = ("model", "teacher", "data", "eval_data", "test_data", "principles", "reward", "labeller")
_PATH = re.compile(r"([\w+-]+=|json_schema:)?(/.*)")


def storable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the credentials, and the options that a stored run must never supply."""

    def kept(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: kept(item) for name, item in value.items() if name not in NEVER_STORED}

    return credentials.scrubbed(kept(dict(options)))


def write_config(folder: RunFolder, name: str, options: Mapping[str, Any]) -> None:
    """Write options under a line that says where, by which their paths are found again after a move."""
    place = json.dumps(str(storage.absolute(folder.path)))
    text = yaml.dump(storable(options), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    folder.write(name, f"{_FIRST_LINE}{place}\n{text}")


def written_in(path: epath.Path) -> str | None:
    """Return the folder in which rlx wrote this file, if its first line says so."""
    try:
        line = storage.read(path).partition(b"\n")[0].decode("utf-8-sig")
        return str(json.loads(line.removeprefix(_FIRST_LINE))) if line.startswith(_FIRST_LINE) else None
    except (OSError, ValueError):
        return None


def read_stored(path: epath.Path) -> dict[str, Any]:
    """Read the config.yaml of a run, or the sweep.yaml of a sweep."""
    options = reopened(read_config(path, is_stored=True), path)
    if options.get("proposer") in ("none", "random"):  # The first release stored this default where it had no effect.
        options.pop("shared_time", None)
    return options


def is_resolved(options: Values) -> bool:
    """Tell whether a run wrote these options, and not a person."""
    return any(options.keys() >= _ALWAYS_WRITTEN | more for more in (_WRITTEN_FOR_MODELS, _WRITTEN_FOR_CONTROL))


def read_given(path: epath.PathLike) -> dict[str, Any]:
    """Read the file of --config, which a person or a run may have written."""
    file = storage.locate(path)
    is_stored_by_rlx = file.name in (CONFIG, SWEEP_CONFIG) and any(map(RunFolder(file.parent).has, (SUMMARY, SWEEP)))
    if is_stored_by_rlx or written_in(file):
        return read_stored(file)
    options = read_config(path)
    for name, value in _leaves(options):
        if name in NEVER_STORED and value:
            raise UserError(f"{path} sets {name}, which only the command line or the call can give")
    return options


def reopened(value: Any, file: epath.Path) -> Any:
    """Follow the paths in what `file` holds to where they have moved, and mark the code that may not be executed."""
    folder, before = storage.absolute(file.parent), written_in(file)

    def moved(path: str) -> str:
        if before is None or storage.in_bucket(folder) or os.path.exists(path):  # noqa: PTH110
            return path
        beside = os.path.normpath(Path(folder, os.path.relpath(path, before)))
        return beside if os.path.exists(beside) else path  # noqa: PTH110

    def code(path: str, name: str) -> str:
        if user_code.is_in_place(Path(path), Path(folder)):
            return f"{path}:{name}"
        found = Path(path if storage.in_bucket(folder) else _or_copy(moved(path), Path(folder)))
        mark = "" if found.is_file() and user_code.is_accepted(found, Path(folder)) else user_code.UNTRUSTED
        return f"{mark}{found}:{name}"

    def walk(item: Any, key: str) -> Any:
        if isinstance(item, dict) and key == "resources":
            return {name: x if _is_inert(name, x) else WITHHELD_COMMAND for name, x in item.items()}
        if isinstance(item, dict):
            inner = {name: _option(name, key) for name in item}
            return {name: walk(x, inner[name]) for name, x in item.items() if inner[name] not in NEVER_STORED}
        if isinstance(item, list | tuple):
            return [walk(x, key) for x in item]
        if parts := _code_in(key, item):
            return code(*parts)
        if (module := _module_in(key, item)) and not user_code.is_module_accepted(module):
            return user_code.UNTRUSTED + item.removeprefix(user_code.UNTRUSTED)
        if key == "fork" and (origin := re.fullmatch(r"(/.*)(@\d+)", str(item))):
            return moved(origin[1]) + origin[2]
        found = _PATH.fullmatch(item) if isinstance(item, str) and key in _PATHS else None
        return (found[1] or "") + moved(found[2]) if found else item

    return walk(value, "")


def _is_inert(name: object, value: Any) -> bool:
    """Tell whether a resource only describes a job. submitit writes some into the job's script, as commands."""
    is_word = isinstance(value, str | int | float) and re.fullmatch(r"[\w.:,@+-]*", str(value))
    return bool(is_word) and not str(name).endswith(("setup", "teardown", "python", "args", "parameters"))


def _or_copy(path: str, folder: Path) -> Path:
    """Return the file, or where it is gone the run's copy."""
    parts = Path(path).parts
    copies = (folder.joinpath(CODE, *parts[first:]) for first in range(1, len(parts)))
    return next((each for each in (Path(path), *copies) if os.path.isfile(each)), Path(path))  # noqa: PTH113


def copy_code(folder: RunFolder, options: Mapping[str, Any]) -> None:
    """Keep in the folder the Python files that the options name, and those that they import."""
    for name, file in _copies(options).items():
        folder.write(name, source_files.without_credentials(file.read_bytes()))


def changed_files(folder: RunFolder) -> str:
    """Name the files whose code differs from the run's copy, as the end of a message."""
    changed = [
        str(file)
        for name, file in _copies(read_stored(folder.path / CONFIG)).items()
        if folder.has(name)
        and source_files.normalised(folder.read(name).encode()) != source_files.normalised(file.read_bytes())
    ]
    return f" ({', '.join(changed)}; the run's copy is in {folder.path / CODE})" if changed else ""


def _copies(options: Mapping[str, Any]) -> dict[str, Path]:
    files = {each for file in _named_files(options) for each in source_files.with_imports(file)}
    top = os.path.commonpath([str(file.parent) for file in files] or ["/"])
    return {f"{CODE}/{file.relative_to(top).as_posix()}": file for file in sorted(files)}


def trust(run: epath.PathLike) -> list[Path | str]:
    """Allow the Python files that came with a run or a sweep, as they are now, and the modules it names. List them.

    They run with your rights whenever the run is opened, so read them first.
    """
    folder = RunFolder(run)
    names = [name for name in (CONFIG, SWEEP_CONFIG) if folder.has(name)]
    if not names:
        raise UserError(f"{folder.path} is not the folder of a run or a sweep")
    own_model = reopened({"file": folder.read_model().get("file")}, folder.path / CONFIG)
    files = list(_named_files(options := read_stored(folder.path / names[0]) | own_model))
    modules = list(filter(None, (_module_in(*leaf) for leaf in _leaves(options))))
    for module in modules:
        user_code.accept_module(module)
    for file in files:
        user_code.accept_code(file)
    return list(dict.fromkeys([*(each for file in files for each in source_files.with_imports(file)), *modules]))


def _named_files(options: Mapping[str, Any]) -> Iterator[Path]:
    for key, value in _leaves(options):
        if (parts := _code_in(key, value)) and os.path.isfile(parts[0]):  # noqa: PTH113
            yield Path(parts[0])


def _code_in(key: str, value: Any) -> tuple[str, str] | None:
    is_code = key in _CODE and isinstance(value, str)
    return user_code.file_and_name(value.removeprefix(user_code.UNTRUSTED)) if is_code else None


def _module_in(key: str, value: Any) -> str | None:
    is_code = key in _CODE and isinstance(value, str)
    return user_code.module_in(value.removeprefix(user_code.UNTRUSTED)) if is_code else None


def _leaves(item: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(item, Mapping):
        for name, inner in item.items():
            yield from _leaves(inner, _option(name, key))
    elif isinstance(item, list | tuple):
        for inner in item:
            yield from _leaves(inner, key)
    else:
        yield key, item


def _option(key: object, parent: str) -> str:
    """Name the option that a key sets. In a sweep it may be spelt as a flag, begin with an arm's name, or be one."""
    if parent == "environment_factory":  # The key names an environment.
        return parent
    return "algorithm" if parent == "arms" else str(key).rpartition(":")[2].lstrip("-").replace("-", "_")
