"""Work that pauses takes turns in a fixed order, and keeps its failure until it is asked for."""

import pytest

from rlx.errors import UserError
from rlx.parallel.overlap import Underway


def stages(name, count, done, error=None):
    for stage in range(count):
        yield
        done.append(f"{name}{stage}")
    if error:
        raise error
    return name


def test_the_other_work_takes_a_turn_only_while_this_one_has_more_to_do():
    done = []
    first, second = Underway(stages("a", 3, done)), Underway(stages("b", 4, done))
    assert (first.result(second), done) == ("a", ["a0", "b0", "a1", "b1", "a2"])
    assert (second.result(first), done[5:]) == ("b", ["b2", "b3"])


def test_a_failure_waits_for_its_own_turn():
    failing = Underway(stages("b", 1, [], UserError("no reward")))
    assert Underway(stages("a", 3, [])).result(failing) == "a"
    with pytest.raises(UserError, match="no reward"):
        failing.result()
