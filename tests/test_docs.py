"""The manual is complete, its commands parse, and its examples run. CONTRIBUTING.md says how a block is marked."""

import ast
import dataclasses
import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas
import pytest

import rlx
from docs import hooks
from rlx import control
from rlx.api import jobs
from rlx.api.catalog import ALGORITHMS, TASKS
from rlx.api.setup import METHODS, find_method, find_schemas
from rlx.cli import main
from rlx.cli.flags import Parser
from rlx.config.schema import flag, keyword_schema, parse
from rlx.models.architecture import SIZES
from rlx.parallel import hosts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = {page.stem: page.read_text(encoding="utf-8") for page in PAGES}
# Each of these pages uses what the earlier ones wrote.
NEWCOMERS_PATH = ("first-run", "own-data", "own-method", "own-loop", "first-sweep", "paper-figure")
AS_WRITTEN = ("README", "collapse")  # Tests of their own run these with all their steps.
FENCE = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    title: str
    code: str

    @property
    def is_self_contained(self):
        return self.language in ("sh", "python") and not self.title.startswith("Needs")


def blocks(page):
    return [Block(*found) for found in FENCE.findall(TEXT[page])]


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCE.sub("", TEXT[page]))]


def lines(script):
    return script.replace("\\\n", " ").splitlines()


def arguments(command):
    """Split an `rlx` command as bash does, with its quotes, braces and comments."""
    assert command.startswith("rlx "), f"only rlx commands are run, so give this block a title: {command}"
    command = command.replace("gs://", "bucket/")  # With --resume, even parsing would look in the bucket.
    return subprocess.check_output(["bash", "-c", rf"printf '%s\0' {command}"], text=True).split("\0")[1:-1]


def commands(page):
    """Find the `rlx` commands in a page's scripts, and those in its sentences that say more than a command's name."""
    script = [line for block in blocks(page) if block.language == "sh" for line in lines(block.code)]
    found = [re.search(r"'(rlx .*)'|(?:^| )(rlx .*)", line) for line in script]
    in_sentences = [x.replace("ALGO", "grpo") for x in spans(page) if re.fullmatch(r"rlx [a-z]+ .+", x)]
    return [match[1] or match[2] for match in found if match] + [x.replace("TASK", "sort") for x in in_sentences]


def status(words):
    try:
        return main(words)
    except SystemExit as stop:  # After --help.
        return stop.code


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Work in a folder that holds the examples, and the files that the manual tells its reader to save."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("runs"))
    for block in (block for page in TEXT for block in blocks(page) if re.fullmatch(r"\w+\.py", block.title)):
        Path(block.title).write_text(block.code)


@pytest.mark.parametrize("page", [page for page in TEXT if commands(page)])
def test_commands_parse(page, folder, monkeypatch, capsys):
    read = Parser.read

    def read_and_stop(parser, words):
        values = read(parser, words)
        for algorithm in [values["algorithm"]] if "algorithm" in values else values.get("algorithms", []):
            for schema in find_schemas(algorithm.rpartition("=")[2], values):
                parse(schema, values)
        raise SystemExit(0)

    monkeypatch.setattr(Parser, "read", read_and_stop)
    monkeypatch.setattr(Parser, "add_other_flags", lambda *_: None)  # With these, a sweep takes any flag at first.
    monkeypatch.setattr(hosts, "connect", lambda *_: None)
    assert [command for command in commands(page) if status(arguments(command)) != 0] == [], capsys.readouterr().err


def test_python_compiles_and_its_imports_resolve():
    for page in TEXT:
        for block in (block for block in blocks(page) if block.language == "python"):
            for node in ast.parse(block.code, page).body:
                is_import, line = isinstance(node, ast.Import | ast.ImportFrom), ast.unparse(node)
                if is_import and (block.is_self_contained or "rlx" in line):
                    exec(line, {})


def test_every_block_is_fenced_in_a_way_that_these_tests_read():
    for page, text in TEXT.items():
        assert not re.search(r"```|\n\n    \S", FENCE.sub("", text)), page
        assert {block.language for block in blocks(page)} <= {"sh", "python", "text", "json", "yaml", "diff"}, page


def test_the_python_names_in_sentences_exist():
    names = {name for page in TEXT for span in spans(page) for name in re.findall(r"\brlx(?:\.\w+)+", span)}
    for name in names:
        pkgutil.resolve_name(name.replace(".", ":", 1))


def own_schemas():
    factories = [*TASKS.values(), *control.ENVIRONMENTS.values()]
    return [*(find_schemas(name, {}).algorithm for name in ALGORITHMS), *(keyword_schema(x, ()) for x in factories)]


