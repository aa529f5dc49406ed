"""Orbax checkpoints of one member's state, as plain arrays that open on any number of devices."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from rlx.errors import RunFailed, UserError
from rlx.run.devices import PyTree
from rlx.run.folder import CHECKPOINTS, RunFolder

_FROZEN = "frozen"


class Checkpoints:
    """`checkpoints/STEP` holds the state after that step, and `checkpoints/frozen` what never changes.

    Orbax gives a checkpoint its name only once it is whole. Saves wait for that, so none fails unseen.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._path = (folder.path / CHECKPOINTS).resolve()

    def steps(self) -> list[int]:
        names = [entry.name for entry in self._path.iterdir()] if self._path.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, step: int, frozen: PyTree, state: PyTree) -> None:
        if jax.tree.leaves(frozen) and not (self._path / _FROZEN).exists():
            self._write(_FROZEN, frozen)
        self._write(str(step), state)

    def restore(self, step: int, frozen: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """Takes the shapes of both trees, and gives the trees."""
        return self._read(_FROZEN, frozen) if jax.tree.leaves(frozen) else frozen, self._read(str(step), state)

    def restore_params(self, step: int, shapes: PyTree) -> PyTree:
        return self._read(str(step), {"params": shapes})["params"]

    def keep_only(self, steps: Collection[int]) -> None:
        for step in set(self.steps()) - set(steps):
            # Renamed first, so that a kill cannot leave half a checkpoint under a whole one's name.
            (self._path / str(step)).rename(self._path / f"{step}.discarded")
        for pattern in ("*.discarded", "*.orbax-checkpoint-tmp*"):
            for leftover in self._path.glob(pattern):
                leftover.rmtree()

    def _write(self, name: str, tree: PyTree) -> None:
        try:
            _checkpointer().save(self._path / name, _by_path(tree))
        except Exception as error:  # Orbax passes on errors of many kinds from the layers below it.
            raise RunFailed(f"could not write the checkpoint {self._path / name}: {_brief(error)}") from error

    def _read(self, name: str, shapes: PyTree) -> PyTree:
        import orbax.checkpoint as ocp

        wanted = _by_path(shapes)
        as_numpy = dict.fromkeys(wanted, ocp.RestoreArgs(restore_type=np.ndarray))
        try:
            arguments = ocp.args.PyTreeRestore(wanted, restore_args=as_numpy, partial_restore=True)
            found = _checkpointer().restore(self._path / name, args=arguments)
            leaves = [np.asarray(found[path], x.dtype).reshape(x.shape) for path, x in wanted.items()]
        except Exception as error:
            raise UserError(f"the checkpoint {self._path / name} is damaged: {_brief(error)}") from error
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _by_path(tree: PyTree) -> dict[str, Any]:
    """Flat names such as `params.embed.embedding`, so that the format does not depend on Python classes."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler())


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
