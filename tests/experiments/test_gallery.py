import json
from pathlib import Path

import pandas
import pytest

import rlx
from experiments import gallery
from experiments.__main__ import main
from experiments.harness import catalog, record


def test_every_committed_verdict_follows_from_what_is_stored(capsys):
    assert gallery.main(["--check"]) == 0, capsys.readouterr().out


@pytest.fixture
def toy_gallery(add_figure, monkeypatch):
    """A gallery with one result, whose figure would fail if it were run again."""
    monkeypatch.setattr(catalog, "COMMITTED", Path("out"))
    monkeypatch.setattr(gallery, "PAGE", Path("page.md"))
    monkeypatch.setattr(record, "commit", lambda: "0123456789")
    gallery.PAGE.write_text("Before.\n\n| figure |\n\nAfter.\n")
    add_figure(rises="-9 -10 -11")
    assert main(["toy", "--out", "out"]) == gallery.main([]) == 0
    monkeypatch.setattr(catalog.load("toy"), "measure", None)
    assert gallery.main(["--check"]) == 0


def change_record(change):
    change(result := json.loads(Path("out/toy.json").read_text()))
    Path("out/toy.json").write_text(json.dumps(result))


def change_values(**columns):
    pandas.read_csv("out/toy.csv").assign(**columns).to_csv("out/toy.csv", index=False)


def test_a_failed_claim_is_shown_as_one(toy_gallery):
    row = r"| [toy](#toy) | It rises. | the \|rise\|: **-10** | -12.5 to -7.52 | not reproduced |"
    assert f"{row}\n\nAfter." in gallery.PAGE.read_text()
    page = gallery.sections(Path("out"))
    assert r"| the \|rise\| | above 0 | -10 (-12.5 to -7.52) | not reproduced |" in page
    assert "| the push | above 0.5 | 1 | met |" in page
    assert "Its caption." in page and "took 0 s" in page and "`0123456`" in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: change_values(rise=[9, 10, 11]), "toy/verdict: 'not reproduced' is stored, and 'reproduced' follows"),
        (lambda: change_values(rise=[-9, -10, -11.1]), "toy/checks/rise/value"),
        (lambda: change_values(push=0), "'not tested' follows"),
        (lambda: change_record(lambda x: x["checks"]["rise"].update(interval=[-11, -9])), "toy/checks/rise/interval"),
        (lambda: change_record(lambda x: x.update(verdict="reproduced")), "toy/verdict"),
        (lambda: change_record(lambda x: x.update(commits=[record.UNCOMMITTED])), "uncommitted code"),
        (lambda: setattr(catalog.load("toy"), "CLAIM", "It soars."), "toy/claim"),
        (lambda: catalog.load("toy").SETTINGS["full"].update(points=9), "toy/setting/points"),
        (lambda: Path("out/toy.csv").unlink(), "toy.csv is missing"),
        (lambda: gallery.PAGE.write_text("| figure |\n"), "out of date"),
    ],
)
def test_the_check_finds_a_difference(toy_gallery, capsys, change, message):
    change()
    assert gallery.main(["--check"]) == 1
    assert message in capsys.readouterr().out


def test_a_quick_result_is_refused(add_figure):
    add_figure()
    main(["toy", "--quick", "--out", "out"])
    with pytest.raises(rlx.UserError, match="--quick"):
        gallery.page(Path("out"))
