import importlib
import sys

import pytest

import experiments

FIGURE = '''"""A toy figure.

Its caption.
"""
import pandas as pd
import rlx
from experiments.harness.values import average, level
from experiments.harness.verdicts import Criterion, Precondition

CLAIM, SOURCE = "It rises.", "a paper"
PRECONDITIONS = {{"acted": Precondition("the push", average("push"), above=0.5)}}
CRITERIA = {{"rise": Criterion("the |rise|", level("rise"), above=0)}}
SETTINGS = {{size: {{"seeds": 3, "points": points}} for size, points in {sizes}.items()}}

def measure(trial, points):
    {first}
    rises = [float(rise) for rise in {rises!r}.split()][: len(trial.seeds)]
    return pd.DataFrame({{"seed": trial.seeds, "rise": rises, "push": {push}, "pilot": trial.pilot_seeds[-1]}})

def draw(figure, values):
    figure.set_size_inches(1, 1)
'''


@pytest.fixture
def add_figure(tmp_path, monkeypatch):
    """Swaps the real figures for a folder of toys, and drops one file into it."""
    folder, added = tmp_path / "toys", []
    folder.mkdir()
    for module in ("__main__", "gallery", "harness.running"):
        importlib.import_module(f"experiments.{module}")
    monkeypatch.setattr(experiments, "__path__", [str(folder)])
    monkeypatch.chdir(tmp_path)

    def add(stem="toy", rises="9 10 11", push=1, first="pass", large=False):
        sizes = {"quick": 2, "full": 3} | ({"large": 4} if large else {})
        (folder / f"{stem}.py").write_text(FIGURE.format(rises=rises, push=push, first=first, sizes=sizes))
        importlib.invalidate_caches()
        added.append(f"experiments.{stem}")

    yield add
    for module in added:
        sys.modules.pop(module, None)
