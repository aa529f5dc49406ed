"""Save and restore one run's state with Orbax, as plain arrays that open on any number of devices.

Orbax only ever sees a local folder. A tree is whole where its marker is, which arrives last and is removed first.
"""

import contextlib
import hashlib
import pathlib
import re
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from rlx.errors import RunFailed, UserError, explaining, first_line
from rlx.io import storage
from rlx.parallel.devices import PyTree
from rlx.parallel.shards import plain_weights
from rlx.runs.folder import CHECKPOINTS, METRICS, ROLLOUTS, SAMPLES, RunFolder

FROZEN = "frozen"
_MARKER = "_CHECKPOINT_METADATA"  # One of Orbax's own files, so that a folder may move between disk and bucket.
_DRAFT = ".draft"


class Damaged(UserError):
    """The error for a checkpoint whose files are there but cannot be read."""


class Checkpoints:
    """A run's checkpoints. `checkpoints/STEP` holds the state after a step, and `frozen` what never changes.

    Saves wait until the checkpoint is whole, so none fails unseen.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path = storage.absolute(folder.path / CHECKPOINTS)

    def steps(self) -> list[int]:
        files = (name.partition("/") for name in storage.files_under(self._path))
        return sorted(int(name) for name, _, file in files if name.isdecimal() and file == _MARKER)

    def save(self, step: int, frozen: PyTree, state: PyTree) -> None:
        self._folder.flush()  # A checkpoint must never be ahead of the logs.
        for name in filter(self._folder.has, (METRICS, SAMPLES, ROLLOUTS)):
            storage.sync(self._folder.path / name)
        if jax.tree.leaves(frozen):
            self._write(FROZEN, frozen)
        self._write(str(step), state)

    def restore(self, step: int, frozen: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """Read the frozen tree and the state, given the shapes of both."""
        if jax.tree.leaves(frozen):
            frozen = read_tree(self._path / FROZEN, frozen)
        return frozen, read_tree(self._path / str(step), state)

    def restore_params(self, step: int, shapes: PyTree) -> PyTree:
        return read_tree(self._path / str(step), {"params": shapes})["params"]

    def restore_frozen(self, name: str, shapes: PyTree) -> PyTree:
        return read_tree(self._path / FROZEN, {name: shapes})[name]

    def shapes(self, step: int) -> dict[str, tuple[int, ...]]:
        """Name every array of a step with its shape. The names of those that are frozen begin with `frozen.`."""
        frozen = _read_shapes(self._path / FROZEN) if has_tree(self._path / FROZEN) else {}
        return _read_shapes(self._path / str(step)) | {f"{FROZEN}.{name}": x for name, x in frozen.items()}

    def identity(self, step: int) -> str | None:
        """Return a hash that tells this save from any other, or None if it is gone. The marker holds its time."""
        marker = self._path / str(step) / _MARKER
        return hashlib.sha256(storage.read(marker)).hexdigest() if storage.exists(marker) else None

    def set_aside(self, steps: Collection[int]) -> None:
        """Stop counting damaged checkpoints. On a disk their files stay, in case the disk was only failing to read."""
        for step in () if storage.in_bucket(self._path) else steps:
            storage.remove(aside := self._path / f"{step}.damaged")
            (self._path / str(step)).rename(aside)
        self.keep_only([step for step in self.steps() if step not in steps])

    def keep_only(self, steps: Collection[int]) -> None:
        """Remove all other checkpoints, and whatever a kill left of a save or a removal."""
        kept = {str(step) for step in self.steps() if step in steps}
        for name in sorted({file.partition("/")[0] for file in storage.files_under(self._path)} - kept):
            if name.isdecimal() or name.endswith(_DRAFT):
                storage.remove(self._path / name / _MARKER)
                storage.remove(self._path / name)

    def _write(self, name: str, tree: PyTree) -> None:
        if not has_tree(self._path / name):
            storage.remove(self._path / name)
            write_tree(self._path / name, tree)


def has_tree(path: epath.PathLike) -> bool:
    return storage.exists(storage.locate(path) / _MARKER)


def write_tree(path: epath.PathLike, tree: PyTree) -> None:
    """Write a tree of NumPy arrays atomically, as `has_tree` sees it. A tree that is there already stays.

    It waits for no other host. Of several hosts only the first may call it, as Orbax writes no array on the others.
    """
    assert jax.process_index() == 0
    path = storage.absolute(path)
    try:
        with _draft_folder(path) as draft:
            _checkpointer().save(draft, by_path(tree))
            if not has_tree(path):
                _publish(draft, path)
    except Exception as error:  # Orbax passes on errors of many kinds from the layers below it.
        raise RunFailed(f"could not write the checkpoint {path}: {_reason(error)}") from error


def read_tree(path: epath.PathLike, shapes: PyTree) -> PyTree:
    """Read the leaves that `shapes` names, as NumPy arrays."""
    import orbax.checkpoint as ocp

    path, wanted = storage.absolute(path), by_path(shapes)
    as_numpy = dict.fromkeys(wanted, ocp.RestoreArgs(restore_type=np.ndarray))
    with _reading(path) as local:
        arguments = ocp.args.PyTreeRestore(wanted, restore_args=as_numpy, partial_restore=True)
        found = _checkpointer().restore(local, args=arguments)
        if missing := [name for name in wanted if isinstance(found[name], jax.ShapeDtypeStruct)]:
            raise LookupError(f"{missing[0]} is missing")
        leaves = [np.asarray(found[name], x.dtype).reshape(x.shape) for name, x in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _read_shapes(path: epath.Path) -> dict[str, tuple[int, ...]]:
    with _reading(path) as local:
        return {name: tuple(x.shape) for name, x in _checkpointer().metadata(local).item_metadata.tree.items()}


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[epath.Path]:
    if not has_tree(path):
        raise Damaged(f"the checkpoint {path} is damaged: {_MARKER} is missing")
    with _on_disk(path) as local:
        try:
            yield local
        except MemoryError:
            raise
        except Exception as error:
            raise Damaged(f"the checkpoint {path} is damaged: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    """Find the system's own words in tensorstore's long message."""
    found = re.search(r"No space left on device|Disk quota exceeded|File too large|Permission denied", str(error))
    return found[0] if found else first_line(error)


@contextlib.contextmanager
def _draft_folder(path: epath.Path) -> Iterator[pathlib.Path]:
    """Yield a temporary path of this writer's own, from which a local `path` is one rename away."""
    beside = None if storage.in_bucket(path) else path.parent
    if beside is not None:
        beside.mkdir(parents=True, exist_ok=True)
    # After one write fails, others may still be landing here. That must not hide the cause, and `keep_only` tidies up.
    with tempfile.TemporaryDirectory(_DRAFT, f".{path.name}-", beside, ignore_cleanup_errors=True) as folder:
        yield pathlib.Path(folder, "tree").absolute()


