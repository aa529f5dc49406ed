"""Runs a figure, and writes DIR/NAME.csv (each seed's values), NAME.json (the verdict), and a PNG, PDF and SVG."""

import argparse
import difflib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import rlx
from experiments.harness import catalog, record
from experiments.harness.compiling import compile_sooner


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status: 2 for a user's mistake, 1 for a failed run, 128 + N after signal N, 0 for any verdict."""
    options = _parser().parse_args(arguments)
    if options.size == "quick":  # Nearly all of its time is compiling. JAX reads this when a figure imports it.
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    compile_sooner()
    try:
        if options.list:
            return _list()
        out = _folder(options.out, options.size)
        return max((_run(name, options, out) for name in _chosen(options.name, options.size)), default=0)
    except rlx.UserError as error:
        return _stop(f"error: {error}", 2)
    except KeyboardInterrupt as stop:
        return _stop("interrupted; the same command resumes any training", 128 + getattr(stop, "signal_number", 2))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        usage="%(prog)s --list | NAME | all [--quick | --large] [--pilot | --redraw] [--out DIR]",
        description=__doc__,
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("name", nargs="?", metavar="NAME", help="a figure, or all")
    what.add_argument("--list", action="store_true", help="name the figures")
    sizes = parser.add_mutually_exclusive_group()
    for size, purpose in (("quick", "check the code, and give no verdict"), ("large", "sized for an accelerator")):
        sizes.add_argument(f"--{size}", dest="size", action="store_const", const=size, default="full", help=purpose)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--pilot", action="store_true", help="measure only the preconditions, on the pilot seeds")
    instead.add_argument("--redraw", action="store_true", help="draw the values in DIR again, and train nothing")
    parser.add_argument("--out", metavar="DIR", help="default: runs/figures/full, quick or large")
    return parser


def _list() -> int:
    width = max(map(len, catalog.files()))
    for name in catalog.files():
        print(f"{name:{width}}  {catalog.describe(name)[0]}")
    return 0


def _folder(out: str | None, size: str) -> Path:
    if out is None:
        return Path("runs", "figures", size)
    if not out or "://" in out:
        raise rlx.UserError(f"--out must name a local folder, not {out!r}")
    folder = Path(out).expanduser()
    if size == "quick" and folder.resolve().is_relative_to(catalog.COMMITTED):
        raise rlx.UserError(f"{out} holds the gallery, which takes no --quick run: choose another --out")
    return folder


def _chosen(name: str, size: str) -> list[str]:
    names = list(catalog.files())
    if name in names:
        return [name]
    if name != "all":
        hint = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(name, names, n=1))
        raise rlx.UserError(f"no figure is named {name!r}{hint}; --list names them")
    skipped = [name for name in names if size not in catalog.load(name).SETTINGS]
    if skipped:
        print(f"skipped, with no --{size} size: {', '.join(skipped)}")
    return [name for name in names if name not in skipped]


def _run(name: str, options: argparse.Namespace, out: Path) -> int:
    """One figure's failure does not keep `all` from the others."""
    from experiments.harness import running  # It imports JAX.

    try:
        if options.pilot:
            _report(f"{name}, on pilot seeds:", record.preconditions_in_words(running.pilot(name, options.size, out)))
        elif options.redraw:
            running.redraw(name, out)
            print(f"wrote {out / name}.png, .pdf and .svg")
        else:
            result = running.run(name, options.size, out)
            rows = record.preconditions_in_words(result["preconditions"]) + record.checks_in_words(result["checks"])
            _report(f"{name}: {result['verdict'] or 'no verdict from --quick'}", rows if result["verdict"] else [])
            print(f"  wrote {out / name}.csv, .json, .png, .pdf and .svg", flush=True)
    except rlx.UserError as error:
        return _stop(f"error: {name}: {error}", 2)
    except (rlx.RunFailed, OSError) as error:
        return _stop(f"error: {name}: {error}", 1)
    return 0


def _report(heading: str, rows: Sequence[Sequence[str]]) -> None:
    print(heading)
    for quantity, needs, measured, outcome in rows:
        print(f"  {quantity}: {measured}, needs {needs}: {outcome}", flush=True)


def _stop(message: str, status: int) -> int:
    print(f"experiments: {message}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
