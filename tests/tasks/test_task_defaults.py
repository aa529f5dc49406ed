"""What the built-in tasks change in a recipe: no length penalty on right answers, and GSPO's clip range."""

import functools

import numpy as np
import pytest

import rlx
from rlx import recipes
from rlx.api import layers
from rlx.api.catalog import RECIPES, TASKS, make_task, task_schema
from rlx.api.setup import _task_defaults, find_schemas, set_up
from rlx.config.schema import merged, parse
from rlx.data.held_out import Past
from rlx.generation.options import Generation
from rlx.io.console import Display
from rlx.online.options import online_defaults
from rlx.recipes.dapo import SoftOverlong
from rlx.rollout.problem import ModelInputs, ScoringOptions, build_dialogue
from rlx.runs.folder import CONFIG, RunFolder
from rlx.runs.saved import open_model
from rlx.sweeps.points import Point, with_earlier_defaults
from rlx.training.method import Shared

# Each task's least difficulty and larger ones, and the options under which its demonstrations are right and whole.
DIFFICULTIES = {"track": (2, 12, 64), "grid": (3, 5), "route": (3, 4), "countdown": (2, 3), "sort": (2, 10)}
DIFFICULTIES |= {"brackets": (4, 7), "key-door": (3, 10), "calculator": (1, 9), "tune": (2, 64), "lookup": (None,)}
DIFFICULTIES |= {"walk": (6, 12)}
CLEAN = {"track": {"skip": 0, "abandon": 0}, "tune": {}, "walk": {}}


@functools.cache
def task_of(name, difficulty):
    options = {"difficulty": difficulty, **CLEAN.get(name, {"corruption": 0})}
    return make_task(name, parse(task_schema(name, ()), options))


def longest_right_answer(task):
    """In tokens, with the end token and any replies."""
    rng, rows, limits = np.random.default_rng(0), task.train[:: 1 + len(task.train) // 500], task.defaults
    if task.environment is None:
        return max(len(task.demonstrate(row, rng)) + 1 for row in rows)
    options = parse(ScoringOptions, {**limits, "max_new_tokens": 2000})
    dialogue = build_dialogue(options, Generation.resolve(options, open_model("tiny")), task)
    rows = list(map(task.environment.with_schemas, rows)) if dialogue.has_tools else rows
    episodes = dialogue.replay(rows, [task.demonstrate(row, rng) for row in rows], [""] * len(rows))
    assert not any(episode.truncated for episode in episodes)
    return max(len(episode.tokens) for episode in episodes)


def recipe_on(task, name):
    schemas = find_schemas(name, {})
    return RECIPES[name](**dict(parse(schemas.algorithm, _task_defaults(task, name, schemas))))


def limit_of(task, recipe):
    inputs = ModelInputs("", {}, task.defaults, Display(), Shared(), open_model("tiny"), task, Past(), None, None)
    return merged(*online_defaults(recipe, inputs))["max_new_tokens"]


@pytest.mark.parametrize(("name", "difficulty"), [(name, n) for name in TASKS for n in DIFFICULTIES[name]])
def test_no_length_penalty_reaches_a_right_answer(name, difficulty):
    task = task_of(name, difficulty)
    longest = longest_right_answer(task)
    for recipe in (recipe_on(task, "dapo"), RECIPES["mix"](shaping="dapo"), recipes.dapo(soft_overlong=0.5)):
        limit = limit_of(task, recipe)
        share = sum(part.share for part in recipe.shaping if isinstance(part, SoftOverlong))
        assert longest <= (1 - share) * limit + 1e-6
    assert limit_of(task, recipe_on(task, "dapo")) == task.defaults["max_new_tokens"]


def test_a_limit_of_the_users_own_stands_and_draws_a_warning(capsys):
    """Ten digits and the end token are 11 tokens, which is within four fifths of 14."""
    for limit, warns in ((14, False), (13, True)):
        options = {"task": "sort", "difficulty": 10, "soft_overlong": 0.2, "max_new_tokens": limit}
        assert set_up("dapo", options, open_model("tiny"), Display()).config["max_new_tokens"] == limit
        assert ("right answers: give --max-new-tokens 14" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("name", TASKS)
def test_a_task_widens_the_clip_of_gspo_and_of_no_other(name):
    task = task_of(name, DIFFICULTIES[name][0])
    clip = recipe_on(task, "gspo").surrogate
    assert clip.low > 3e-4 and clip.high / clip.low == pytest.approx(4 / 3)
    assert all(recipe_on(task, other).surrogate == RECIPES[other]().surrogate for other in RECIPES.keys() - {"gspo"})


def test_a_default_for_one_algorithm_must_name_one_of_its_options():
    with pytest.raises(rlx.UserError, match="gspo:clip_lo must name"):
        recipe_on(rlx.Task([], [], defaults={"gspo:clip_lo": 0.1}), "grpo")


def test_the_clip_of_a_task_does_not_follow_a_config_to_other_data():
    run = {"task": "sort", "clip_low": 0.003}
    kept = [layers.inherit(run, {"data": "x.jsonl"}, layers.own_options(name)) for name in ("gspo", "grpo")]
    assert ["clip_low" in values for values in kept] == [False, True]


def test_runs_that_join_a_sweep_keep_the_defaults_of_its_earlier_runs(tmp_path, monkeypatch):
    points = [Point(arm, arm, {"task": "sort"}, {"lr": lr}) for arm in ("dapo", "gspo") for lr in (1, 2)]
    (run := tmp_path / points[0].folder_name(0)).mkdir()
    (run / CONFIG).write_text("soft_overlong: 0.2\nmax_new_tokens: 17\n")
    monkeypatch.setattr("rlx.runs.checkpoints.Checkpoints.steps", lambda _: [4])
    found = with_earlier_defaults(points, RunFolder(tmp_path), seed=0)
    assert [point.options.get("soft_overlong") for point in found] == [0.2, 0.2, None, None]
