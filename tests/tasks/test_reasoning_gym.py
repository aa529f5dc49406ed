import dataclasses
import json
import sys

import pytest

from rlx.api.catalog import ALGORITHMS, task_from, task_schema
from rlx.api.evaluate import EvalOptions
from rlx.api.setup import find_schemas, takes_rows
from rlx.cli import main
from rlx.config.schema import parse, plain_values
from rlx.errors import UserError
from rlx.labelling.label import LabelOptions
from rlx.labelling.revise import ReviseOptions
from rlx.sweeps.points import SweepOptions
from rlx.tasks.reasoning_gym import task
from rlx.tasks.reasoning_gym.reward import build_reward

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")


@pytest.fixture
def gym():
    return pytest.importorskip("reasoning_gym")


@pytest.fixture
def passes(gym):
    """Score completions of a problem, which is the library's first unless its fields are given."""

    def score(name, completions, **fields):
        dataset = gym.create_dataset(name, seed=0, size=1)
        reward = build_reward(name, dataset, {"?": fields or dataset[0]})
        return [text for text in completions if reward(["?"], [text]) == [1]]

    return score


def test_the_sets_are_apart_for_every_seed_and_the_settings_reach_the_library(gym):
    given = {"task": "reasoning-gym:gcd", "size": "300", "min_value": "2", "max_value": "30"}
    first, second = task_from(given), task_from(given | {"task_seed": 1})
    train, held_out, test = (
        {row["prompt"] for each in (first, second) for row in getattr(each, part)}
        for part in ("train", "held_out", "test")
    )
    assert held_out and test and len(train | held_out | test) == len(train) + len(held_out) + len(test)
    drawn = gym.create_dataset("gcd", seed=0, size=600, min_value=2, max_value=30)
    assert train | held_out | test == {entry["question"] for entry in drawn}
    prompts, answers = ([row[name] for row in first.train] for name in ("prompt", "answer"))
    assert len(set(prompts)) == len(prompts) and set(first.rewards[0](prompts, answers)) == {1}
    with pytest.raises(UserError, match="only the problems of its own task"):
        first.rewards[0](["another"], ["1"])


