import csv
from xml.etree import ElementTree

import pandas
import pytest
from markdown_it import MarkdownIt

import rlx
from rlx.io.console import plain_console
from rlx.runs.folder import METRICS, RunFolder
from rlx.runs.sweep_index import Entry, read_index, write_index
from rlx.sweeps.ranking import print_ranking, results_rows, write_results

REASON = "the loss is not finite at step 7"


def sweep(path, points, minimize=False):
    """A point is an arm, its options, and for each seed a score, None, "diverged" or "absent"."""
    entries = []
    for number, (arm, options, outcomes) in enumerate(points):
        for seed, outcome in enumerate(outcomes):
            folder = RunFolder(path / f"{number}-{seed}")
            entries.append(Entry(folder, folder.path.name, arm, "grpo", seed, options))
            if outcome != "absent":
                folder.path.mkdir()
            if outcome == "diverged":
                folder.write_summary({"steps": 6, "start": None, "final": None, "diverged": REASON})
            elif outcome != "absent":
                folder.write_summary({"steps": 2, "start": {"pass@1": 0.25}, "final": {"pass@1": outcome}})
                folder.write_rows(METRICS, [{"step": 1, "reward": 0.0}, {"step": 2, "reward": outcome}])
    write_index(path, entries, "pass@1", minimize)


def rows_of(file):
    with file.open(newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def printed(path, capsys):
    console = plain_console(stderr=False)
    console.width = 80
    print_ranking(path, console)
    return capsys.readouterr().out


def test_results_have_a_row_for_each_run(tmp_path):
    sweep(tmp_path, [("a", {"lr": 1e-5}, [0.5, "diverged"]), ("b", {"steps": 9}, ["absent", None])])
    write_results(tmp_path)
    assert (tmp_path / "results.csv").read_text().splitlines() == [
        "run,arm,algorithm,seed,lr,option/steps,status,steps,pass@1,start/pass@1,diverged",
        "0-0,a,grpo,0,1e-05,,finished,2,0.5,0.25,",
        f"0-1,a,grpo,1,1e-05,,diverged,6,,,{REASON}",
        "1-0,b,grpo,0,,9,unfinished,0,,,",
        "1-1,b,grpo,1,,9,finished,2,,0.25,",
    ]


def test_the_ranking_is_a_table_of_numbers(tmp_path):
    points = [("a", {"lr": 1}, [1, 2, 3]), ("a", {"lr": 2}, [11, 13, 15]), ("a", {"lr": 3}, [99, 99, "diverged"])]
    sweep(tmp_path, points)
    write_results(tmp_path)
    table = pandas.read_csv(tmp_path / "ranking.csv")
    assert table[["rank", "lr", "finished", "diverged", "mean", "verdict"]].values.tolist() == [
        [1, 2, 3, 0, 13, "best"],
        [2, 1, 3, 0, 2, "lower"],
        [3, 3, 2, 1, 99, "diverged"],
    ]
    margin = 4.3027 / 3**0.5  # Student's t at 2 degrees of freedom, on gaps of -10, -11 and -12.
    gap = table.loc[1, ["difference_low", "difference", "difference_high", "probability"]].tolist()
    assert gap == pytest.approx([-11 - margin, -11, -11 + margin, 0], abs=1e-4)


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", '=é,"\n'])
def test_users_text_is_no_formula_and_negative_numbers_stay_numbers(tmp_path, text):
    sweep(tmp_path, [(text, {"system_prompt": text, text: -0.5}, [-2.0])])
    write_results(tmp_path)
    for name, score in (("results.csv", "pass@1"), ("ranking.csv", "mean")):
        (row,) = rows_of(tmp_path / name)
        assert [row["arm"], row["system_prompt"], row[f"'{text}"], row[score]] == [f"'{text}"] * 2 + ["-0.5", "-2.0"]
    assert results_rows(read_index(tmp_path))[0]["arm"] == text


def test_the_ranking_is_written_for_a_paper(tmp_path):
    sweep(tmp_path, [("a", {"kl_coef": 1}, [1, 2, 3]), ("b", {}, [9, 9, "diverged"])])
    write_results(tmp_path)
    markdown, latex = ((tmp_path / name).read_text(encoding="utf-8") for name in ("ranking.md", "ranking.tex"))
    # Student's t is 4.303 at 2 degrees of freedom, and the standard error is 1 / sqrt(3).
    assert r"| 1 | a kl\_coef=1 | 2.000 ± 2.484 | 2.000 | 3/3 | best |" in markdown
    assert r"1 & a kl\_coef=1 & 2.000 $\pm$ 2.484 & 2.000 & 3/3 & best \\" in latex
    assert "#2 diverged on 1 of 3 seeds" in markdown and r"\#2 diverged on 1 of 3 seeds" in latex


@pytest.mark.parametrize(
    ("text", "in_latex"),
    [
        (r"\input{x} 5% #1", r"\textbackslash{}input\{x\} 5\% \#1"),
        ("a|b & <i>$x^2$</i>", r"a\textbar{}b \& \textless{}i\textgreater{}\$x\textasciicircum{}2\$\textless{}/i"),
        ("![a](b) *c* `d` --e &lt;", r"![a](b) *c* \textasciigrave{}d\textasciigrave{} -{}-e \&lt;"),
        ("two\n\nlines", r"two\textbackslash{}n\textbackslash{}nlines"),
    ],
)
def test_users_text_is_no_markup_in_a_papers_table(tmp_path, text, in_latex):
    sweep(tmp_path, [(text, {}, [1.0])])
    write_results(tmp_path)
    html = MarkdownIt().enable("table").render((tmp_path / "ranking.md").read_text(encoding="utf-8"))
    cell = ElementTree.fromstring(f"<page>{html}</page>").findall(".//td")[1]
    assert (cell.text, list(cell)) == (text.replace("\n", r"\n"), [])
    assert f"1 & {in_latex}" in (tmp_path / "ranking.tex").read_text(encoding="utf-8")


def test_the_table_says_what_is_noise_and_what_diverged(tmp_path, capsys):
    long = {"lr": 0.000123456, "group_size": 16, "prompt_template": "x" * 60}
    points = [
        ("[bold]a\x1b[2J", {}, [0.80, 0.82, 0.84]),
        ("b", long, [0.83, 0.78, 0.82]),
        ("c", {}, [0.30, 0.31, 0.34]),
        ("d", {}, [0.9, "diverged", 0.9]),
        ("e", {}, [None, "absent", "absent"]),
    ]
    sweep(tmp_path, points)
    text = printed(tmp_path, capsys)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in text.split("\n\n")[0].splitlines()}
    label, mean, _, margin, rest = rows["1"].split(maxsplit=4)
    assert (label, mean, rest) == (r"[bold]a\x1b[2J", "0.820", "0.820 3/3 best")
    assert float(margin) == pytest.approx(4.3027 * 0.02 / 3**0.5, abs=0.002)
    assert rows["2"].endswith("within noise") and rows["3"].endswith("worse")
    assert (rows["4"], rows["5"]) == ("d 0.900 0.900 2/3 diverged", "e - - 0/3 unscored")
    assert text.count("x") >= 60 and "…" not in text
    prose = " ".join(text.split())
    assert "#2 is within noise of #1" in prose and f"#4 diverged on 1 of 3 seeds (seed 1: {REASON})" in prose
    assert "1 of 15 runs ended with no value for pass@1" in prose and "2 of 15 runs did not finish" in prose


