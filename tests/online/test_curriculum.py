"""What a curriculum is told, and how its weights become prompts."""

import numpy as np
import pytest

import rlx
from rlx.online.curriculum import PromptHistory, Tally, choose_prompts, find_curriculum, skip_ties
from rlx.rewards.keywords import numeric_columns


def history_of(tally, step=0):
    return PromptHistory(step, [{"prompt": str(n)} for n in range(len(tally.visits))], *tally)


def test_a_tally_counts_visits_and_ties_in_a_row_and_leaves_out_what_was_not_scored():
    first = Tally.empty(4)
    rewards = np.float32([[1, 1, 1], [0, 0, np.nan], [np.nan] * 3, [1, 1, 1]])
    second = first.after(1, np.array([0, 1, 2, 0]), rewards, rewards == 1)
    rewards = np.float32([[1, 0, np.nan], [2, 2, 2]])
    third = second.after(2, np.array([0, 1]), rewards, rewards == 1)
    assert not np.any(first)
    assert np.array(second).tolist() == [[2, 1, 1, 0], [2, 1, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]]
    assert np.array(third).tolist() == [[3, 2, 1, 0], [0, 2, 1, 0], [0.5, 2, 0, 0], [0.5, 0, 0, 0], [2, 2, 1, 0]]


def test_prompts_that_always_tie_are_drawn_a_hundred_times_less_often():
    tally = Tally.empty(400)._replace(ties=np.repeat([0, 1, 2, 9], 100))
    drawn = [choose_prompts(skip_ties, history_of(tally, step), 0, 4) for step in range(2000)]
    assert all(len(set(ids)) == 4 for ids in drawn)
    expected = 8000 * np.array([1, 1, 0.1, 0.01]) / 2.11
    assert (np.abs(np.bincount(np.ravel(drawn) // 100) - expected) < 4 * np.sqrt(expected)).all()


def test_a_weight_of_zero_is_never_drawn_even_if_others_must_repeat():
    assert set(choose_prompts(lambda _: [0, 1e300, 0, 1e300], history_of(Tally.empty(4)), 0, 30)) == {1, 3}


@pytest.mark.parametrize(
    ("curriculum", "cause"),
    [
        (lambda _: [0, 1], "each of the 3 prompts"),
        (lambda _: None, "each of the 3 prompts"),
        (lambda _: [0, 0, 0], "at least one above 0"),
        (lambda _: [1, -1, 1], "0 or more"),
        (lambda history: history.visits / history.visits, "finite"),
        (lambda history: history.accuracy, "the curriculum <lambda> raised AttributeError"),
        ("skip-tied", "did you mean skip-ties"),
        (3, "must be a function"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_faulty_curriculum_is_named(curriculum, cause):
    with pytest.raises(rlx.UserError, match=cause):
        choose_prompts(find_curriculum(curriculum), history_of(Tally.empty(3)), 0, 2)


def test_numeric_columns_are_those_of_numbers_flags_and_gaps_in_any_spelling():
    rows = [
        {"prompt": "1", "level": 3, "weight": "0.5", "hard": True, "name": "a", "tags": [1], "empty": None},
        {"prompt": "2", "level": None, "weight": "", "hard": False, "name": "7", "tags": [2], "late": 1e3},
    ]
    expected = {"level": [3, np.nan], "weight": [0.5, np.nan], "hard": [1, 0], "late": [np.nan, 1000]}
    np.testing.assert_equal(numeric_columns(rows), expected)