def _publish(draft: pathlib.Path, path: epath.Path) -> None:
    if storage.in_bucket(path):
        # The data has unique names, and goes before the manifests above it: two writers at once still leave one tree.
        files = storage.files_under(epath.Path(draft))
        for name in sorted(files, key=lambda name: (name == _MARKER, -name.count("/"))):
            storage.upload(draft / name, path / name)
        return
    for each in (*draft.rglob("*"), draft):  # Older checkpoints are removed next, so this one must be on the disk.
        storage.sync(each)
    try:
        draft.rename(path)
    except OSError:
        if has_tree(path):  # Another writer has just finished.
            return
        storage.remove(path)  # Half a tree, copied from a bucket.
        draft.rename(path)
    storage.sync(path.parent)


@contextlib.contextmanager
def _on_disk(path: epath.Path) -> Iterator[epath.Path]:
    if not storage.in_bucket(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with explaining(f"cannot fetch the checkpoint {path}", OSError):
            for name in storage.files_under(path):
                storage.download(path / name, pathlib.Path(folder, name))
        yield storage.absolute(folder)


def by_path(tree: PyTree) -> dict[str, Any]:
    """Flatten a tree to names such as `params.embed.embedding`, so that the format depends on no Python class."""
    leaves = jax.tree.leaves_with_path(plain_weights(tree))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _checkpointer() -> Any:
    from rlx.runs.checkpointer import make_checkpointer  # Orbax is slow to import.

    return make_checkpointer()
