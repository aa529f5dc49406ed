"""Equal means and equal tuning for the arms of a figure."""

import math

import pandas as pd
import pytest

import rlx
from experiments.harness import catalog
from experiments.harness.budgets import require_equal
from experiments.harness.trial import TUNED, Trial, tune

pytestmark = pytest.mark.slow

SMALL = {"task": "sort", "difficulty": 2, "warm_start_steps": 0, "layers": 1, "width": 32, "heads": 2}
GRPO = {"algorithm": "grpo", "kl_coef": 0, "minibatches": 4}


def peaks(**best):
    """Scores that fall with the distance from each arm's best rate."""
    return lambda rates: pd.DataFrame({x: [-abs(math.log(rate / best[x])) for rate in rates] for x in best}, rates)


@pytest.mark.parametrize(
    ("best", "tried"),
    [
        ({"a": 3e-4, "b": 3e-4}, [1e-4, 3e-4, 1e-3]),
        ({"a": 3e-4, "b": 3e-3}, [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]),
        ({"a": 1e-4, "b": 1e-3}, [3e-5, 1e-4, 3e-4, 1e-3, 3e-3]),
    ],
)
def test_the_grid_widens_until_every_choice_is_inside_it(best, tried):
    assert tune([*best], [1e-4, 3e-4, 1e-3], peaks(**best)) == (best, tried)


def test_a_choice_that_stays_at_the_edge_fails_the_precondition():
    tuning = tune(["a", "b"], [1e-4, 3e-4, 1e-3], peaks(a=3e-4, b=1e-9))
    assert tuning.tried[0] == tuning.best["b"] == 3e-6
    values = pd.DataFrame([{"arm": arm, **tuning.columns(arm)} for arm in "ab"])
    assert TUNED.is_met(TUNED.measure(values[:1])) and not TUNED.is_met(TUNED.measure(values))


def test_neither_a_tie_nor_a_failed_run_widens_the_grid():
    scores = pd.DataFrame({"tied": [1, 1, 1], "failed": [0.1, 0.2, math.nan]}, [1, 3, 10])
    assert tune([*scores], [1, 3, 10], lambda _: scores) == ({"tied": 3, "failed": 3}, [1, 3, 10])


@pytest.mark.parametrize(
    ("other", "whats", "message"),
    [
        ({"algorithm": "grpo", "minibatches": 4}, ["kl"], r"kl \(a has 0, b has 0.04\)"),
        ({"algorithm": "dr-grpo"}, ["updates"], r"updates \(a has 32, b has 8\)"),
        (GRPO | {"prompts_per_step": 32, "group_size": 4}, ["prompts"], r"prompts \(a has 128, b has 256\)"),
        (GRPO | {"grid": {"group_size": [8, 4]}}, ["samples"], r"samples \(a has 1024, b has 512\)"),
        ({"algorithm": "dapo"}, ["prompts", "samples"], "b has 128 or more"),
        ({"algorithm": "vapo", "value_pretrain_steps": 2}, ["updates"], "b has 24"),
        (GRPO | {"lr": 1e-3}, ["tuning"], "b has a learning rate of 0.001"),
    ],
)
def test_a_difference_in_resolved_options_is_refused_unless_it_is_declared(other, whats, message):
    arms, shared = {"a": GRPO, "b": other, "c": {"algorithm": "gspo"}}, {**SMALL, "steps": 8}
    for declared in ([], [f"c:{what}" for what in whats]):
        with pytest.raises(rlx.UserError, match=message):
            require_equal(arms, shared, declared)
    for declared in (whats, [f"b:{what}" for what in whats]):
        require_equal(arms, shared, declared)


class Checked(Exception):
    pass


COMPARISONS = ["ladder", "dapo-ablation", "vapo-ablation", "gdpo-training", "reward-gating", "group-size"]
COMPARISONS += ["length-bias", "gspo-experts", "hcapo-credit", "hsc-coverage", "offline-maze", "preference-queries"]
COMPARISONS += ["gdpo-fixed-rewards", "staleness"]


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_figures_arms_are_equal_at_its_full_size(name, tmp_path):
    """The check comes before the first sweep, so it is enough to get that far."""
    figure = catalog.load(name)
    setting = {key: x for key, x in figure.SETTINGS["full"].items() if key not in ("seeds", "pilot_seeds")}
    task = {}

    class Untrained(Trial):
        def base_model(self, **options):
            task.update({key: options[key] for key in ("task", "difficulty") if key in options})
            return options.get("model", "tiny")

        def require_equal(self, arms, **shared):
            super().require_equal(arms, **task | shared)
            raise Checked

    with pytest.raises(Checked):
        figure.measure(Untrained(tmp_path, range(9, 12), range(2), getattr(figure, "UNEQUAL", {})), **setting)


def test_arms_are_tuned_on_pilot_seeds_and_measured_on_fresh_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.harness.trial._MOST_WIDENINGS", 0)
    arms = {"b": {"algorithm": "dr-grpo"}, "a": {"algorithm": "dr-grpo"}}
    options = {**SMALL, "steps": 4, "prompts_per_step": 1, "eval_prompts": 2, "eval_samples": 1, "runs_per_batch": 1}
    trial = Trial(tmp_path, range(7, 8), range(1))
    values = trial.compare(arms, ["pass@1", "train/entropy"], [1e-4, 3e-4, 1e-3], 2, {"a": "b"}, **options)
    assert values[["arm", "seed", "step"]].values.tolist() == [[arm, 7, step] for arm in "ba" for step in (0, 2, 4)]
    assert values["lr"].nunique() == 1
    searched, log = rlx.results(tmp_path / "pilot/search"), rlx.results(trial.compared).query("arm == 'a'")
    assert (set(searched["arm"]), set(searched["seed"]), searched["lr"].nunique()) == ({"b"}, {0}, 3)
    assert values["train/entropy"].iloc[-1] == pytest.approx(log["entropy"].tail(2).mean())
    for folder, is_test in ((tmp_path / "pilot", False), (trial.compared, True)):
        assert {"eval_split: test" in file.read_text() for file in folder.rglob("config.yaml")} == {is_test}
    wider = trial.search("search", {"b": arms["b"]}, [3e-5, 1e-4, 3e-4, 1e-3], **options, eval_every=0)
    assert rlx.results(wider).query("lr > 3e-5")["step_time"].tolist() == searched["step_time"].tolist()
    assert len(wider.ranking) == 4


def test_a_kept_part_is_computed_once_and_a_pilots_is_not_the_judged_one(tmp_path):
    fresh, pilot = Trial(tmp_path, range(7, 9), range(2)), Trial(tmp_path, range(2), range(2))
    parts = [trial.kept("part", lambda n=n: pd.DataFrame({"x": [n]})) for n, trial in enumerate((pilot, fresh, fresh))]
    assert [part["x"].item() for part in parts] == [0, 1, 1]
