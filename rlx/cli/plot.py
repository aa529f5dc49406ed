"""`rlx plot`."""

import re
from typing import Any

from rlx.cli.flags import Parser
from rlx.io import storage
from rlx.io.console import printable
from rlx.plots.plot import plot, save_figure


def plot_command(arguments: list[str]) -> None:
    parser = Parser("rlx plot DIR [DIR ...] [options]")
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", help="Runs, sweeps and folders of runs. They come first.")
    add("--metric", metavar="NAME", help="Such as reward or eval/pass@8. Default: the sweep's metric, or the score.")
    add("--x", metavar="step|tokens|time", help="What curves are drawn against. Default: step.")
    add("--over", metavar="OPTION", nargs="+", action="extend", help="Final results against one option, or two.")
    add("--labels", metavar="NAME", nargs="+", action="extend", help="A name for each DIR, or for each line.")
    add("--smooth", metavar="STEPS", type=int, help="Steps averaged into a point. Default: enough to be legible.")
    add("--out", metavar="FILE", help="Where the PNG, PDF and SVG go: a name, or a folder. Default: the first DIR.")
    options = parser.read(arguments)
    folders = options.pop("folders")
    out = options.pop("out", folders[0])
    axes = plot(folders, **options)
    is_folder = out.endswith("/") or storage.locate(out).is_dir()
    for path in save_figure(axes, storage.locate(out) / _default_name(options) if is_folder else out):
        print(printable(str(path)))


def _default_name(options: dict[str, Any]) -> str:
    """Name a figure by what was asked for, so that one kind of figure does not replace another."""
    words = ["plot", options.get("metric"), options.get("x"), *options.get("over", [])]
    return "-".join(re.sub(r"[^\w@]+", "_", word) for word in words if word)
