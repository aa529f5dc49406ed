"""`rlx train`."""

import inspect
from typing import Any

from rlx.api import catalog, layers
from rlx.api.setup import TrainOptions, algorithm_factory, find_schemas
from rlx.api.train import train
from rlx.cli.flags import Parser
from rlx.config.schema import Count, Options, Size, Text, Values, parse
from rlx.models.architecture import ShapeOptions
from rlx.parallel import hosts
from rlx.runs.folder import RunFolder
from rlx.runs.forks import has_origin


class HostOptions(Options):
    distributed: bool = False
    """Train one run with the other processes of a TPU pod or a Slurm job, which JAX finds."""
    coordinator: Text | None = None
    """Elsewhere: the HOST:PORT at which process 0 listens, the same for every process."""
    process_count: Size | None = None
    """With --coordinator, how many processes there are."""
    process_index: Count | None = None
    """With --coordinator, which of them this is, from 0."""


def train_command(arguments: list[str]) -> None:
    parser = Parser("rlx train ALGO [options]")
    parser.add_argument("algorithm", metavar="ALGO", help="A name from `rlx list`, or FILE.py:NAME. It comes first.")
    parser.add_folder_options("run")
    parser.add_argument("--dry-run", action="store_true", help="Check the data and rewards, and estimate the memory.")
    parser.add_argument("--profile", action="store_true", help="Trace a few steps with JAX's profiler, into profile/.")
    parser.add_options("several machines", HostOptions)
    _join_other_processes(arguments)
    if not arguments or arguments[0].startswith("-"):
        parser.add_options("training", TrainOptions, "These are for online RL. `rlx train ALGO --help` has ALGO's.")
        parser.add_options("model", ShapeOptions)
    else:
        algorithm, early = arguments[0], peek_at_problem(arguments, "config", "out")
        folder = RunFolder(early.pop("out", ""))
        values = layers.gather_options(
            algorithm, early, early.pop("config", None), folder if "--resume" in arguments else None
        )
        add_training_options(parser, algorithm, values)
        if "fork" in Parser.peek(arguments, "fork").keys() - values.keys():
            parser.add_other_flags(arguments)  # They may be its task's, and the error to show is the missing parent.
    train(**{name: x for name, x in parser.read(arguments).items() if name not in HostOptions.model_fields})


def peek_at_problem(arguments: list[str], *more: str) -> dict[str, Any]:
    """Read the flags that bring further flags. A parent that is not there is left to the run, which may not need it."""
    given = Parser.peek(arguments, "task", "data", "model", "env", "fork", *more)
    return {name: x for name, x in given.items() if name != "fork" or has_origin(x)}


def add_training_options(parser: Parser, algorithm: str, values: Values) -> None:
    """Add the flags of an algorithm, and of the task and model that `values` name."""
    schemas, summary = find_schemas(algorithm, values), inspect.getdoc(algorithm_factory(algorithm)) or ""
    parser.add_options("algorithm", schemas.algorithm, summary.partition("\n")[0])
    parser.add_options("training", schemas.method)
    parser.add_options("environment" if "env" in schemas.method.model_fields else "task", schemas.problem)
    parser.add_options("model", schemas.model)
    if algorithm in catalog.RECIPES and "supervision" not in schemas.algorithm.model_fields:
        parser.hide("step_reward")


def _join_other_processes(arguments: list[str]) -> None:
    """Join the run's other processes, before a user's file is read and starts JAX."""
    parser = Parser("", add_help=False)
    parser.add_options("", HostOptions)
    given = parse(HostOptions, vars(parser.parse_known_args(arguments)[0]))
    if given.model_dump(exclude_defaults=True):
        hosts.connect(given.coordinator, given.process_count, given.process_index)
