"""`rlx credit`, `rlx library` and `rlx score`, which print tables."""

import math

from rich.table import Table

from rlx.api.inspect import credit, library
from rlx.api.score import ScoreOptions, score
from rlx.cli.flags import Parser, output_to_stderr
from rlx.errors import UserError
from rlx.io.console import excerpt, plain_console, printable
from rlx.runs.folder import strict_json


def credit_command(arguments: list[str]) -> None:
    parser = _parser("rlx credit RUN [--episode N] [--json]")
    parser.add_argument("--episode", type=int, metavar="N", help="Which to show. Default: the longest that succeeded.")
    options = parser.read(arguments)
    with output_to_stderr():
        turns = credit(options["run"])
    if turns.empty:
        raise UserError("no episode had room for a turn")
    number = options.get("episode", turns.sort_values(["success", "turn"], kind="stable")["episode"].iloc[-1])
    if (shown := turns[turns["episode"] == number]).empty:
        raise UserError(f"--episode takes 0 to {turns['episode'].max()}, not {number}")
    about = shown[["episode", "prompt", "success"]].head(1).to_dict("records")[0]
    shown = shown.drop(columns=list(about))
    if parser.wants_json:
        return print(strict_json({**about, "turns": shown.to_dict("records")}))
    table = Table(*shown.columns, box=None, pad_edge=False)
    for turn, action, observation, *numbers in shown.itertuples(index=False):
        table.add_row(str(turn), excerpt(action), excerpt(observation), *(f"{x:.3f}" for x in numbers))
    print(printable(f"episode {number}, which {'succeeded' if about['success'] else 'failed'}: {about['prompt']}"))
    plain_console(stderr=False).print(table)


def library_command(arguments: list[str]) -> None:
    parser = _parser("rlx library RUN [--json]")
    options = parser.read(arguments)
    with output_to_stderr():
        members = library(options["run"])
    if parser.wants_json:
        return print(strict_json({"members": members.to_dict("records")}))
    print(f"{len(members)} right answers")
    for prompt, answers in members.groupby(members["prompt"].map(str), sort=False)["completion"]:
        print(printable("\n".join([f"\n{prompt}", *(f"  {answer!r}" for answer in answers)])))


def _parser(usage: str) -> Parser:
    parser = Parser(usage)
    parser.add_argument("run", metavar="RUN", help="A run folder.")
    parser.add_json()
    return parser


def score_command(arguments: list[str]) -> None:
    parser = Parser("rlx score FILE --reward NAME|FILE.py:FUNC ... [options]")
    parser.add_argument("data", metavar="FILE", help="A data file with a `prompt` and a `completion` in each row.")
    parser.add_json()
    parser.add_options("rewards and columns", ScoreOptions)
    options = parser.read(arguments)
    with output_to_stderr():
        scores = score(**options)
    if parser.wants_json:
        print(strict_json({"answers": scores.to_dict("records")}))
        return
    console = plain_console(stderr=False)
    for _, group in scores.groupby("group"):
        console.print(f"prompt: {excerpt(group['prompt'].iloc[0])}", soft_wrap=True)
        table = Table("answer", *map(str, range(1, len(group) + 1)), box=None, pad_edge=False)
        for number, text in enumerate(group["completion"], 1):
            console.print(f"  {number}: {excerpt(text)}", soft_wrap=True)
        for name in (name for name in group.columns if name.startswith("rewards/")):
            table.add_row(printable(name.removeprefix("rewards/")), *map(_number, group[name]))
        for gate in dict.fromkeys(gate for failed in group["failed_gates"] for gate in failed):
            table.add_row(printable(f"gate {gate}"), *("failed" if gate in x else "-" for x in group["failed_gates"]))
        for name in group.loc[:, "total":].columns:  # With the rank, and each algorithm's advantage.
            table.add_row(name.replace("_", " "), *map(_number, group[name]))
        console.print("", table, "")


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{round(value, 3):g}"
