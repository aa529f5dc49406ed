import numpy as np
import pytest

import rlx
from rlx.rewards.code.graders import checked_limits
from rlx.tasks.builtin.lookup import lookup, right_digit
from rlx.tasks.builtin.tools import calculator, python_tool
from tests.tasks.test_tools import call, dialogue_of, played, results


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("47*83", "3901"),
        (" -(2+3)^2 // 4", "-7"),
        ("0.1+0.2", "0.3"),
        ("1/8", "0.125"),
        ("999999.5*999999.5", "999999000000.25"),
        ("2**70", "1180591620717411303424"),
    ],
)
def test_the_calculator(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    ["__import__('os').getpid()", "x", "'a'*9", "9**9**9", "(2**4000)**4000", "1/0", "1 +", "[1]", "1+" * 600],
)
def test_the_calculator_refuses_all_but_arithmetic_of_a_bounded_size(expression):
    with pytest.raises((ValueError, ArithmeticError, SyntaxError)):
        calculator(expression)


def test_python_runs_confined_and_within_its_own_time(tmp_path):
    (tmp_path / "secret").write_text("mine")
    programs = ["print(6 * 7)", f"print(1); print(open({str(tmp_path / 'secret')!r}).read())", "while True: pass"]
    tools = rlx.Tools([python_tool(checked_limits(0.5, 512, None, True))], timeout=0.001)
    _, episodes, _ = played(tools, *([call("python", code=code), ""] for code in programs), max_tokens=999)
    assert [episode.turns[0].faults for episode in episodes] == [[""], ["exception"], ["timeout"]]
    assert results(episodes[0]) == ["42"] and "FileNotFoundError" in results(episodes[1])[0]


@pytest.mark.parametrize(
    ("corruption", "tool", "low", "high"), [(0, True, 1, 1), (1, True, 0.04, 0.17), (0, False, 0.04, 0.17)]
)
def test_lookup_is_solved_with_its_tool_and_guessed_without(corruption, tool, low, high):
    """The bounds are three standard errors around one in ten."""
    task, rng = lookup(corruption, tool), np.random.default_rng(0)
    rows = [task.environment.with_schemas(task.train[0])] * 200  # One key, whose digit is new each time.
    dialogue = dialogue_of(task.environment, max_tokens=task.defaults["max_new_tokens"])
    episodes = dialogue.replay(rows, [task.demonstrate(row, rng) for row in rows], list(map(str, range(200))))
    scores = right_digit(
        [x.completion for x in episodes], [x.environment for x in episodes], [row["key"] for row in rows]
    )
    assert low <= np.mean(scores) <= high and len({x.environment._digit(rows[0]["key"]) for x in episodes}) == 10