def test_the_flags_in_sentences_exist():
    known = {flag(name) for x in (*own_schemas(), *(x.options for x in METHODS)) for name in x.model_fields}
    known |= {word for parser in hooks.parsers().values() for word in parser._option_string_actions}
    known |= {"--scale", "--quick", "--large", "--logdir"}  # Of the manual's recipe, the figures and TensorBoard.
    known |= {"--size", "--task-seed", "--task-width"}  # Of reasoning-gym's tasks, whose own tests give them.
    known |= {flag(name) for name in find_schemas("dqn", {"env": "gymnasium:ID"}).problem.model_fields}
    known |= set(re.findall(r"--[a-z-]+", "".join(x.read_text() for x in ROOT.glob("experiments/*.py"))))
    named = {word for page in TEXT for span in spans(page) for word in re.findall(r"--[a-z][a-z-]*", span)}
    assert {word.replace("--no-", "--") for word in named - known} - known == set()


def test_every_method_has_a_section_and_a_place_in_the_tour():
    sections = [name for text in TEXT.values() for kind, name in hooks.MARKER.findall(text) if kind == "method"]
    assert sorted(sections) == sorted(ALGORITHMS)
    assert set(ALGORITHMS) - {span.removeprefix("rlx train ") for span in spans("tour")} == {"mix"}


def test_every_shared_option_is_in_a_table():
    tables = hooks.expand(TEXT["commands"])
    rows = [row for method in METHODS for row in hooks._option_rows(method.options)]
    assert [row for row in rows if hooks.gallery.table(row, []).splitlines()[0] not in tables] == []


def test_a_methods_section_shows_its_paper_formula_and_options():
    section = hooks.method("dpo")
    assert "[arXiv:2305.18290](https://arxiv.org/abs/2305.18290)" in section
    assert re.search(r"```text\n[^`]*log sigmoid[^`]*```", section)
    assert re.search(r"\| `--loss-type` \| sigmoid \| .* Choices: `sigmoid`, `ipo`\. \|", section)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", TEXT[page.stem])
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture
def few_steps(monkeypatch):
    """Cut down every run, whether a command, a sweep or Python starts it."""
    prepare = jobs.prepare

    def cut_down(algorithm, options, *others):
        cuts = {"steps": 2}
        if "model" in find_method(algorithm).options.model_fields:
            has_own_demonstrations = "warm_start_steps" in options or ".py:" in str(options.get("task"))
            cuts |= {"prompts_per_step": 4, "eval_prompts": 4, "warm_start_steps": 2 if has_own_demonstrations else 0}
        return prepare(algorithm, {**options, **cuts}, *others)

    monkeypatch.setattr(jobs, "prepare", cut_down)
    monkeypatch.setitem(SIZES, "tiny", dataclasses.replace(SIZES["tiny"], layers=1))


def examples(page):
    return [block for block in blocks(page) if block.is_self_contained]


@pytest.mark.learning
@pytest.mark.parametrize(
    "pages",
    [NEWCOMERS_PATH, *((page,) for page in TEXT if examples(page) and page not in (*NEWCOMERS_PATH, *AS_WRITTEN))],
    ids=lambda pages: pages[0],
)
def test_examples_run(pages, folder, few_steps):
    for block in (block for page in pages for block in examples(page)):
        if block.language == "python":
            exec(block.code, {"__name__": "__main__"})
        else:
            for command in lines(re.sub(r"--prompts \d+", "--prompts 64", block.code)):
                assert status(arguments(command)) == 0, command


def run_as_written(page):
    (example,) = [block for block in examples(page) if block.language == "python"]
    names = {}
    exec(example.code, names)
    return names["run"].summary


@pytest.mark.learning
def test_the_readmes_python_learns(folder):
    summary = run_as_written("README")
    assert summary["final"]["pass@1"] > summary["start"]["pass@1"]


@pytest.mark.learning
def test_the_control_pages_python_prints_what_it_says(folder):
    assert run_as_written("control")["final"]["return"] == -4


@pytest.mark.learning
def test_the_tutorials_run_collapses_and_its_forks_recover(folder, users_environment):
    for command in (command for block in examples("collapse") for command in lines(block.code)):
        subprocess.run([sys.executable, "-m", "rlx", *arguments(command)], env=users_environment, check=True)
    greedy = rlx.results("runs/stale").set_index("step")["eval/greedy_accuracy"].dropna()
    assert greedy[50] > 0.6 and greedy.loc[60:].min() < greedy[50] - 0.3
    advice = json.loads(Path("runs/stale/summary.json").read_text())["advice"]
    assert any("moved far" in warning["text"] for warning in advice)
    assert all(Path("runs", name, "view.html").stat().st_size > 100_000 for name in ("stale", "remedies"))
    scores = pandas.read_csv("runs/remedies/results.csv").groupby("arm")["pass@1"].mean()
    assert scores.drop("unchanged").min() > scores["unchanged"] + 0.15
