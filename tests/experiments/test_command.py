import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest

from experiments.__main__ import main
from experiments.harness import catalog, record

ROOT = Path(__file__).parents[2]


def read(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


MARGIN = 4.3027 / 3**0.5  # Student's t at 2 degrees of freedom, for three values a unit apart.


@pytest.mark.parametrize(
    ("toy", "interval", "verdict"),
    [
        ({"rises": "9 10 11"}, [10 - MARGIN, 10 + MARGIN], "reproduced"),
        ({"rises": "9 10 11", "push": 0.5}, [10 - MARGIN, 10 + MARGIN], "not tested"),
        ({"rises": "9 10 11", "push": "float('nan')"}, [10 - MARGIN, 10 + MARGIN], "not tested"),
        ({"rises": "1 2 3"}, [2 - MARGIN, 2 + MARGIN], "inconclusive"),
        ({"rises": "9 10 nan"}, [None, None], "inconclusive"),
        ({"rises": "-9 -10 -11"}, [-10 - MARGIN, -10 + MARGIN], "not reproduced"),
    ],
)
def test_a_dropped_in_file_is_run_and_judged(add_figure, capsys, toy, interval, verdict):
    add_figure("my_toy", **toy)
    assert main(["my-toy", "--out", "out"]) == 0
    result = read("out/my-toy.json")
    assert (result["claim"], result["source"], result["setting"]) == ("It rises.", "a paper", {"seeds": 3, "points": 3})
    assert (result["checks"]["rise"]["interval"], result["verdict"]) == (pytest.approx(interval, abs=1e-3), verdict)
    assert {"commits", "versions", "hardware", "seconds"} < set(result)
    for kind, mark in (("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<svg")):
        assert mark in Path(f"out/my-toy.{kind}").read_bytes()
    assert f"my-toy: {verdict}\n" in capsys.readouterr().out


def test_each_setting_is_judged_on_seeds_of_its_own_which_no_pilot_has(add_figure):
    add_figure(large=True)
    seeds = []
    for number, size in enumerate(([], [], ["--large"])):
        assert main(["toy", *size, "--out", str(number)]) == 0
        values = pandas.read_csv(f"{number}/toy.csv")
        assert values["seed"].min() > values["pilot"].max()
        seeds.append(set(values["seed"]))
    assert seeds[0] == seeds[1] and not seeds[0] & seeds[2]


def test_seeds_keep_every_digit_beside_rows_that_have_none(add_figure):
    add_figure(first="return pd.DataFrame({'seed': [98765430, 98765431, 98765432, None], 'rise': 1, 'push': 1})")
    assert main(["toy", "--out", "out"]) == 0
    assert pandas.read_csv("out/toy.csv")["seed"].nunique() == 3


def test_a_pilot_shows_the_preconditions_and_no_effect(add_figure, capsys):
    add_figure(push=0.25, first="assert trial.is_pilot")
    assert main(["toy", "--pilot", "--out", "out"]) == 0
    assert capsys.readouterr().out == "toy, on pilot seeds:\n  the push: 0.25, needs above 0.5: not met\n"
    assert not list(Path("out").glob("toy.*"))


def test_a_resumed_figure_records_every_sitting(add_figure, monkeypatch):
    add_figure(first="if not (mark := trial.folder / 'begun').exists(): mark.touch(); raise KeyboardInterrupt")
    monkeypatch.setattr(record, "commit", iter("ab").__next__)
    monkeypatch.setattr("experiments.harness.running.time", SimpleNamespace(perf_counter=iter([0, 5, 20, 27]).__next__))
    assert [main(["toy", "--out", "out"]) for _ in range(2)] == [130, 0]
    result = read("out/toy.json")
    assert (result["commits"], result["seconds"], result["sittings"]) == (["a", "b"], 12, 2)


def test_a_figure_is_drawn_again_without_being_measured(add_figure, monkeypatch):
    add_figure()
    assert (main(["toy", "--redraw", "--out", "out"]), main(["toy", "--out", "out"])) == (2, 0)
    Path("out/toy.pdf").unlink()
    monkeypatch.setattr(catalog.load("toy"), "measure", None)
    assert main(["toy", "--redraw", "--out", "out"]) == 0 and Path("out/toy.pdf").exists()


def test_a_quick_run_has_no_verdict_and_spares_the_full_result(add_figure):
    add_figure()
    assert main(["toy"]) == main(["toy", "--quick"]) == 0
    quick = read("runs/figures/quick/toy.json")
    assert (quick["setting"]["points"], quick["verdict"], quick["checks"]["rise"]["verdict"]) == (2, None, None)
    assert read("runs/figures/full/toy.json")["verdict"] == "reproduced"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["toys"], "did you mean toy?"),
        (["toy", "--large"], "no --large size"),
        (["toy", "--out", "toys/toy.py"], "cannot write in --out"),
        (["toy", "--out", "gs://bucket"], "local folder"),
        (["toy", "--quick", "--out", "toys/../gallery"], "takes no --quick run"),
        (["toy", "--out", "gallery"], "commit the code first"),
    ],
)
def test_mistakes_are_named_before_anything_runs(add_figure, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(catalog, "COMMITTED", Path("gallery").resolve())
    monkeypatch.setattr(record, "commit", lambda: record.UNCOMMITTED)
    add_figure(first="raise AssertionError")
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["toys"]


@pytest.mark.parametrize("arguments", [[], ["all", "--list"], ["all", "--quick", "--large"]])
def test_arguments_that_conflict_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_all_large_says_what_it_skips(add_figure, capsys):
    add_figure("big", large=True)
    add_figure("small")
    assert main(["all", "--large", "--out", "out"]) == 0
    assert "skipped, with no --large size: small\n" in capsys.readouterr().out
    assert [path.name for path in Path("out").glob("*.json")] == ["big.json"]
    assert read("out/big.json")["setting"]["points"] == 4


@pytest.mark.parametrize(
    ("error", "status", "message", "goes_on"),
    [
        ("rlx.UserError('no data')", 2, "broken: no data", True),
        ("rlx.RunFailed('diverged')", 1, "broken: diverged", True),
        ("KeyboardInterrupt", 130, "interrupted", False),
        ("rlx.errors.Interrupted('stopped', 15)", 143, "interrupted", False),
    ],
)
def test_a_figure_that_stops_gives_a_message(add_figure, capsys, error, status, message, goes_on):
    add_figure("broken", first=f"raise {error}")
    add_figure("sound")
    assert main(["all", "--out", "out"]) == status
    assert message in capsys.readouterr().err
    assert [path.name for path in Path("out").glob("*.json")] == (["sound.json"] if goes_on else [])


def test_the_list_waits_for_no_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "experiments", "--list"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    titles = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert titles["clip-objective"] == "PPO's clipped objective and its gradient"
    assert not {"bench", "gallery", "harness"} & set(titles)
    assert not {"jax", "numpy", "matplotlib"} & set(done.stderr.split())


@pytest.mark.learning
@pytest.mark.parametrize("name", catalog.files())
def test_every_figure_runs_quickly(name, tmp_path, users_environment):
    command = [sys.executable, "-m", "experiments", name, "--quick", "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, env=users_environment | {"HF_HUB_OFFLINE": "1"}, check=True)
    result = read(tmp_path / f"{name}.json")
    assert result["verdict"] is None
    assert result["checks"]
    assert len((tmp_path / f"{name}.csv").read_text().splitlines()) > 1
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
