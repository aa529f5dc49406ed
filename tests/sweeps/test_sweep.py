"""One real sweep with a Python reward, which is stopped, resumed and retested."""

import csv
import json
from types import SimpleNamespace

import pytest
import yaml

import rlx
from rlx.online.update import Updater
from rlx.recipes import Clipped, GroupZScore, Recipe
from rlx.supervised.warm_start import WarmStart
from rlx.sweeps.sweep import Sweep

pytestmark = pytest.mark.slow

OPTIONS = {"difficulty": 3, "warm_start_steps": 3, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 3}
OPTIONS |= {"task": "grid", "steps": 3, "eval_samples": 1, "eval_prompts": 4, "weight_decay": 0.01, "dtype": "float32"}
CALLS, FAIL_AT = [], []


def byte_sum(prompts, completion_ids):
    CALLS.append(prompts)
    if len(CALLS) in FAIL_AT:
        raise OSError("the service is down")
    return [sum(ids) % 7 for ids in completion_ids]


def mine(width: float = 0.2):
    return Recipe(GroupZScore(), Clipped(rlx.kernels.token_ratio, width, width), "sequence")


ARMS = {"grpo": {"kl_coef": 0, "grid": {"lr": [1e-3, 1e38]}}, "own": {"algorithm": mine, "grid": {"width": [0.1, 0.3]}}}


@pytest.fixture(scope="module")
def swept(one_layer, tmp_path_factory):
    """Eight runs in batches of 3, 3 and 2. The reward fails in the second batch's second step."""
    out, traces, warm_starts = tmp_path_factory.mktemp("sweep"), [], []

    def update(self, *arguments, real=Updater.update_policy):
        traces.append(1)
        return real(self, *arguments)

    def warm_start(self, weights, seed, report, real=WarmStart.run):
        warm_starts.append(seed)
        return real(self, weights, seed, report)

    def sweep(**more):
        return rlx.sweep(ARMS, reward=byte_sum, out=out, resume=True, runs_per_batch=3, quiet=True, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "update_policy", update)
        patch.setattr(WarmStart, "run", warm_start)
        patch.setattr("rlx.plots.curves.draw_run", lambda *_: b"")
        FAIL_AT.append(20)
        with pytest.raises(rlx.UserError, match="the service is down"):
            sweep(seeds=2, **OPTIONS)
        stopped = SimpleNamespace(traces=len(traces), results=Sweep(out).results)
        stopped.files = {path: path.stat().st_mtime_ns for path in (out / "grpo-lr=0.001-seed=0").rglob("*")}
        result = sweep()
    return SimpleNamespace(out=out, result=result, stopped=stopped, warm_starts=warm_starts, again=sweep)


def test_two_arms_and_two_batches_compile_once(swept):
    assert swept.stopped.traces == 1
    assert swept.stopped.results["status"].tolist() == ["finished", "diverged", "finished", *["unfinished"] * 5]


def test_each_seeds_warm_start_is_computed_once(swept):
    assert swept.warm_starts == [0, 1]


def test_a_resumed_sweep_leaves_finished_runs_and_carries_on_the_others(swept):
    assert {path: path.stat().st_mtime_ns for path in swept.stopped.files} == swept.stopped.files
    assert json.loads((swept.out / "own-width=0.3-seed=0/summary.json").read_text())["resumed_from_step"] == 1
    calls = len(CALLS)
    swept.again()
    assert len(CALLS) == calls


def test_a_diverged_member_is_marked_and_ranks_last(swept):
    with (swept.out / "results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == ["finished", "diverged", "finished", "finished"] * 2
    assert all((swept.out / row["run"] / "config.yaml").exists() for row in rows)
    assert swept.result.ranking["lr"].tolist()[-1] == 1e38
    assert (swept.out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_members_config_repeats_it_alone(swept, tmp_path):
    """This member sat beside one that diverged, and was stopped and resumed."""
    member = swept.out / "grpo-lr=0.001-seed=1"
    alone = rlx.train("grpo", config=member / "config.yaml", reward=byte_sum, out=tmp_path, quiet=True)
    expected, found = (rlx.results(run).drop(columns=["run", "step_time"]) for run in (alone, member))
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-3, abs=1e-5)
    assert alone.summary["final"] == pytest.approx(json.loads((member / "summary.json").read_text())["final"])
    assert len(set(found["grad_norm"])) == 3


def test_a_change_that_would_mix_results_is_refused(swept):
    with pytest.raises(rlx.UserError, match=r"--group-size was 4 and is now 2"):
        swept.again(group_size=2)
    assert yaml.safe_load((swept.out / "sweep.yaml").read_text())["group_size"] == 4


def test_a_retest_takes_each_arms_best_point_to_test_prompts_and_fresh_seeds(swept, monkeypatch):
    trained = []
    monkeypatch.setattr("rlx.sweeps.sweep.train_all", lambda jobs, *_: trained.extend(jobs))
    retested = swept.again(retest_seeds=2).test.results
    best = swept.result.ranking.groupby("arm").head(1).set_index("arm")
    assert retested["seed"].tolist() == [100_000, 100_000, 100_001, 100_001]
    assert (retested["lr"][0], retested["width"][1]) == (1e-3, best["width"]["own"])
    task = rlx.api.catalog.TASKS["grid"](3)
    scored = [row for job in trained for row in job.setup.learner.evaluator._prompts.rows]
    assert len(scored) == 4 * 4
    assert all(row in task.test and row not in [*task.train, *task.held_out] for row in scored)
    swept.again(retest_seeds=0)
