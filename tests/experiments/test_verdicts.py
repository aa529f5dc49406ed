from math import inf, isnan, nan

import pandas as pd
import pytest

from experiments.harness.values import after, gap, last, level
from experiments.harness.verdicts import ByConstruction, Criterion, Identity, overall

YES, NO, UNSURE = "reproduced", "not reproduced", "inconclusive"


def exact(value):
    return value, value, value


@pytest.mark.parametrize(
    ("bounds", "effect", "verdict"),
    [
        ({"above": 0}, (2, 1, 3), YES),
        ({"above": 0}, (2, -1, 3), UNSURE),
        ({"above": 0}, (1, 0, 3), UNSURE),
        ({"above": 0}, (-1, -2, 1), UNSURE),
        ({"above": 0}, (-1, -2, 0), NO),
        ({"above": 0}, exact(0), NO),
        ({"above": 0}, exact(1), YES),
        ({"below": 1}, (0.5, 0.2, 0.9), YES),
        ({"below": 1}, (0.5, 0.2, 1), UNSURE),
        ({"below": 1}, exact(1), NO),
        ({"above": -1, "below": 1}, (0, -0.5, 0.5), YES),
        ({"above": -1, "below": 1}, (0, -2, 2), UNSURE),
        ({"above": -1, "below": 1}, (3, 2, 4), NO),
        ({"above": -1, "below": 1}, (-3, -4, -2), NO),
        ({"above": 0}, (2, nan, nan), UNSURE),
        ({"above": 0}, (nan, 1, 3), UNSURE),
        ({"above": 0}, exact(inf), UNSURE),
    ],
)
def test_the_whole_interval_decides(bounds, effect, verdict):
    assert Criterion("gain", None, **bounds).judge(effect) == verdict


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(-0.02, 0.03, NO), (-0.02, 0.06, "inconclusive"), (0.01, 0.03, "reproduced"), (0.01, 0.2, "reproduced")],
)
def test_an_interval_that_rules_out_an_effect_that_matters_decides(low, high, verdict):
    assert Criterion("gain", None, above=0, matters=0.05).judge((0.02, low, high)) == verdict
    assert Criterion("loss", None, below=0, matters=0.05).judge((-0.02, -high, -low)) == verdict


@pytest.mark.parametrize(
    ("checks", "verdict"), [([YES, YES], YES), ([YES, UNSURE], UNSURE), ([YES, UNSURE, NO], NO), ([], UNSURE)]
)
def test_a_claim_needs_all_of_its_checks(checks, verdict):
    assert overall(checks) == verdict


@pytest.mark.parametrize("bounds", [{}, {"above": 1, "below": 1}, {"above": nan}])
def test_a_criterion_with_one_outcome_is_refused(bounds):
    with pytest.raises(ValueError, match="to hold and to fail"):
        Criterion("gain", None, **bounds)


def test_only_an_empirical_check_makes_a_claim_reproduced():
    identity, built = (kind("gain", None, above=0).judge(exact(1)) for kind in (Identity, ByConstruction))
    assert overall([identity]) == "identity holds" and overall([identity, built]) == "holds by construction"
    assert overall([identity, built, YES]) == YES
    assert Identity("gain", None, above=0).judge(exact(-1)) == NO


@pytest.fixture
def curves():
    """Arm b is ahead of arm a by the step, on every seed."""
    rows = [(arm, seed, step) for arm in "ab" for seed in (0, 10, 50) for step in (1, 2, 3, 4)]
    return pd.DataFrame(rows, columns=["arm", "seed", "step"]).assign(y=lambda x: x.seed + x.step * (x.arm == "b"))


def test_a_gap_is_taken_seed_by_seed(curves):
    shuffled = curves.sample(frac=1, random_state=0)
    assert gap("y", "b", "a", step=last)(shuffled) == (4, 4, 4)
    assert gap("y", "b", "a", step=after(1 / 2))(shuffled) == (3.5, 3.5, 3.5)
    assert gap("y", {"step": 3}, {"step": 1}, arm="b")(shuffled) == (2, 2, 2)


@pytest.mark.parametrize("measure", [gap("y", "b", "a", step=last), level("y", arm="b"), level("y", arm="b", step=4)])
def test_a_seed_that_ended_early_is_not_left_out(curves, measure):
    assert not isnan(measure(curves)[0]) and isnan(measure(curves[:-1])[0])
