import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from experiments import clip_objective, estimator_variance, gdpo_groups
from experiments.harness import catalog, record

# (rewards, group size): the counts of GDPO, GRPO, and GRPO with no std, from a separate enumeration without rlx.
COUNTS = {
    (2, 2): (3, 2, 3),
    (2, 3): (6, 4, 6),
    (2, 4): (14, 7, 10),
    (2, 5): (26, 11, 15),
    (2, 6): (38, 16, 21),
    (2, 7): (59, 22, 28),
    (2, 8): (81, 29, 36),
    (2, 12): (230, 67, 78),
    (2, 16): (497, 121, 136),
    (1, 4): (4, 4, 4),
    (3, 4): (45, 14, 20),
    (4, 4): (127, 23, 35),
}


def verdicts(figure, values):
    checks = record.judged(figure.PRECONDITIONS, figure.CRITERIA, values.reset_index(drop=True))["checks"]
    return {name: check["verdict"] for name, check in checks.items()}


def by_size(table):
    return {(rewards, group_size): tuple(counts) for rewards, group_size, *counts in table.to_numpy().tolist()}


def test_counts_of_advantage_groups():
    found = by_size(gdpo_groups.measure(None, **gdpo_groups.SETTINGS["quick"]))
    assert found == {size: COUNTS[size] for size in [(1, 4), (2, 2), (2, 3), (2, 4)]}


def test_the_gallerys_counts_of_advantage_groups():
    found = by_size(pd.read_csv(catalog.COMMITTED / "gdpo-groups.csv"))
    assert {size: found[size] for size in COUNTS} == COUNTS


def test_gdpos_claim_fails_for_a_gdpo_that_sums_first(monkeypatch):
    advantages = gdpo_groups.advantages
    monkeypatch.setattr(gdpo_groups, "advantages", lambda r: advantages(r) | {"GDPO": advantages(r)["GRPO"]})
    found = verdicts(gdpo_groups, gdpo_groups.measure(None, **gdpo_groups.SETTINGS["quick"]))
    assert [check for check in found if found[check] != "not reproduced"] == ["grpo_example"]


@pytest.mark.parametrize(
    ("loss", "failing"),
    [
        (clip_objective.clipped_loss, []),
        (lambda r, a, low, high: -r * a, ["clipped"]),
        (lambda r, a, low, high: -jnp.clip(r, 1 - low, 1 + high) * a, ["elsewhere", "lower_bound"]),
    ],
    ids=["PPO", "no clip", "no minimum"],
)
def test_the_clips_claim_fails_for_other_losses(monkeypatch, loss, failing):
    monkeypatch.setattr(clip_objective, "clipped_loss", loss)
    found = verdicts(clip_objective, clip_objective.measure(None, clip=0.2, ratios=20))
    assert [check for check in found if found[check] != "identity holds"] == failing


def test_the_estimators_moments_on_a_coin():
    """Two tosses, heads (p = 1/4) rewarded. The scores are 3/4 and -1/4, and the true gradient is p (1 - p) = 3/16.

    Only a mixed pair, of chance 3/8, has group advantages: +-a, and so an estimate of a / 2.
    """
    found = estimator_variance.moments(np.array([0.25, 0.75]), np.array([[0.75], [-0.25]]), np.array([1.0, 0.0]), 2)
    expected = {
        "whole return": (3 / 16, (3 / 4) ** 2 * 3 / 16 / 2),
        "value baseline": (3 / 16, (9 / 16 - 1 / 16) ** 2 * 3 / 16 / 2),
        "leave-one-out": (3 / 16, (1 / 2) ** 2 * 15 / 64),
        "group mean (Dr. GRPO)": (3 / 32, (1 / 4) ** 2 * 15 / 64),
        "group normalised (GRPO)": (3 / 16, (1 / 2) ** 2 * 15 / 64),
    }
    for name, (mean, variance) in found.items():
        assert (mean.item(), variance) == pytest.approx(expected[name], rel=1e-5), name


def test_normalising_turns_the_gradient_only_once_mixed_groups_differ_in_spread():
    """With binary rewards every mixed group of 3 has the same std, so dividing by it can only rescale."""
    found = estimator_variance.errors(0, [3, 8], right_answers=[1, 4]).set_index(["arm", "group_size"])
    assert found["scale"]["group mean (Dr. GRPO)"].tolist() == pytest.approx([2 / 3, 7 / 8], rel=1e-5)
    assert found["scale"]["group normalised (GRPO)", 3] == pytest.approx((2 / 3) / (2 / 9) ** 0.5, rel=1e-5)
    assert found["turn"]["group normalised (GRPO)", 3] < 1e-3 < found["turn"]["group normalised (GRPO)", 8]


def test_the_estimators_claim_fails_when_they_are_swapped(monkeypatch):
    real = dict(estimator_variance.ESTIMATORS)
    swaps = {
        "whole return": "group normalised (GRPO)",
        "value baseline": "whole return",
        "leave-one-out": "whole return",
        "group mean (Dr. GRPO)": "group normalised (GRPO)",
        "group normalised (GRPO)": "whole return",
    }
    monkeypatch.setattr(estimator_variance, "ESTIMATORS", {name: real[other] for name, other in swaps.items()})
    values = pd.concat(estimator_variance.errors(seed, [8], right_answers=[4, 7]) for seed in range(5))
    assert set(verdicts(estimator_variance, values).values()) == {"not reproduced"}
