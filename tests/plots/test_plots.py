import io
import itertools
import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import yaml
from colorspacious import cspace_convert, deltaE
from matplotlib.figure import Figure
from matplotlib.text import Text

from rlx import statistics
from rlx.errors import UserError
from rlx.plots import style
from rlx.plots.curves import draw_run, draw_sweep
from rlx.plots.plot import plot
from rlx.runs.folder import CONFIG, METRICS, RunFolder
from rlx.runs.sweep_index import Entry, write_index

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def write_run(path, final=0.5, steps=5, tokens=10, status="finished", rewards=None, **config):
    """pass@1 is 0.1 at the start, 0.2 at step 2, and `final` at the end. The reward is the step."""
    folder = RunFolder(path)
    folder.path.mkdir(parents=True)
    rewards = range(1, steps + 1) if rewards is None else rewards
    rows = [{"step": n, "reward": r, "sampled_tokens": tokens, "step_time": 0.5} for n, r in enumerate(rewards, 1)]
    folder.write_rows(METRICS, [row | ({"eval/pass@1": 0.2} if row["step"] == 2 else {}) for row in rows])
    folder.write(CONFIG, yaml.safe_dump({"algorithm": "grpo", "seed": 0, **config}))
    folder.write_summary(
        {
            "steps": len(rows),
            "start": None if status == "diverged" and not rows else {"pass@1": 0.1},
            "final": {"pass@1": final, "length": 7.0} if status == "finished" else None,
            "diverged": "the loss is not finite" if status == "diverged" else None,
        }
    )
    return path


def write_sweep(path, points, seeds=3, run=lambda **_: {}, metric="pass@1", minimize=False):
    """`run` gives `write_run`'s keywords, or None for a run that has not started."""
    path.mkdir()
    entries = []
    for number, ((arm, options), seed) in enumerate(itertools.product(points, range(seeds))):
        entries.append(Entry(RunFolder(path / str(number)), str(number), arm, arm, seed, options))
        if (keywords := run(arm=arm, seed=seed, **options)) is not None:
            write_run(path / str(number), algorithm=arm, seed=seed, **options, **keywords)
    write_index(path, entries, metric, minimize)
    return path


def grid(*arms, **values):
    return [(arm, dict(zip(values, v, strict=True))) for arm in arms for v in itertools.product(*values.values())]


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def words(axes):
    return " | ".join(text.get_text().replace("\n", " ") for text in axes.texts)


def points(axes, name):
    (line,) = (line for line in axes.lines if line.get_label() == name)
    return line.get_xydata()


def test_a_line_is_the_mean_of_its_seeds_from_start_to_final_in_its_interval(tmp_path):
    finals = [0.5, 0.6, 1.0]
    axes = plot(write_sweep(tmp_path / "s", grid("grpo", lr=[0.1]), run=lambda seed, **_: {"final": finals[seed]}))
    np.testing.assert_allclose(points(axes, "grpo lr=0.1"), [[0, 0.1], [2, 0.2], [5, 0.7]])
    band = axes.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 5, 1]), statistics.mean(finals)[1:])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("training step", "held-out pass@1")
    assert "3 seeds" in words(axes) and "95%" in words(axes)


def levels(axes):
    return [line.get_ydata()[0] for line in axes.lines if line.get_gid() == "level"]


def test_a_held_out_curve_has_the_level_before_rl_once_for_each_start(tmp_path):
    runs = [write_run(tmp_path / name, lr=lr) for lr, name in enumerate("abc")]
    axes = plot(runs)
    assert levels(axes) == pytest.approx([0.1]) and "no RL" in words(axes)
    assert levels(plot(runs, metric="reward")) == []
    for run, changes in zip(runs[1:], ({"start": {"pass@1": 0.3}}, {"start_step": 1}), strict=True):
        RunFolder(run).write_summary(RunFolder(run).read_summary() | changes)
    assert levels(plot(runs)) == pytest.approx([0.1, 0.3])  # The third is a fork, which began after some RL.


@pytest.mark.parametrize("kind", ["protanomaly", "deuteranomaly", "tritanomaly"])
def test_the_colours_stay_apart_without_one_kind_of_cone(kind):
    """By the simulation of Machado et al. (2009). A distance of 1 in CAM02-UCS can just be seen."""

    def least_distance(colours):
        blind = {"name": "sRGB1+CVD", "cvd_type": kind, "severity": 100}
        seen = cspace_convert(matplotlib.colors.to_rgba_array(colours)[:, :3], blind, "sRGB1").clip(0, 1)
        return min(deltaE(*pair) for pair in itertools.combinations(seen, 2))

    assert least_distance([*style.COLOURS, "white"]) > 10 > least_distance([f"C{n}" for n in range(7)])


