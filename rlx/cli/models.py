"""The commands that open a model or a run: `eval`, `sample`, `export`, `collect`, `trust` and `list`."""

import dataclasses
from typing import Any

from rlx.api import catalog, layers
from rlx.api.catalog import task_schema, task_spec
from rlx.api.control import CollectOptions, ControlEvalOptions, collect
from rlx.api.evaluate import EvalOptions
from rlx.api.export import export
from rlx.api.load import load
from rlx.api.model import SampleOptions
from rlx.api.setup import TrainOptions
from rlx.cli.flags import Parser, output_to_stderr
from rlx.config.schema import schema_with_only
from rlx.io.console import plain_console, printable, results_tables
from rlx.runs.folder import strict_json
from rlx.runs.stored import trust


def eval_command(arguments: list[str]) -> None:
    parser = _model_parser("rlx eval MODEL [--task NAME | --data FILE] [options]")
    parser.add_argument(
        "--out", metavar="FILE.jsonl", help="A new file, for a line about each completion, comparison or episode."
    )
    parser.add_options("evaluation", EvalOptions)
    parser.add_options("a control run", ControlEvalOptions, "Its only others are --checkpoint, --seed and --out.")
    with output_to_stderr():
        spec = task_spec(layers.override(parser.model_options(arguments), Parser.peek(arguments, "task", "data")))
        parser.add_options("task", task_schema(spec, EvalOptions.model_fields))
    options = parser.read(arguments)
    with output_to_stderr():
        results = _load(options).evaluate(**options)
    if parser.wants_json:
        print(strict_json(results))
    else:
        results.pop("too_long", None)  # A warning has said so, if there were any.
        plain_console(stderr=False).print(
            *results_tables({f"step {results['step']}" if "step" in results else "": results})
        )


def sample_command(arguments: list[str]) -> None:
    parser = _model_parser('rlx sample MODEL "prompt" [options]')
    parser.add_argument("prompt", help="The text to continue, or with --chat the user's message.")
    parser.add_options("sampling", SampleOptions)
    options = parser.read(arguments)
    with output_to_stderr():
        model = _load(options)
        drawn, named = model.sample(**options), {} if model.step is None else {"step": model.step}
        if named:
            print(f"the weights of step {model.step}")
    print(strict_json(dataclasses.asdict(drawn) | named) if parser.wants_json else printable(drawn.completion))


def trust_command(arguments: list[str]) -> None:
    parser = Parser("rlx trust RUN")
    parser.add_argument("run", metavar="RUN", help="A run or a sweep, whose Python files you have read.")
    files = trust(parser.read(arguments)["run"])
    print(printable("\n".join(f"trusted {file}" for file in files) or "it names no Python file"))


def list_command(arguments: list[str]) -> None:
    parser = Parser("rlx list [--json]")
    parser.add_json()
    parser.read(arguments)
    if parser.wants_json:
        print(strict_json(catalog.names()))
    else:
        for kind, names in catalog.names().items():
            print(f"{kind}: {', '.join(names)}")


def _model_parser(usage: str) -> Parser:
    parser = Parser(usage)
    parser.add_argument("model", metavar="MODEL", help=TrainOptions.model_fields["model"].description)
    parser.add_checkpoint()
    parser.add_options("devices", schema_with_only(TrainOptions, "shard_weights"))
    parser.add_json()
    return parser


def _load(options: dict[str, Any]) -> Any:
    """Open the model, and take the options that choose it out of `options`."""
    return load(options.pop("model"), options.pop("checkpoint", None), shard_weights=options.pop("shard_weights", None))


def export_command(arguments: list[str]) -> None:
    parser = Parser("rlx export RUN DIR [options]")
    add = parser.add_argument
    add("run", metavar="RUN", help="A run folder.")
    add("out", metavar="DIR", help="A new or empty folder, for a model that transformers loads.")
    parser.add_checkpoint()
    add("--adapter", action="store_true", help="Write a LoRA run's adapter for PEFT, and not the merged weights.")
    print(printable(str(export(**parser.read(arguments)))))


def collect_command(arguments: list[str]) -> None:
    parser = Parser("rlx collect RUN FILE.npz [options]")
    parser.add_argument("run", metavar="RUN", help="The folder of a control run.")
    parser.add_argument("out", metavar="FILE.npz", help="A new file, for transitions with D4RL's keys.")
    parser.add_checkpoint()
    parser.add_options("collection", CollectOptions)
    options = parser.read(arguments)
    with output_to_stderr():
        path = collect(**options)
    print(printable(str(path)))
