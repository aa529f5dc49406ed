"""Flags made from option schemas. The parser only collects text, which the API then checks."""

import argparse
import contextlib
import os
import sys
import typing
from collections.abc import Iterator
from typing import Any, Literal, NoReturn

from rlx.config.schema import Options, Values, flag
from rlx.errors import UserError, suggestion
from rlx.io.credentials import scrubbed
from rlx.runs.saved import run_options


class Parser(argparse.ArgumentParser):
    """A parser that returns only the flags that were typed, so that they can override a file's options."""

    def __init__(self, usage: str, add_help: bool = True) -> None:
        super().__init__(usage=usage, add_help=add_help, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self.wants_json = False

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    @classmethod
    def peek(cls, arguments: list[str], *names: str) -> dict[str, Any]:
        """Read only the flags that decide which further flags exist."""
        parser = cls("", add_help=False)
        for name in names:
            parser.add_argument(flag(name))
        return vars(parser.parse_known_args(arguments)[0])

    def add_folder_options(self, kind: str) -> None:
        self.add_argument("--out", metavar="DIR", help=f"The {kind}'s folder. Default: a new one under runs/.")
        self.add_argument("--config", metavar="FILE.yaml", help="Options from a file. Flags override them.")
        self.add_argument("--resume", action="store_true", help=f"Carry on the {kind} in --out, or start it.")
        self.add_argument("--quiet", action="store_true", help="Show no progress.")
        self.add_argument("--callbacks", nargs="+", metavar="FILE.py:FUNC", help="Call these after each step of a run.")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="Print one JSON object, and nothing else.")

    def add_checkpoint(self) -> None:
        self.add_argument(
            "--checkpoint", metavar="last|best|STEP", help="Which of a run's weights. Default: its final ones."
        )

    def add_other_flags(self, arguments: list[str]) -> None:
        """Accept one value for every flag in `arguments` that has not been declared."""
        for name in {word.partition("=")[0] for word in arguments if word.startswith("--") and word[2:3].isalpha()}:
            if name not in self._option_string_actions and name not in (flag(a.dest) for a in self._actions):
                self.add_argument(name, nargs="?", const=True, help=argparse.SUPPRESS)

    def add_options(self, title: str, schema: type[Options], description: str | None = None) -> None:
        """Add a flag for each option of `schema`, unless it has one already."""
        group = self.add_argument_group(title, description and description.replace("%", "%%"))
        for name, field in schema.model_fields.items():
            if flag(name) in self._option_string_actions:
                continue
            text = field.description or ""
            if not (field.is_required() or field.default is None or repr(field.default) == "[]"):
                text += f" Default: {scrubbed(field.default, name)}."
            group.add_argument(flag(name), help=text.replace("%", "%%"), **_how_to_read(field.annotation))

    def hide(self, name: str) -> None:
        self._option_string_actions[flag(name)].help = argparse.SUPPRESS

    def model_options(self, arguments: list[str]) -> Values:
        """Return the options of the run that is given as MODEL, which decide what task flags there are."""
        asks_for_help = {"-h", "--help"} & {*arguments}
        return {} if asks_for_help else run_options(getattr(self.parse_known_args(arguments)[0], "model", None))

    def read(self, arguments: list[str]) -> dict[str, Any]:
        """Return the options that were typed. Whether --json was among them is left in `wants_json`."""
        known, others = self.parse_known_args(arguments)
        if others:
            name = next((word for word in others if word.startswith("--")), others[0]).partition("=")[0]
            raise UserError(f"unknown option {name}{suggestion(name, self._option_string_actions)}")
        self.wants_json = vars(known).pop("json", False)
        return vars(known)


def _how_to_read(annotation: Any) -> dict[str, Any]:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin in (list, tuple):
        return {"action": "extend", "nargs": "+", **_how_to_read(members[0])}
    if origin is Literal:
        return {"metavar": "|".join(map(str, members))}
    if members:  # Annotated, or optional.
        return _how_to_read(members[0])
    return {"metavar": {int: "N", float: "X"}.get(annotation, "TEXT")}


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep what a user's code prints, or a program that it starts, out of the results."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
