"""Finds the figures: every file directly in experiments/, but for the gallery and the benchmarks."""

import ast
import importlib
from pathlib import Path
from types import ModuleType

import experiments

ROOT = Path(__file__).resolve().parents[2]
COMMITTED = ROOT / "docs" / "figures"


def files() -> dict[str, Path]:
    """By name: `clip-objective` is clip_objective.py."""
    found = (path for folder in experiments.__path__ for path in Path(folder).glob("[a-z]*.py"))
    return {
        path.stem.replace("_", "-"): path
        for path in sorted(found)
        if path.stem != "gallery" and not path.stem.startswith("bench")
    }


def describe(name: str) -> tuple[str, str]:
    """The title and the caption in a figure's docstring, read without waiting for its imports."""
    docstring = ast.get_docstring(ast.parse(files()[name].read_bytes())) or name
    title, _, caption = docstring.partition("\n")
    return title.removesuffix("."), caption.strip()


def load(name: str) -> ModuleType:
    return importlib.import_module(f"experiments.{files()[name].stem}")