def test_every_metric_in_the_manual_has_words_for_its_axis():
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text().partition("## Held out")[0]
    names = re.findall(r"`([\w/]+)`", "".join(re.findall(r"^\| (.*?) \|", manual, re.MULTILINE)))
    assert len(names) > 40
    assert [name for name in names if re.search("[/_]", style.metric_words(name))] == []


def test_a_name_stays_text_in_an_svg(tmp_path):
    plot(write_run(tmp_path / "a"), labels="--><script>$x$</script>", out=tmp_path / "figure.svg")
    assert not [element for element in ElementTree.parse(tmp_path / "figure.svg").iter() if "script" in element.tag]


def test_the_default_metric_is_the_sweeps_and_two_seeds_get_no_band(tmp_path):
    axes = plot(write_sweep(tmp_path / "s", grid("grpo"), seeds=2, metric="length"))
    assert points(axes, "grpo").tolist() == [[5, 7]]
    assert not axes.collections and "too few" in words(axes)


def test_seeds_are_aligned_on_tokens_and_never_extrapolated(tmp_path):
    runs = [write_run(tmp_path / f"a-seed{seed}", seed=seed, tokens=n) for seed, n in enumerate([10, 20])]
    x, y = points(plot(runs, metric="reward", x="tokens"), "a").T
    assert x.tolist() == [20, 30, 40, 50]
    np.testing.assert_allclose(y, (x / 10 + x / 20) / 2)
    assert points(plot(runs, x="time"), "a")[:, 0].tolist() == [0, 1, 2.5]


def test_long_training_curves_are_averaged_and_say_so(tmp_path):
    run = write_run(tmp_path / "a", rewards=[0, 1] * 100)
    axes = plot(run, metric="reward")
    assert points(axes, "a").tolist() == [[2.5 + 4 * span, 0.5] for span in range(50)]
    assert "4 steps" in words(axes)
    assert points(plot(run, metric="reward", smooth=1), "a")[:, 1].tolist() == [0, 1] * 100


def test_lone_runs_share_a_line_only_if_they_differ_in_seed_alone(tmp_path):
    for name, seed, lr in [("one", 0, 1), ("two", 1, 1), ("two-again", 1, 1), ("b/0", 0, 2), ("b/1", 1, 2)]:
        write_run(tmp_path / name, seed=seed, lr=lr)
    axes = plot(tmp_path, tmp_path / "b", tmp_path / "one")
    assert legend(axes) == ["grpo lr=1", "two-again (1 seed)", "b"]


def test_folders_with_one_name_stay_apart(tmp_path):
    runs = [write_run(tmp_path / parent / "run", lr=lr) for lr, parent in enumerate("ab")]
    sweeps = [write_sweep(tmp_path / name, grid("grpo"), seeds=1) for name in "cd"]
    assert legend(plot(runs, sweeps)) == ["a/run", "b/run", "c: grpo", "d: grpo"]


def test_labels_name_folders_or_lines_and_one_label_makes_one_line(tmp_path):
    runs = [write_run(tmp_path / str(n), final=n, lr=n) for n in range(3)]
    axes = plot(*runs, labels=["ours", "theirs", "theirs"])
    assert legend(axes) == ["ours (1 run)", "theirs"]
    assert points(axes, "theirs")[-1].tolist() == [5, 1.5]
    sweep = write_sweep(tmp_path / "s", grid("grpo", "dapo"), seeds=1)
    assert legend(plot(sweep, labels=["A", "B"])) == ["A", "B"]
    assert legend(plot(sweep, labels={"dapo": "B"})) == ["grpo", "B"]
    assert legend(plot(sweep, labels="old")) == ["old: grpo", "old: dapo"]


def test_failed_runs_are_named_drawn_alone_and_do_not_set_the_scale(tmp_path):
    fates = [{}, {"status": "diverged", "rewards": [1, 2, 1e30]}, {"status": "unfinished", "steps": 2}, None]
    axes = plot(write_sweep(tmp_path / "s", grid("grpo"), 4, lambda seed, **_: fates[seed]), metric="reward")
    assert legend(axes) == ["grpo (1 seed, 1 diverged, 2 unfinished)"]
    assert [line.get_ydata().tolist() for line in axes.lines] == [[1, 2, 3, 4, 5], [1, 2, 1e30], [1, 2]]
    assert axes.get_ylim()[1] < 6


