"""Update the table of verdicts in docs/figures.md from the results in docs/figures/, or check them all."""

import argparse
import json
import math
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from experiments.harness import catalog, record
from rlx import UserError

PAGE = catalog.COMMITTED.with_suffix(".md")

_INDEX = re.compile(r"^\| figure \|.*\n(\|.*\n)*", re.MULTILINE)


def results(folder: Path) -> list[record.Record]:
    found = []
    for path in sorted(folder.glob("*.json")):
        try:
            result = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not JSON: {error}") from error
        if path.stem not in catalog.files():
            raise UserError(f"{path} belongs to no figure in experiments/")
        if result["verdict"] is None:
            raise UserError(f"{path} is from a --quick run, which the gallery does not show")
        found.append(result)
    return found


def differences(folder: Path) -> Iterator[str]:
    """Judge every result again from what is stored with it, and name whatever comes out otherwise."""
    for result in results(folder):
        name = result["name"]
        if missing := [file for file in (f"{name}.csv", f"{name}.png") if not (folder / file).is_file()]:
            yield f"{name}: {missing[0]} is missing"
            continue
        if record.UNCOMMITTED in result["commits"]:
            yield f"{name}: it was made with {record.UNCOMMITTED}"
        again = record.derived(name, result["size"], record.read_values(folder / f"{name}.csv"))
        yield from _compare(name, {key: result.get(key) for key in again}, json.loads(json.dumps(again)))
    if PAGE.read_text(encoding="utf-8") != page(folder):
        yield f"the table in {PAGE.name} is out of date: run python -m experiments.gallery"


def _compare(where: str, stored: Any, again: Any) -> Iterator[str]:
    if isinstance(stored, list) and isinstance(again, list):
        stored, again = dict(enumerate(stored)), dict(enumerate(again))
    if isinstance(stored, dict) and isinstance(again, dict):
        for key in {**stored, **again}:
            yield from _compare(f"{where}/{key}", stored.get(key), again.get(key))
    elif stored != again and not (type(stored) is type(again) is float and math.isclose(stored, again, rel_tol=1e-6)):
        yield f"{where}: {stored!r} is stored, and {again!r} follows from the values and the figure's file"


def page(folder: Path) -> str:
    """Return the written page, with its table of verdicts brought up to date."""
    rows = []
    for result in results(folder):
        check = min(result["checks"].values(), key=lambda check: check["verdict"] != result["verdict"])
        link = f"[{result['name']}](#{result['name']})"
        effect = f"{check['quantity']}: **{record.value_in_words(check)}**"
        rows.append((link, result["claim"], effect, record.interval_in_words(check), result["verdict"]))
    index = table(("figure", "claim", "effect", "95% interval", "verdict"), rows)
    return _INDEX.sub(lambda _: index, PAGE.read_text(encoding="utf-8"))


def sections(folder: Path) -> str:
    """Return a section for each figure, which the manual adds to the page when it is built."""
    return "\n".join(map(_section, results(folder)))


def _section(result: record.Record) -> str:
    name, (title, caption) = result["name"], catalog.describe(result["name"])
    conditions, checks = (
        record.preconditions_in_words(result["preconditions"]),
        record.checks_in_words(result["checks"]),
    )
    paragraphs = [
        f"## {name}",
        textwrap.fill(f"**Claim** ({result['source']}): {result['claim']}", 120, break_on_hyphens=False),
        f"**Verdict: {result['verdict']}.**",
        f"![{title}](figures/{name}.png)",
        caption,
        *(f"Unequal by design, in `{what}`: {reason}" for what, reason in result["unequal"].items()),
        table(("precondition", "needs", "measured", "outcome"), conditions) if conditions else "",
        table(("check", "the claim needs", "measured", "verdict"), checks),
        f"{_cost(result)}\n[Code](../experiments/{catalog.files()[name].name}), [values](figures/{name}.csv), "
        f"[setting and result](figures/{name}.json).",
    ]
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs if paragraph) + "\n"


def _cost(result: record.Record) -> str:
    hardware, seconds = result["hardware"], result["seconds"]
    command = f"python -m experiments {result['name']}" + " --large" * (result["size"] == "large")
    time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
    time += f" in {result['sittings']} sittings" if result.get("sittings", 1) > 1 else ""
    machine = f"{hardware['cpu_cores']} CPU core{'s' * (hardware['cpu_cores'] > 1)}"
    machine = machine if hardware["device"] == "cpu" else f"{hardware['device_count']} x {hardware['device']}"
    commits = " and ".join(f"`{commit[:7]}`" for commit in result["commits"])
    return f"`{command}` took {time} on {machine}, at commit {commits}, with JAX {result['versions']['jax']}."


def table(header: tuple[str, ...], rows: list) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 1 if the check finds a difference, and 2 for a result that cannot be read."""
    parser = argparse.ArgumentParser(prog="python -m experiments.gallery", description=__doc__)
    parser.add_argument("--check", action="store_true", help="recompute every verdict, and train and write nothing")
    is_check = parser.parse_args(arguments).check
    try:
        if not is_check:
            PAGE.write_text(page(catalog.COMMITTED), encoding="utf-8")
            print(f"wrote {PAGE}")
            return 0
        found = list(differences(catalog.COMMITTED))
    except UserError as error:
        parser.exit(2, f"experiments: error: {error}\n")
    print("\n".join(found) or f"all {len(results(catalog.COMMITTED))} verdicts follow from their values")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
