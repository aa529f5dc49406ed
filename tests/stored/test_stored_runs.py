"""Runs that were stored by each format version open whole. The scripts beside this file made them."""

import functools
import json
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

import rlx
from rlx.config.code_hash import code_hash
from rlx.control import ALGORITHMS
from rlx.runs.folder import FORMAT_VERSION

pytestmark = pytest.mark.slow

RUNS = ["ppo", "sft", "dpo", "reward-model", "dqn"]


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1), ids="version {}".format)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).with_name(f"version-{request.param}.tar.xz"), folder, filter="data")
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_goes_on_as_an_unbroken_one_did(stored, name, tmp_path):
    """The second new loss follows an update, and so depends on the stored moments too."""
    run = rlx.train(name, steps=4, out=shutil.copytree(stored / name, tmp_path / name), resume=True, quiet=True)
    unbroken = json.loads((stored / "unbroken-losses.json").read_text())[name]
    assert run.summary["resumed_from_step"] == 2
    assert rlx.results(run)["loss"].dropna().tolist() == pytest.approx(unbroken, rel=1e-3, abs=1e-5)


def test_a_run_of_a_partial_recipe_resumes_whatever_the_recipes_source_now_says(stored, tmp_path):
    """The first release hashed the text of `ppo` itself into such a run."""
    out = shutil.copytree(stored / "ppo", tmp_path / "ppo")
    config, summary = yaml.safe_load((out / "config.yaml").read_text()), json.loads((out / "summary.json").read_text())
    (out / "config.yaml").write_text(yaml.safe_dump(config | {"algorithm": "python:ppo"}))
    (out / "summary.json").write_text(json.dumps(summary | {"user_code": {"algorithm": "0" * 64}}))
    recipe = functools.partial(rlx.recipes.ppo, lam=config["lam"])
    assert rlx.train(recipe, out=out, resume=True, quiet=True).summary["resumed_from_step"] == 2


def test_a_stored_run_does_not_resume_under_an_option_that_came_later(stored, tmp_path):
    out = shutil.copytree(stored / "ppo", tmp_path / "ppo")
    with pytest.raises(rlx.UserError, match="--chat-template-kwargs was None"):
        rlx.train("ppo", out=out, resume=True, dry_run=True, chat_template_kwargs={"enable_thinking": False})


def test_nor_does_a_control_run(stored, tmp_path):
    out = shutil.copytree(stored / "dqn", tmp_path / "dqn")
    with pytest.raises(rlx.UserError, match="--normalize-observations was False"):
        rlx.train("dqn", out=out, resume=True, dry_run=True, normalize_observations=True)


def test_a_control_algorithm_that_was_passed_as_an_object_keeps_its_hash():
    """The first release gave these for each algorithm with its defaults."""
    first = {"dqn": "1a0d5a8c", "control-reinforce": "8d6311e6", "a2c": "76df50b7", "a3c": "45838a80"}
    first |= {"trpo": "6c721c51", "control-ppo": "1b5a2516", "iql": "6974949b", "preference-rl": "31851702"}
    assert {name: code_hash(ALGORITHMS[name](), {}).exact[:8] for name in first} == first
    assert code_hash(ALGORITHMS["dqn"](normalize_rewards=True), {}).exact[:8] != first["dqn"]


def test_a_stored_run_is_still_the_same_model(stored):
    found = {name: rlx.load(stored / name).logprobs(["abc+"], ["hgf"]).item() for name in ("ppo", "dpo")}
    found["reward-model"] = rlx.load(stored / "reward-model").reward(["abc+"], ["hgf"])[0]
    assert found == pytest.approx(json.loads((stored / "of-answer.json").read_text()), abs=1e-4)


def test_a_stored_sweep_keeps_its_results(stored, tmp_path):
    folder = shutil.copytree(stored / "sweep", tmp_path / "sweep")
    rlx.sweep("grpo", out=folder, resume=True, quiet=True)
    assert (folder / "results.csv").read_text() == (stored / "sweep/results.csv").read_text()
    steps = rlx.results(folder).dropna(subset="reward").groupby("seed")["step"]
    assert steps.agg(list).to_dict() == {0: [1, 2], 1: [1, 2]}


@pytest.fixture
def unfinished(tmp_path):
    """The user's file is where it was, as far as the stored runs can tell."""
    shutil.unpack_archive(Path(__file__).with_name("version-1-unfinished.tar.xz"), tmp_path, filter="data")
    unbroken = json.loads((tmp_path / "unbroken.json").read_text())
    for name in ("config.yaml", "summary.json"):
        file = tmp_path / "own-file" / name
        file.write_text(file.read_text().replace(unbroken["folder"], str(tmp_path)))

    def assert_as_unbroken(name):
        found = rlx.results(tmp_path / name)
        for metric, values in unbroken["metrics"][name].items():
            assert found[metric].dropna().tolist() == pytest.approx(values, rel=1e-3, abs=1e-5), metric

    return assert_as_unbroken


def test_a_run_that_was_killed_goes_on_from_its_checkpoint(unfinished, tmp_path):
    run = rlx.train("gspo", out=tmp_path / "killed", resume=True, quiet=True)
    assert run.summary["resumed_from_step"] == 2
    unfinished("killed")


def test_a_run_with_a_task_and_recipe_from_a_file_goes_on(unfinished, tmp_path):
    rlx.train(f"{tmp_path}/own_code.py:running_mean", steps=4, out=tmp_path / "own-file", resume=True, quiet=True)
    unfinished("own-file")


def test_a_run_with_a_task_and_recipe_as_objects_goes_on(unfinished, tmp_path):
    code = runpy.run_path(str(tmp_path / "own_code.py"))
    options = {"task": code["doubling"](), "steps": 4, "resume": True, "quiet": True}
    rlx.train(code["running_mean"](), out=tmp_path / "own-objects", **options)
    unfinished("own-objects")


def test_a_sweep_that_names_no_task_keeps_the_default_of_its_day(unfinished, tmp_path):
    folder = tmp_path / "sweep"
    rlx.sweep(config=folder / "sweep.yaml", corruption=0.3, dry_run=True, quiet=True)  # Only grid has this option.
    rlx.sweep(out=folder, steps=4, resume=True, quiet=True)
    unfinished("sweep")
    assert yaml.safe_load((folder / "sweep.yaml").read_text())["task"] == "grid"
