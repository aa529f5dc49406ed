"""Begin forks without training them, and read their checkpoints."""

import jax
import numpy as np

from rlx.api import jobs
from rlx.io.console import Display
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import RunFolder
from rlx.training.method import Shared


def arrays(run, step):
    """Read a whole checkpoint, by the arrays' names."""
    checkpoints = Checkpoints(RunFolder(run))
    shapes = {name: jax.ShapeDtypeStruct(x, np.float64) for name, x in checkpoints.shapes(step).items()}
    frozen = {name.removeprefix("frozen."): x for name, x in shapes.items() if name.startswith("frozen.")}
    frozen, state = checkpoints.restore(step, frozen, {k: x for k, x in shapes.items() if not k.startswith("frozen.")})
    return state | {f"frozen.{name}": x for name, x in frozen.items()}


def part(found, name):
    return {k.removeprefix(name): x for k, x in found.items() if k.startswith(f"{name}.") or k == name}


def assert_same(first, second):
    assert first
    np.testing.assert_equal(first, second)


def prepared(algorithm, out, **options):
    return jobs.prepare(algorithm, options, None, RunFolder(out), False, Display(quiet=True), Shared())


def begun(algorithm, out, **options):
    """Copy the parent's state, and train nothing. Return the fork's arrays and its notes."""
    job = prepared(algorithm, out, **options)
    jobs.begin_fork(job, Display(quiet=True))
    return arrays(out, job.fork.origin.step), "\n".join(job.fork.notes)