def test_sixteen_lines_look_different_in_grey_and_their_legend_is_clear_of_them(tmp_path):
    axes = plot(write_sweep(tmp_path / "s", grid("grpo", "dapo", lr=[1, 2, 3, 4], epochs=[1, 2]), seeds=1))
    assert len({(line.get_marker(), str(line._unscaled_dash_pattern)) for line in axes.get_legend().get_lines()}) == 16
    axes.figure.draw_without_rendering()
    box = axes.get_legend().get_window_extent()
    assert axes.bbox.x1 <= box.x0 and box.x1 <= axes.figure.bbox.x1 and box.y0 >= 0
    assert axes.bbox.width > 4 * axes.figure.dpi


def test_of_very_many_lines_the_best_are_named(tmp_path):
    sweep = write_sweep(tmp_path / "s", grid("a", lr=range(30, 0, -1)), 1, lambda lr, **_: {"final": lr}, minimize=True)
    axes = plot(sweep)
    assert legend(axes) == [*(f"a lr={lr}" for lr in range(1, 8)), "23 others"]
    assert len(axes.lines) == 30 + len(levels(axes))


def test_a_sensitivity_plot_has_a_line_for_each_other_setting(tmp_path):
    def run(seed, kl_coef=0, epochs=0, **_):
        return {"final": kl_coef + epochs + seed, "status": "diverged" if (kl_coef, epochs) == (1, 2) else "finished"}

    sweep = write_sweep(tmp_path / "s", grid("grpo", kl_coef=[1, 0.01, 0.1], epochs=[1, 2]) + grid("dapo"), run=run)
    axes = plot(sweep, over="kl-coef")
    assert legend(axes) == ["grpo epochs=1", "grpo epochs=2 (3 diverged)", "dapo"]
    np.testing.assert_allclose(points(axes, "grpo epochs=1"), [[0.01, 2.01], [0.1, 2.1], [1, 3]])
    np.testing.assert_allclose(points(axes, "grpo epochs=2 (3 diverged)")[:, 1], [3.01, 3.1, np.nan])
    assert points(axes, "dapo")[:, 1].tolist() == [1, 1]
    bar = axes.containers[0].lines[2][0].get_segments()[-1]
    np.testing.assert_allclose(bar[:, 1], statistics.mean([2, 3, 4])[1:])
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "KL coefficient")


@pytest.mark.parametrize(
    ("values", "scale", "ticks"),
    [
        ([0.1, 0.2, 0.3, 0.4], "linear", ["0.1", "0.2", "0.3", "0.4"]),
        ([0, 0.001, 0.01, 0.1], "symlog", ["0", "0.001", "0.01", "0.1"]),
        (["linear", "cosine"], "linear", ["linear", "cosine"]),
        ([True, False, [1, 2]], "linear", ["true", "false", "[1,2]"]),
    ],
)
def test_the_axis_suits_the_values(tmp_path, values, scale, ticks):
    axes = plot(write_sweep(tmp_path / "s", grid("grpo", knob=values), seeds=1), over="knob")
    assert (axes.get_xscale(), [tick.get_text() for tick in axes.get_xticklabels()]) == (scale, ticks)


def test_lone_runs_can_be_plotted_over_an_option_by_a_training_metrics_last_tenth(tmp_path):
    for lr in (1, 2):
        write_run(tmp_path / f"run{lr}", lr=lr, rewards=[lr * step for step in range(1, 21)])
    assert points(plot(tmp_path, over="lr", metric="reward"), "grpo").tolist() == [[1, 19.5], [2, 39]]


def test_each_arm_has_its_own_heat_map_on_one_scale(tmp_path):
    def run(arm, lr, group_size, **_):
        failed = (arm, lr, group_size) == ("b", 2, 8)
        return {"final": 100 * (arm == "b") + 10 * lr + group_size, "status": "diverged" if failed else "finished"}

    sweep = write_sweep(tmp_path / "s", grid("a", "b", lr=[2, 1], group_size=[4, 8]), 1, run)
    first, second, _ = plot(sweep, over=["lr", "group-size"]).figure.axes
    assert (first.get_title(), second.get_title(), first.get_ylabel()) == ("a", "b", "group size")
    assert first.collections[0].get_array().tolist() == [[14, 24], [18, 28]]
    cells = {text.get_position(): text.get_text() for text in second.texts if text.get_gid() != "note"}
    assert cells == {(0, 0): "114", (1, 0): "124", (0, 1): "118", (1, 1): "1 diverged"}
    assert first.collections[0].get_clim() == second.collections[0].get_clim() == (14, 124)
    with pytest.raises(UserError, match="need 2 heat maps"):
        plot(sweep, over=["lr", "group_size"], ax=Figure().add_subplot())


