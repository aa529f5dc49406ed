"""A user's function as a set of options."""

import functools

import numpy as np
import pytest

import rlx
from rlx.api.setup import set_up
from rlx.cli import main
from rlx.config.schema import keyword_schema, parse
from rlx.io.console import Display
from rlx.recipes import grpo, gspo
from rlx.runs.saved import open_model


def test_a_partial_keeps_its_recipes_types_and_ranges():
    schema = keyword_schema(functools.partial(grpo, kl_coef=0), ())
    assert (parse(schema, {}).kl_coef, parse(schema, {"kl_coef": "0.01"}).kl_coef) == (0, 0.01)
    for wrong in ({"clip_low": -5}, {"supervision": "outcom"}):
        with pytest.raises(rlx.UserError, match=next(iter(wrong)).replace("_", "-")):
            parse(schema, wrong)


def test_a_partial_gets_the_tasks_defaults_for_what_it_leaves_open():
    recipe = functools.partial(gspo, clip_high=0.5)
    config = set_up(recipe, {"model": "tiny"}, open_model("tiny"), Display(quiet=True)).config
    assert (config["clip_low"], config["clip_high"]) == (3e-3, 0.5)


def test_an_annotation_that_is_not_imported_is_named():
    def mine(kl: "NotImported" = 0.1):  # noqa: F821
        return grpo(kl_coef=kl)

    with pytest.raises(rlx.UserError, match=r"annotations of mine.*NotImported"):
        keyword_schema(mine, ())
    assert parse(keyword_schema(functools.partial(mine, kl=0.2), ()), {}).kl == 0.2


def test_an_array_may_be_a_default(tmp_path, capsys):
    code = "import numpy, rlx\ndef mine(shares=numpy.array([1.0, 2.0])):\n    return rlx.recipes.grpo()\n"
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(SystemExit):
        main(["train", f"{tmp_path}/own.py:mine", "--help"])
    assert "--shares" in capsys.readouterr().out


def test_a_verifier_may_be_a_partial():
    def count(prompt, answer, letter):
        return np.float32(1) * (answer == ord(letter)).sum()

    reward = rlx.Verifier(functools.partial(count, letter="a"))
    assert (reward.__name__, reward(prompts=["?"], completions=["banana"])) == ("count", [3])
