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
    from rlx.api.control import collect as collect
    from rlx.api.export import export as export
    from rlx.api.inspect import credit as credit
    from rlx.api.inspect import library as library
    from rlx.api.load import load as load
    from rlx.api.model import Model as Model
    from rlx.api.score import score as score
    from rlx.api.train import train as train
    from rlx.labelling.label import label as label
    from rlx.labelling.revise import revise as revise
    from rlx.plots.plot import plot as plot
    from rlx.rewards.verifier import Verifier as Verifier
    from rlx.runs.results import results as results
    from rlx.runs.results import rollouts as rollouts
    from rlx.runs.stored import trust as trust
    from rlx.sweeps.sweep import sweep as sweep
    from rlx.tasks.task import Task as Task
    from rlx.tasks.tools import Tools as Tools
    from rlx.training.callbacks import TrainingStep as TrainingStep
    from rlx.viewer.view import view as view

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
    "rollouts": "rlx.runs.results",
    "train": "rlx.api.train",
    "trust": "rlx.runs.stored",
    "view": "rlx.viewer.view",
    "Model": "rlx.api.model",
    "Verifier": "rlx.rewards.verifier",
    "Task": "rlx.tasks.task",
    "Tools": "rlx.tasks.tools",
    "TrainingStep": "rlx.training.callbacks",
}
__all__ = ["RunFailed", "UserError", "control", "kernels", "recipes", "rewards", "statistics"]
__all__ = sorted([*__all__, *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"rlx.{name}")
    raise AttributeError(f"module 'rlx' has no attribute {name!r}")
