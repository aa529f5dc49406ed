"""The `rlx` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from rlx.errors import Interrupted, RunFailed, UserError, exit_soon

# The module that holds each command, and what it does.
_COMMANDS = {
    "train": ("train", "train a policy with an algorithm"),
    "sweep": ("sweep", "train over algorithms, options and seeds, and rank the results"),
    "plot": ("plot", "draw runs or sweeps as PNG, PDF and SVG"),
    "view": ("view", "write one page with the curves and rollouts of runs or sweeps"),
    "eval": ("models", "score a model on a task or a data file, or a control run"),
    "sample": ("models", "continue a prompt"),
    "label": ("label", "have pairs of a model's answers compared, for dpo and reward-model"),
    "revise": ("label", "have a model critique and revise answers by principles, for sft"),
    "export": ("models", "write a run's model for transformers, or its adapter for PEFT"),
    "collect": ("models", "write a control run's episodes as an .npz file, for the offline methods"),
    "score": ("inspect", "audit a reward on answers that you wrote"),
    "credit": ("inspect", "show one episode of a run, with each turn's credit"),
    "library": ("inspect", "list the right answers that a ppo-hsc run has kept"),
    "trust": ("models", "allow the Python files that came with someone else's run"),
    "list": ("models", "name the algorithms, tasks, environments, models and rewards"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its status: 2 for a user's mistake, 1 for a failed run, 128 + N after signal N."""
    parser = argparse.ArgumentParser(
        prog="rlx",
        usage="rlx COMMAND [options]",
        description="Reinforcement learning for language models and control. See `rlx COMMAND --help` for options.",
        epilog="commands:\n" + "\n".join(f"  {name:9}{purpose}" for name, (_, purpose) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", metavar="COMMAND", choices=_COMMANDS, help=argparse.SUPPRESS)
    owns_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        module = importlib.import_module(f"rlx.cli.{_COMMANDS[command][0]}")  # Only now, since it imports JAX.
        getattr(module, f"{command}_command")(arguments[1:])
    except UserError as error:
        return _stop(f"error: {error}", 2)
    except RunFailed as error:
        from rlx.parallel import hosts

        return hosts.leave(_stop(f"error: {error}", 1))
    except KeyboardInterrupt as stop:
        message, number = (str(stop), stop.signal_number) if isinstance(stop, Interrupted) else ("interrupted", 2)
        if owns_process:
            exit_soon(128 + number)
        return _stop(message, 128 + number)
    except BrokenPipeError:  # As after `| head`. Python would meet it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _stop(message: str, status: int) -> int:
    from rlx.io.console import printable
    from rlx.io.credentials import scrubbed

    print(f"rlx: {printable(scrubbed(message))}", file=sys.stderr)
    return status
