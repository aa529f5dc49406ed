"""`rlx sweep`: arms, grids and ranges as they are typed."""

import contextlib
from collections.abc import Callable
from typing import Any

import yaml

from rlx.api import layers
from rlx.api.setup import TrainOptions
from rlx.cli.flags import Parser
from rlx.cli.train import add_training_options, peek_at_problem
from rlx.errors import UserError
from rlx.sweeps.points import SweepOptions, default_name, underscored
from rlx.sweeps.sweep import sweep

_TABLES = {
    "grid": (
        "[ARM:]OPTION=A,B",
        "Values to try in every combination, for all arms or one: lr=1e-4,3e-4 mine:alpha=1,2.",
    ),
    "random": ("[ARM:]OPTION=LOW:HIGH[:log]", "Ranges from which --trials points are drawn: lr=1e-5:1e-3:log."),
    "resources": ("NAME=VALUE", "What each job asks of submitit: slurm_partition=gpu gpus_per_node=1 timeout_min=60."),
}


def sweep_command(arguments: list[str]) -> None:
    parser = Parser("rlx sweep [NAME=]ALGO [[NAME=]ALGO ...] --seeds N --grid OPTION=A,B ... [train options]")
    parser.add_argument("algorithms", metavar="ALGO", nargs="*", help="The arms, which come first. NAME= names one.")
    parser.add_folder_options("sweep")
    parser.add_argument("--dry-run", action="store_true", help="Print the points and compilations, and stop.")
    for name, (metavar, text) in _TABLES.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=text, action="extend", nargs="+")
    parser.add_options("sweep", SweepOptions)
    _add_keyword_flags(parser, arguments)
    options = parser.read(arguments)

    readers = {"grid": _values, "random": lambda text: text.split(":"), "resources": _resource}
    options |= {kind: _table(kind, options[kind], read) for kind, read in readers.items() if kind in options}
    sweep(_arms(options.pop("algorithms", [])) or None, **options)


def _add_keyword_flags(parser: Parser, arguments: list[str]) -> None:
    """Add the flags of the first arm. A saved sweep or a file may bring others, which the API checks by name."""
    if arguments and not arguments[0].startswith("-"):
        algorithm = arguments[0].rpartition("=")[2]
        add_training_options(parser, algorithm, layers.gather_options(algorithm, peek_at_problem(arguments)))
    else:
        parser.add_options("training", TrainOptions)
    parser.add_other_flags(arguments)


def _arms(words: list[str]) -> dict[str, dict[str, Any]]:
    arms: dict[str, dict[str, Any]] = {}
    for word in words:
        name, _, algorithm = word.rpartition("=")
        if (name := name or default_name(algorithm)) in arms:
            raise UserError(f"two arms are called {name}: name them, as in a={algorithm} b={algorithm}")
        arms[name] = {"algorithm": algorithm}
    return arms


def _table(kind: str, words: list[str], read: Callable[[str], Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise UserError(f"--{kind} takes {_TABLES[kind][0]} with no spaces, not {word!r}")
        if key.replace("-", "_") in underscored(table):
            raise UserError(f"--{kind} has {key} twice")
        table[key] = read(text)
    return table


def _values(text: str) -> list[Any]:
    """Split text at commas. Square brackets make a value that is a list, and quotes one that holds commas."""
    with contextlib.suppress(yaml.YAMLError):
        values = yaml.load(f"[{text}]", yaml.BaseLoader)
        if isinstance(values, list) and not any(isinstance(value, dict) for value in values):
            return values
    raise UserError(f"--grid cannot read the values {text!r}: separate them by commas, and quote any that hold signs")


def _resource(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text
