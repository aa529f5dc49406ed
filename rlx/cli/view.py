"""`rlx view`."""

from rlx.cli.flags import Parser
from rlx.io.console import printable
from rlx.viewer.view import view


def view_command(arguments: list[str]) -> None:
    parser = Parser("rlx view DIR [DIR ...] [--out FILE.html]")
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", help="Runs, sweeps and folders of runs, finished or not.")
    add("--out", metavar="FILE.html", help="Where the page goes. Default: view.html in the first DIR.")
    options = parser.read(arguments)
    print(printable(str(view(options["folders"], out=options.get("out")))))
