"""Reinforcement learning, from value iteration to language models, in JAX and Flax.

The public names are those in `__all__` here and in `rlx.kernels`, `rlx.recipes`, `rlx.rewards`, `rlx.control` and
`rlx.statistics`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlx.errors import RunFailed, UserError
from rlx.parallel import xla_flags

if TYPE_CHECKING:
    from rlx import control, kernels, recipes, rewards, statistics
    from rlx.api.control import collect
    from rlx.api.export import export
    from rlx.api.inspect import credit, library
    from rlx.api.load import load
    from rlx.api.model import Model
    from rlx.api.score import score
    from rlx.api.train import train
    from rlx.labelling.label import label
    from rlx.labelling.revise import revise
    from rlx.plots.plot import plot
    from rlx.rewards.verifier import Verifier
    from rlx.runs.results import results
    from rlx.runs.stored import trust
    from rlx.sweeps.sweep import sweep
    from rlx.tasks.task import Task
    from rlx.tasks.tools import Tools

__all__ = [
    "Model",
    "RunFailed",
    "Task",
    "Tools",
    "UserError",
    "Verifier",
    "collect",
    "control",
    "credit",
    "export",
    "kernels",
    "label",
    "library",
    "load",
    "plot",
    "recipes",
    "results",
    "revise",
    "rewards",
    "score",
    "statistics",
    "sweep",
    "train",
    "trust",
]

xla_flags.avoid_faulty_fusion()

# Imported on first use, so that `rlx --help` does not wait for JAX.
_HOMES = {
    "collect": "rlx.api.control",
    "export": "rlx.api.export",
    "credit": "rlx.api.inspect",
    "library": "rlx.api.inspect",
    "label": "rlx.labelling.label",
    "load": "rlx.api.load",
    "plot": "rlx.plots.plot",
    "revise": "rlx.labelling.revise",
    "score": "rlx.api.score",
    "sweep": "rlx.sweeps.sweep",
    "results": "rlx.runs.results",
    "train": "rlx.api.train",
    "trust": "rlx.runs.stored",
    "Model": "rlx.api.model",
    "Verifier": "rlx.rewards.verifier",
    "Task": "rlx.tasks.task",
    "Tools": "rlx.tasks.tools",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"rlx.{name}")
    raise AttributeError(f"module 'rlx' has no attribute {name!r}")
