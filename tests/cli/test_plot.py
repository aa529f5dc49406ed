from pathlib import Path
from xml.etree import ElementTree

import pytest

from rlx.cli.plot import plot_command
from rlx.errors import UserError
from rlx.runs.folder import CONFIG, CURVES, METRICS, RunFolder


@pytest.fixture(autouse=True)
def two_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lr in (("a", 1), ("b", 2)):
        folder = RunFolder(name)
        folder.path.mkdir()
        folder.write(CONFIG, f"algorithm: grpo\nlr: {lr}\n")
        folder.write(CURVES, "the run's own")
        folder.write_rows(METRICS, [{"step": 1, "reward": 0.5, "step_time": 1.0}])
        folder.write_summary({"steps": 1, "start": {"pass@1": 0.1}, "final": {"pass@1": 0.2}})


@pytest.mark.parametrize(
    ("flags", "stem"),
    [
        ("--metric eval/pass@1 --over lr", "a/plot-eval_pass@1-lr"),
        ("--metric reward --x time --smooth 2 --labels A B --out paper/lr0.1.pdf", "paper/lr0.1"),
    ],
)
def test_a_png_a_pdf_and_an_svg_are_written_and_named(capsys, flags, stem):
    plot_command(["a", "b", *flags.split()])
    assert capsys.readouterr().out.split() == [f"{stem}.png", f"{stem}.pdf", f"{stem}.svg"]
    assert Path(f"{stem}.png").read_bytes().startswith(b"\x89PNG")
    assert b"/FontFile2" in Path(f"{stem}.pdf").read_bytes()
    assert ElementTree.parse(f"{stem}.svg").getroot().tag.endswith("svg")
    assert Path("a/curves.png").read_text() == "the run's own"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: DIR"),
        ("a missing", "missing holds no run"),
        ("a --metrics reward", "did you mean --metric"),
        ("a --out a/config.yaml/figure", "cannot write"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        plot_command(arguments.split())
