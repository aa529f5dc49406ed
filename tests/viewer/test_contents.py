"""What goes into the page. test_page.py opens it."""

import numpy as np
import pytest

import rlx
from rlx.cli import main
from rlx.viewer import completions, contents, curves
from tests.viewer.made_up import completion, data_of, unpack, write_run, write_sweep


def chart(data, name):
    (metric,) = (metric for metric in data["metrics"] if metric["name"] == name)
    return unpack(metric["packed"]), " ".join(metric["notes"])


def test_the_command_writes_the_page_into_the_first_folder_or_where_it_is_told(tmp_path, capsys):
    a, b = (str(write_run(tmp_path / name, lr=lr)) for name, lr in (("a", 0.1), ("b", 0.2)))
    assert main(["view", a, b]) == main(["view", b, "--out", f"{tmp_path}/new/b.html"]) == 0
    assert capsys.readouterr().out.split() == [f"{a}/view.html", f"{tmp_path}/new/b.html"]
    assert [run["id"] for run in data_of(tmp_path / "a" / "view.html")["runs"]] == ["a", "b"]
    assert [run["id"] for run in data_of(tmp_path / "new" / "b.html")["runs"]] == ["b"]


def test_mistakes_get_short_errors_and_replace_nothing(tmp_path):
    run = write_run(tmp_path / "run", rollouts=[])
    with pytest.raises(rlx.UserError, match="holds no run"):
        rlx.view(tmp_path / "absent")
    with pytest.raises(rlx.UserError, match=r"ends in \.html"):
        rlx.view(run, out=run / "metrics.jsonl")
    with pytest.raises(rlx.UserError, match="cannot write"):
        rlx.view(run, out=run / "metrics.jsonl" / "page.html")
    assert len(rlx.results(run)) == 10
    (run / "rollouts.jsonl").write_text('{"step": 1, "gro\n')
    with pytest.raises(rlx.UserError, match=r"rollouts\.jsonl is damaged"):
        rlx.view(run)


def test_a_sweeps_band_is_the_t_interval_and_its_curves_are_those_of_plot(tmp_path):
    sweep = write_sweep(tmp_path / "sweep", [0.1], 3, lambda lr, seed: {"steps": 120, "final": (0.4, 0.5, 0.6)[seed]})
    data = data_of(rlx.view(sweep))
    (curve,), note = chart(data, "eval/pass@1")
    margin = 4.302653 * 0.1 / 3**0.5  # Student's t for 2 degrees of freedom, and a standard deviation of 0.1.
    assert curve["x"] == [0, 120]
    assert [curve[name][-1] for name in ("low", "y", "high")] == pytest.approx([0.5 - margin, 0.5, 0.5 + margin], 1e-5)
    assert "95% confidence" in note
    (curve,), note = chart(data, "reward")
    drawn = rlx.plot(sweep, metric="reward").lines[0].get_xydata()
    np.testing.assert_allclose(np.transpose([curve["x"], curve["y"]]), drawn, rtol=1e-6)
    assert "spans of 3 steps" in note


@pytest.mark.parametrize("diverged", [None, "the loss is not finite"])
def test_one_runs_band_is_its_standard_error(tmp_path, diverged):
    data = data_of(rlx.view(write_run(tmp_path / "run", summary={"diverged": diverged})))
    (curve,), note = chart(data, "eval/pass@1")
    assert (curve["low"], curve["high"]) == ([0.09, 0.48], [0.11, 0.52])
    assert "standard error" in note
    assert [metric["name"] for metric in data["metrics"]] == ["eval/pass@1", "reward"]


def test_runs_that_diverged_or_have_not_started_are_listed_and_stay_out_of_the_mean(tmp_path):
    diverged = {"steps": 4, "final": 100.0, "summary": {"final": None, "diverged": "the loss is not finite"}}
    sweep = write_sweep(tmp_path / "sweep", [0.1, 0.2], 2, lambda lr, seed: [{}, diverged][seed] if lr == 0.1 else None)
    data = data_of(rlx.view(sweep))
    assert [run["status"] for run in data["runs"]] == ["finished", "diverged", "not started", "not started"]
    assert data["runs"][1]["events"] == [{"kind": "diverged", "step": 4, "text": "the loss is not finite"}]
    assert data["differing"] == ["lr", "steps"]
    (first, second), _ = chart(data, "reward")
    assert (first["y"][-1], first["alone"][0]["y"][-1], second["x"]) == (5.0, 400.0, [])


def test_a_line_that_is_still_being_written_is_left_out(tmp_path):
    run = write_run(tmp_path / "run", rollouts=[completion(1), completion(2)])
    (run / "summary.json").unlink()
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        with (run / name).open("a") as file:
            file.write('{"step": 11, "rew')
    (shown,) = data_of(rlx.view(run))["runs"]
    assert (shown["status"], shown["last"], shown["rollouts"]["steps"]) == ("unfinished", 10, [1, 2])


def test_an_absent_option_differs_an_equal_number_does_not_and_a_credential_is_withheld(tmp_path):
    write_run(tmp_path / "a", code_seconds=5, api_key="sk-0123456789abcdef")
    write_run(tmp_path / "b", code_seconds=5.0, api_key="sk-0123456789abcdef", seed=1, fork="runs/a@b@4")
    page = rlx.view(tmp_path)
    assert data_of(page)["differing"] == ["fork"]
    assert data_of(page)["runs"][1]["events"] == [{"kind": "fork", "step": 4, "text": "Forked from a@b."}]
    assert "0123456789abcdef" not in str(data_of(page)["runs"])


def test_a_large_log_is_cut_to_whole_steps_from_all_over_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(completions.MAX_BYTES, "rollouts.jsonl", 4000)
    rows = [completion(step, group) for step in range(1, 101) for group in (0, 1)]
    log = data_of(rlx.view(write_run(tmp_path / "run", 100, rollouts=rows)))["runs"][0]["rollouts"]
    assert 3500 < sum(map(len, log["packed"])) <= 4000
    assert (log["steps"][0], log["steps"][-1], log["logged"]) == (1, 100, 100)
    assert np.diff(log["steps"]).max() <= 8
    assert [[row["step"] for row in unpack(piece)] for piece in log["packed"]] == [[step] * 2 for step in log["steps"]]


def test_a_large_sweep_keeps_its_best_settings_and_a_seed_of_each_to_read(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "MAX_RUNS", 5)
    monkeypatch.setattr(contents, "MAX_METRICS", 1)
    monkeypatch.setattr(completions, "MAX_RUNS", 2)
    sweep = write_sweep(tmp_path / "s", [0.3, 0.1, 0.4], 2, lambda lr, _: {"final": lr, "rollouts": [completion(1)]})
    data = data_of(rlx.view(sweep))
    assert [line["name"] for line in data["lines"]] == ["grpo lr=0.4", "grpo lr=0.3"]
    assert [run["rollouts"]["logged"] for run in data["runs"]] == [1, None, 1, None]
    assert "4 of 6 runs" in data["limits"][0]
    assert "1 of 2 metrics" in data["limits"][1]


def test_a_long_curve_is_thinned_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 100)
    data = data_of(rlx.view(write_run(tmp_path / "run", 200, metrics={"eval/pass@1": 0.3})))
    (curve,), note = chart(data, "eval/pass@1")
    assert (len(curve["x"]), curve["x"][0], curve["x"][-1]) == (50, 0, 200)
    assert "Only 50 of a curve's 201 points" in note
    assert unpack(data["runs"][0]["curves"]["packed"])[1]["y"][:2] == [0.5 * 2.5, 0.5 * 6.5]  # Steps 1-4, and 5-8.
