"""`rlx.load`: a language model or a control run, by name."""

import os
from typing import Any

from rlx.api.control import ControlRun
from rlx.api.model import Model
from rlx.errors import UserError
from rlx.runs.saved import find_run


def load(
    model: str | os.PathLike[str],
    checkpoint: int | str | None = None,
    module: Any = None,
    shard_weights: bool | None = None,
    **keywords: Any,
) -> Any:
    """Open a built-in size, a Hugging Face id, a model folder or a run folder, as a Model or a ControlRun.

    For a run, `checkpoint` is "last", "best" or a step, and an unfinished run needs it.
    A run of an `rlx.Model(module)` also needs a `module` of the same structure, into which its weights are read.
    `shard_weights` lets each device hold only a part of a language model. By default a large one is sharded.
    `keywords` are the options of a `FILE.py:NAME`, or those of a built-in size, such as `layers` and `width`.
    """
    name = os.fspath(model)
    if module is None and not keywords and (run := find_run(name)) and run.is_control:
        if shard_weights is not None:
            raise UserError(f"--shard-weights is for language models, and {name} is a control run")
        return ControlRun(run, checkpoint)
    return Model.open(name, checkpoint, module, shard_weights, **keywords)