@pytest.mark.parametrize(
    ("first", "second", "phrases"),
    [
        ([0.9], [0.1], ["Too few seeds", "too few seeds"]),
        ([0.9, 0.9], [0.1, 0.1], ["Too few seeds"]),
        ([9e-5, 8e-5, 9e-5], [1e-5] * 3, ["lowest first", "0.0000100", "worse", "#1 beats every other"]),
        (["diverged"], ["absent"], ["none is the best"]),
    ],
)
def test_the_conclusion_fits_the_evidence(tmp_path, capsys, first, second, phrases):
    sweep(tmp_path, [("a", {}, first), ("b", {}, second)], minimize=True)
    text = printed(tmp_path, capsys)
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_a_sweeps_metrics_come_with_arm_seed_and_options(tmp_path):
    sweep(tmp_path, [("a", {"lr": 0.1}, [0.5, "absent"]), ("b", {"reward": ["x", "y"]}, ["diverged", 0.75])])
    table = rlx.results(tmp_path)
    assert list(table) == ["run", "arm", "seed", "lr", "option/reward", "step", "reward"]
    assert table[table["step"] == 2].astype(object).fillna("").values.tolist() == [
        ["0-0", "a", 0, 0.1, "", 2, 0.5],
        ["1-1", "b", 1, "", "[x,y]", 2, 0.75],
    ]
    assert list(rlx.results(tmp_path / "0-0")) == ["run", "step", "reward"]


def test_a_sweep_that_has_not_started_has_no_metrics(tmp_path):
    sweep(tmp_path, [("a", {"lr": 0.1}, ["absent"])])
    table = rlx.results(tmp_path)
    assert (len(table), list(table)) == (0, ["run", "arm", "seed", "lr", "step"])


def test_a_sweep_in_a_bucket_is_reported_like_one_on_disk(tmp_path, bucket):
    sweep(tmp_path, [("a", {"lr": 0.1}, [0.5, "diverged", "absent"])])
    for file in tmp_path.rglob("*.json*"):
        bucket.objects[f"bucket/sweep/{file.relative_to(tmp_path)}"] = file.read_bytes()
    write_results(tmp_path)
    write_results("gs://bucket/sweep")
    assert bucket.objects["bucket/sweep/results.csv"] == (tmp_path / "results.csv").read_bytes()
    assert rlx.results("gs://bucket/sweep")["reward"].tolist() == [0, 0.5]
    assert rlx.results("gs://bucket/sweep/0-0")["run"].tolist() == ["0-0"] * 2