def test_problems_do_not_depend_on_the_process(gym, monkeypatch):
    def drawn(hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        return task_from({"task": "reasoning-gym:ransom_note", "size": 50}).train

    assert drawn("1") == drawn("2")


@pytest.mark.slow
def test_every_tasks_settings_are_options_that_can_be_stored(gym):
    schemas = [
        x for name in ALGORITHMS if takes_rows(name) for x in find_schemas(name, {})._replace(problem=SweepOptions)
    ]
    taken = {name for x in (*schemas, EvalOptions, LabelOptions, ReviseOptions) for name in x.model_fields}
    for name in gym.factory.DATASETS.keys() - task.REFUSED.keys():
        schema = task_schema(task.PREFIX + name, taken)
        assert len(schema.model_fields) == len(dataclasses.fields(gym.factory.DATASETS[name][1]))
        stored = json.loads(json.dumps(plain_values(defaults := parse(schema, {}))))
        assert stored.keys() == schema.model_fields.keys() and repr(parse(schema, stored)) == repr(defaults)


def test_help_shows_the_settings(gym, capsys):
    with pytest.raises(SystemExit):
        main(["train", "grpo", "--task", "reasoning-gym:rectangle_count", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--task-width N Default: 80." in shown and "--task-seed N" in shown and "--width N" in shown


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (":chainsum", {}, "did you mean chain_sum"),
        ("", {}, "one of: ab, acre"),
        (":codeio", {}, "no sandbox"),
        (":gcd", {"min_value": 9, "max_value": 2}, "refuses its settings: max_value must"),
        (":gcd", {"size": 1}, "only 1 distinct prompts"),
        (":polynomial_multiplication", {"variables": ["print(1)"]}, "--variables"),
    ],
)
def test_mistakes(gym, name, options, cause):
    with pytest.raises(UserError, match=cause):
        task_from({"task": f"reasoning-gym{name}", **options})


def test_without_the_library_its_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UserError, match=r"pip install '\.\[reasoning-gym\]'"):
        task_from({"task": "reasoning-gym:any"})


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        (
            "basic_arithmetic",
            "3",
            [
                "3",
                "12 / 4 = 3",
                "So we get **3**.",
                "The answer is 3. We divided 12 by 4.",
                r"\boxed{3.0}",
                "<answer>3",
            ],
            ["", "13", "-3", "12 / 4", r"\frac{9}{3}", "1, 2, 3", "2 or 3", "3 is wrong, so 4", "<answer></answer>"],
        ),
        (
            "chain_sum",
            "-1200",
            ["It is -1,200.", "The answer to the sum is -1200. I added 2 terms"],
            ["1200", "1e999999999"],
        ),
        ("gsm_symbolic", "5", ["7 - 2 = 5 apples"], ["5 + 2 = 7 apples"]),
        ("coin_flip", "0.375", ["It is 3/8.", "0.375"], ["1/2", "1e999999999"]),
        (
            "syllogism",
            "Yes",
            ["yes", "Yes, it follows.", "The answer is: **Yes**"],
            ["No", "Yes or No", "Yes\nNo", "Yes, it is No", "The answer is No. It is Yes"],
        ),
        ("spell_backward", "tac", ['Backward, it is "tac".', "Answer: tac"], ["tack", "cat tac act"]),
        ("game_of_life_halting", "True", ["True"], ["False", "anything"]),
        ("rotate_matrix", "1 2\n3 4", ["Here:\n1 2\n3 4", "```\n1 2\n3 4\n```\nDone."], ["1 2", "1 2\n3 4\n5 6"]),
        ("prime_factorization", "2 \xd7 3", ["The answer is 2 \xd7 3."], ["6", "no idea"]),
    ],
)
def test_only_a_right_answer_passes(passes, name, answer, right, wrong):
    assert passes(name, right + wrong, answer=answer, metadata={}) == right


def test_sums_must_use_the_given_numbers_and_reach_the_target_exactly(passes):
    right = ["(5 + 1) * (7 - 3)", "The answer is (7-3) \xd7 (1+5) = 24."]
    wrong = ["6*4*1*1", "24", "5 * 7 - 1 - 3", "7**5**3**1"]
    assert passes("puzzle24", right + wrong, answer="3*7+5-1", metadata={"numbers": [1, 3, 5, 7]}) == right
    assert passes("countdown", ["7//2", "7/2"], answer="?", metadata={"numbers": [7, 2], "target": 3}) == []


def test_formulas_are_compared_as_mathematics_within_a_time_limit(passes):
    right, wrong = ["x^2 + sin(x) + 5", "So it is sin(x) + x**2 + C."], ["x**2", "integrate(2*x+cos(x))", "9**9**9**9"]
    problem = {"answer": "x**2 + sin(x) + C", "metadata": {"variable": "x", "integrand": "2*x + cos(x)"}}
    assert passes("simple_integration", right + wrong, **problem) == right


EVALUATING = ["binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"]
EVALUATING += ["intermediate_integration", "polynomial_multiplication", "simple_integration"]


@pytest.mark.parametrize("name", EVALUATING)
def test_a_completion_is_never_executed(gym, passes, name, tmp_path):
    program = f"open({str(tmp_path / 'made')!r}, 'w').close()"
    assert passes(name, [program, f"<answer>{program}</answer>", f"It is {program}"]) == []
    assert not (tmp_path / "made").exists()
    dataset = gym.create_dataset(name, seed=0, size=1)
    dataset.score_answer(program, dataset[0])
    assert (tmp_path / "made").exists()  # So the library alone would have.


def test_no_other_scorer_names_a_function_that_executes_text(gym):
    executing = {"eval", "exec", "parse_expr", "sympify"}
    found = {name for name, (x, _) in gym.factory.DATASETS.items() if executing & {*x.score_answer.__code__.co_names}}
    assert found == {*EVALUATING, "number_sorting"}  # That one evaluates only its own answer.