def test_the_figure_is_the_callers_and_names_stay_text(tmp_path):
    run = write_run(tmp_path / "a")
    settings, files = matplotlib.rcParams.copy(), set(tmp_path.rglob("*"))
    axes = plot(run, labels=[r"_cost $\oops$"])
    assert plot(run, labels=["again"], ax=axes) is axes
    assert legend(axes) == [r"_cost $\oops$", "again"]
    assert axes.lines[0].get_color() != axes.lines[1].get_color()
    axes.figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()
    assert axes._repr_png_().startswith(b"\x89PNG")
    assert axes.figure.canvas.manager is None
    assert (matplotlib.rcParams.copy(), set(tmp_path.rglob("*"))) == (settings, files)


@pytest.mark.parametrize(("status", "told"), [("diverged", "3 diverged"), ("finished", "[0.500, 0.500]")])
def test_a_sweep_with_no_steps_is_still_drawn(tmp_path, status, told):
    fate = {"status": status, "steps": 0}
    sweep = write_sweep(tmp_path / "s", grid("grpo", lr=[1, 2], epochs=[1]), run=lambda **_: fate)
    assert draw_sweep(sweep).startswith(b"\x89PNG")
    assert words(plot(sweep, over=["lr", "epochs"])).count(told) == 2


def test_a_sweep_in_a_bucket_is_read_and_drawn_there(tmp_path, bucket):
    sweep = write_sweep(tmp_path / "s", grid("grpo"), seeds=1)
    for file in sweep.rglob("*.*"):
        bucket.objects[f"bucket/t/{file.relative_to(sweep)}"] = file.read_bytes()
    axes = plot("gs://bucket/t", out="gs://bucket/t/figure")
    assert points(axes, "grpo")[-1].tolist() == [5, 0.5]
    assert bucket.changes == [("put", f"bucket/t/figure.{kind}") for kind in ("png", "pdf", "svg")]


def test_a_runs_own_curves_take_any_reward_name():
    names = [r"rewards/_$\oops$/mean", "rewards/b/mean"]
    rows = [{"step": 1, **dict.fromkeys(names, 0.5)}]
    assert draw_run(rows, {0: {"pass@1": 0.1, **dict.fromkeys(names, 0.5)}}, "pass@1").startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"metric": "rewrd"}, "did you mean reward"),
        ({"metric": "pass1"}, "did you mean pass@1"),
        ({"over": "groupsize"}, "did you mean group_size"),
        ({"over": ["lr", "lr"]}, "two different"),
        ({"over": ["lr", "group_size", "epochs"]}, "not 3"),
        ({"over": "lr", "x": "time"}, "for curves"),
        ({"x": "steps"}, "did you mean step"),
        ({"x": "tokens"}, "lacks sampled_tokens"),
        ({"smooth": 0}, "1 or more"),
        ({"smooth": 2}, "held out"),
        ({"labels": ["a", "b", "c"]}, "got 3 labels"),
        ({"labels": {"grpo": "a"}}, "no line is called grpo"),
        ({"out": "figure.eps"}, "PNG, PDF and SVG"),
    ],
    ids=str,
)
def test_mistakes_are_named(tmp_path, keywords, message):
    sweep = write_sweep(tmp_path / "s", grid("grpo", lr=[1, 2], group_size=[4]), 1, lambda **_: {"tokens": None})
    with pytest.raises(UserError, match=message):
        plot(sweep, **keywords)


@pytest.mark.parametrize("over", [None, "stop", ["stop", "lr"]])
def test_control_characters_stay_text_and_reach_no_warning(tmp_path, over):
    """matplotlib's warning of a missing glyph holds the character itself, and is an error in this file."""
    sweep = write_sweep(tmp_path / "s", grid("grpo", stop=["\x1b[2J", "\x07"], lr=[1, 2]), seeds=1)
    axes = plot(sweep, over=over, labels="\x1b[31m\u00a0red", out=tmp_path / "plot")
    shown = "".join(text.get_text() for text in axes.figure.findobj(Text))
    assert "\\x1b[31m\u00a0red" in shown and "\\x07" in shown


def test_control_characters_in_a_rewards_name_reach_no_warning():
    rows = [{"step": 1, "rewards/\x1b[2J/mean": 1.0}]
    assert draw_run(rows, {0: {"\x1b": 0.5}}, "\x1b").startswith(b"\x89PNG")
