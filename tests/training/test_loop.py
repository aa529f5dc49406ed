"""The loop, checkpoints and logs, on a learner that only counts, so that every case is quick."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from etils import epath

from rlx.errors import Interrupted, RunFailed, UserError
from rlx.io.console import Display
from rlx.parallel.signals import wait_for
from rlx.runs import checkpoints
from rlx.runs.checkpoints import Checkpoints, read_tree, write_tree
from rlx.runs.folder import RunFolder
from rlx.runs.record import Evaluation
from rlx.training import member
from rlx.training.loop import Loop
from rlx.training.member import Member, restore_latest
from rlx.training.method import RunOptions

SCORES = [0.1, 0.2, 0.9, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]


class Counter:
    """Its weight gains the frozen 10 at every step. `events` maps (phase, step) to something that happens."""

    score = "pass@1"

    def __init__(self, events=None, members=1):
        self.events, self.seeds = events or {}, range(members)

    def init(self, report):
        return {"gain": np.full(len(self.seeds), 10, np.float32)}, {"params": np.zeros(len(self.seeds), np.float32)}

    def shapes(self):
        scalar = jax.ShapeDtypeStruct((), np.float32)
        return {"gain": scalar}, {"params": scalar}

    def advance(self, frozen, state, steps, members):
        weight = np.asarray(state["params"]) + np.asarray(frozen["gain"])
        changes = self.events.get(("step", weight[0] // 10), dict)() or {}
        return {"params": changes.get("params", weight)}, {"loss": changes.get("loss", weight)[:, None]}

    def evaluate(self, frozen, state, members, report):
        steps = [int(state["params"][index]) // 10 for index in members]
        self.events.get(("evaluation", steps[0]), dict)()
        report("evaluation", 0, 1, {})
        sample = {"prompt": "p", "completion": "c", "correct": True}
        return [Evaluation({"n": 1, "pass@1": SCORES[step]}, [sample]) for step in steps]

    def sampled(self, member, number):
        return None

    def advice(self, recent):
        return []


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("rlx.plots.curves.draw_run", lambda *_: b"")


def plan_of(steps, eval_every, checkpoint_every, keep, minutes=0):
    intervals = {"eval_every": eval_every, "checkpoint_every": checkpoint_every, "checkpoint_minutes": minutes}
    return RunOptions(steps=steps, keep_checkpoints=keep, **intervals)


def run_together(paths, learner, plans):
    members = [
        Member(folder, plan, {}, learner.score, restore_latest(folder, learner, Display(quiet=True)))
        for folder, plan in zip(map(RunFolder, paths), plans, strict=True)
    ]
    Loop(learner, members, Display(quiet=True)).run()
    return members


def run(path, events=None, steps=4, eval_every=2, checkpoint_every=2, keep=1, minutes=0):
    with RunFolder(path).claim():
        (only,) = run_together([path], Counter(events), [plan_of(steps, eval_every, checkpoint_every, keep, minutes)])
    if only.failure:
        raise RunFailed(only.failure)
    return only.folder


def logged(path):
    rows = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["loss"], row.get("eval/pass@1")) for row in rows]


def saved(path):
    return Checkpoints(RunFolder(path)).steps()


UNBROKEN = [(1, 10, None), (2, 20, 0.9), (3, 30, None), (4, 40, 0.4)]


class Killed(BaseException):
    pass


def test_a_kill_after_any_write_resumes_to_the_unbroken_run(tmp_path, monkeypatch):
    local = type(epath.Path(tmp_path))
    writes = [(RunFolder, "append_rows"), (Checkpoints, "_write"), (local, "replace"), (local, "rename")]

    def dying(write, calls, fatal):
        def wrapper(*arguments):
            result = write(*arguments)
            if next(calls) == fatal:
                raise Killed
            return result

        return wrapper

    for fatal in itertools.count():
        path, calls = tmp_path / str(fatal), itertools.count()
        with monkeypatch.context() as patch:
            for owner, name in writes:
                patch.setattr(owner, name, dying(getattr(owner, name), calls, fatal))
            try:
                run(path)
                break
            except Killed:
                pass
        with (path / "metrics.jsonl").open("a") as file:
            file.write('{"step": 9, "lo')
        summary = run(path).read_summary()
        assert (logged(path), saved(path)) == (UNBROKEN, [2, 4])
        assert [summary[part]["pass@1"] for part in ("start", "best", "final")] == [0.1, 0.9, 0.4]
        assert [row["step"] for row in RunFolder(path).read_rows("samples.jsonl")] == [0, 2, 4]
    assert fatal > 15


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("event", [("step", 3), ("evaluation", 2), ("evaluation", 0)])
def test_a_signal_saves_first(tmp_path, number, event):
    with pytest.raises(Interrupted):
        run(tmp_path, {event: lambda: signal.raise_signal(number)})
    assert saved(tmp_path)[-1] == event[1]
    assert run(tmp_path).read_summary()["resumed_from_step"] == event[1]
    assert logged(tmp_path) == UNBROKEN


@pytest.mark.parametrize(("event", "step"), [(("step", 4), 3), (("evaluation", 2), 2)])
def test_a_signal_in_a_hung_reward_saves_the_last_whole_step(tmp_path, event, step):
    def hang():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    with pytest.raises(Interrupted, match=f"saved step {step}"):
        run(tmp_path, {event: lambda: wait_for("hang", hang)})
    assert run(tmp_path).read_summary()["resumed_from_step"] == step
    assert logged(tmp_path) == UNBROKEN


@pytest.mark.parametrize("numbers", [[signal.SIGUSR2], [signal.SIGTERM, signal.SIGUSR2]])
def test_a_job_is_queued_again_only_after_it_has_saved(tmp_path, numbers):
    previous = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(saved(tmp_path)[-1]))
    try:
        with pytest.raises(SystemExit, match="3"):
            run(tmp_path, {("step", 3): lambda: any(map(signal.raise_signal, numbers))})
    finally:
        signal.signal(signal.SIGUSR2, previous)


def test_more_steps_give_the_metrics_of_a_run_that_never_paused(tmp_path):
    assert run(tmp_path, steps=3).read_summary()["final"]["pass@1"] == 0.3
    run(tmp_path)
    assert logged(tmp_path) == UNBROKEN


def test_a_finished_run_keeps_its_results_where_an_evaluation_would_now_differ(tmp_path, monkeypatch):
    before = run(tmp_path, keep=9).read_summary()
    monkeypatch.setitem(globals(), "SCORES", [1.0] * 9)
    assert run(tmp_path).read_summary() == before | {"resumed_from_step": 4}
    assert (logged(tmp_path), saved(tmp_path)) == (UNBROKEN, [2, 4])
    assert run(tmp_path, steps=5).read_summary()["final"]["pass@1"] == 1


@pytest.mark.parametrize(("differs", "advised"), [(False, [(1, 5), (1, 6), (1, 7), (1, 8)]), (True, [(5, 8)])])
def test_advice_leaves_out_the_steps_of_a_parent_that_measured_something_else(tmp_path, monkeypatch, differs, advised):
    folder, seen = run(tmp_path, eval_every=0), []
    if differs:  # As such a fork's folder begins.
        folder.write_summary(folder.read_summary() | {"start": None, "final": None, "best": None})
    monkeypatch.setattr(Counter, "advice", lambda _, recent: seen.append((recent[0]["step"], recent[-1]["step"])) or [])
    run(tmp_path, steps=8, eval_every=0)
    assert seen == advised


def test_the_latest_checkpoints_and_the_best_are_kept(tmp_path):
    summary = run(tmp_path, steps=8, eval_every=1, checkpoint_every=3, keep=2).read_summary()
    assert (saved(tmp_path), summary["best"]["step"]) == ([2, 6, 8], 2)


@pytest.mark.parametrize(("part", "step"), [("loss", 3), ("params", 4)])
def test_divergence_leaves_the_last_good_checkpoint(tmp_path, part, step):
    with pytest.raises(RunFailed, match=f"not finite at step {step}.*step 2 is intact"):
        run(tmp_path, {("step", step): lambda: {part: np.array([np.nan], np.float32)}})
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    run(tmp_path)
    assert logged(tmp_path) == UNBROKEN


def test_a_failed_last_save_fails_the_run_and_spares_the_one_before(tmp_path, monkeypatch):
    def fill_the_disk():
        monkeypatch.setattr(checkpoints, "_checkpointer", lambda: (_ for _ in ()).throw(OSError("No space left")))

    with pytest.raises(RunFailed, match=r"checkpoints/4.*No space left"):
        run(tmp_path, {("step", 4): fill_the_disk})
    monkeypatch.undo()
    assert RunFolder(tmp_path).read_summary()["final"] is None
    assert Checkpoints(RunFolder(tmp_path)).restore(2, *Counter().shapes()) == ({"gain": 10}, {"params": 20})


def test_a_failing_reward_stops_the_run_after_a_checkpoint(tmp_path):
    def fail():
        raise UserError("the reward raised")

    with pytest.raises(UserError, match="saved step 3"):
        run(tmp_path, {("step", 4): fail})
    assert saved(tmp_path) == [2, 3]


def test_a_tree_that_is_written_in_several_batches_comes_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("rlx.runs.checkpointer._BYTES_AT_ONCE", 100)
    tree = {f"x{size}": np.arange(size, dtype=np.float32) + size for size in (1, 3, 200, 7, 20, 90)}
    write_tree(tmp_path / "tree", tree)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
    np.testing.assert_equal(read_tree(tmp_path / "tree", shapes), tree)


def test_an_array_that_a_checkpoint_lacks_is_named(tmp_path):
    write_tree(tmp_path / "tree", {"params": np.zeros(2)})
    with pytest.raises(UserError, match="tree is damaged: critic is missing"):
        read_tree(tmp_path / "tree", {"critic": jax.ShapeDtypeStruct((2,), np.float32)})


def test_with_no_whole_checkpoint_the_latest_is_named_and_the_logs_are_left(tmp_path):
    run(tmp_path)
    for file in (tmp_path / "checkpoints").glob("[24]/**/*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(UserError, match="checkpoints/4 is damaged"):
        run(tmp_path, steps=6)
    assert logged(tmp_path) == UNBROKEN


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).claim(), pytest.raises(UserError, match="another process"):
        run(tmp_path)


def test_the_clock_asks_for_a_checkpoint(tmp_path, monkeypatch):
    """A step takes a minute."""
    now = [0]
    monkeypatch.setattr(member, "time", SimpleNamespace(monotonic=lambda: 60 * now[0]))
    events = {("step", step): lambda: now.__setitem__(0, now[0] + 1) for step in range(1, 9)}
    run(tmp_path, events, steps=8, eval_every=0, checkpoint_every=0, keep=9, minutes=2.5)
    assert saved(tmp_path) == [0, 3, 6, 8]


def test_members_resume_at_their_own_steps_and_end_at_their_own(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, steps in zip(paths, (1, 2, 2), strict=True):
        run(path, steps=steps)
    run_together(paths, Counter(members=4), [plan_of(steps, 2, 2, 1) for steps in (4, 4, 3)])
    assert [logged(path) for path in paths] == [UNBROKEN, UNBROKEN, UNBROKEN[:3]]
    assert [RunFolder(path).read_summary()["final"]["pass@1"] for path in paths] == [0.4, 0.4, 0.3]


def test_a_signal_during_the_last_save_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setattr("rlx.plots.curves.draw_run", lambda *_: signal.raise_signal(signal.SIGTERM) or b"")
    with pytest.raises(Interrupted):
        run(tmp_path)
    assert RunFolder(tmp_path).read_summary()["final"]["pass@1"] == 0.4


def summary_of(path):
    return json.loads((path / "summary.json").read_text())


def test_a_best_step_at_which_the_run_paused_survives_a_resume(tmp_path):
    run(tmp_path, steps=2, eval_every=3)
    run(tmp_path, steps=8, eval_every=3)
    assert (saved(tmp_path), summary_of(tmp_path)["best"]["step"]) == ([2, 8], 2)


def test_metrics_that_were_cut_short_keep_their_rows_and_the_gap_is_named(tmp_path):
    run(tmp_path)
    file = tmp_path / "metrics.jsonl"
    file.write_text(file.read_text()[: file.read_text().index("\n") + 9])
    (member,) = run_together([tmp_path], Counter(), [plan_of(6, 2, 2, 1)])
    rows = RunFolder(tmp_path).read_rows("metrics.jsonl")
    assert [(row["step"], row.get("eval/pass@1")) for row in rows] == [(1, None), (4, 0.4), (5, None), (6, 0.6)]
    assert "2 to 3" in member.record.missing_steps and summary_of(tmp_path)["best"]["step"] == 2


def test_a_resume_goes_back_past_a_checkpoint_that_was_cut_short(tmp_path, capfd):
    run(tmp_path)
    for file in (tmp_path / "checkpoints/4").rglob("*"):
        if file.is_file() and file.parent.name == "d":
            file.write_bytes(file.read_bytes()[:5])
    run(tmp_path)
    assert "Going back to step 2" in capfd.readouterr().err
    assert (logged(tmp_path), summary_of(tmp_path)["resumed_from_step"]) == (UNBROKEN, 2)
    assert Checkpoints(RunFolder(tmp_path)).restore(4, *Counter().shapes())[1]["params"] == 40


def test_a_checkpoint_is_on_the_disk_before_an_older_one_is_removed(tmp_path, monkeypatch):
    synced, remove = set(), checkpoints.storage.remove
    monkeypatch.setattr(checkpoints.storage, "sync", lambda path: synced.add(os.stat(path).st_ino))  # noqa: PTH116

    def removing(path):
        if path.name == "0" and path.exists():
            checked.extend(file.stat().st_ino in synced for file in (tmp_path / "checkpoints/2").rglob("*"))
        remove(path)

    checked = []
    monkeypatch.setattr(checkpoints.storage, "remove", removing)
    run(tmp_path, steps=2)
    assert checked and all(checked)


def test_the_summary_names_no_step_that_could_not_be_saved(tmp_path, monkeypatch):
    def fill_the_disk():
        monkeypatch.setattr(checkpoints, "_checkpointer", Mock(side_effect=OSError(28, "No space left on device")))

    with pytest.raises(RunFailed, match="No space left on device"):
        run(tmp_path, {("step", 2): fill_the_disk})
    assert (summary_of(tmp_path)["best"]["step"], summary_of(tmp_path)["final"], saved(tmp_path)) == (0, None, [0])


FULL_DISK = """
import resource, signal, sys
import numpy as np
from rlx.errors import RunFailed
from rlx.runs.checkpoints import write_tree
write_tree(sys.argv[1] + "/small", [np.zeros(1)])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    write_tree(sys.argv[1] + "/large", list(np.random.default_rng(0).random((20, 20_000))))
except RunFailed as error:
    print(error)
"""


def test_a_write_that_the_system_refuses_gives_one_message(tmp_path):
    done = subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path], capture_output=True, text=True)
    assert done.stdout == f"could not write the checkpoint {tmp_path}/large: File too large\n"
    assert "Traceback" not in done.stderr and [path.name for path in tmp_path.glob("[!.]*")] == ["small"]


@pytest.mark.parametrize("phase", ["step", "evaluation"])
def test_a_signal_hides_no_step_from_the_callbacks_and_undoes_no_stop(tmp_path, phase):
    seen, plan, folder = [], plan_of(6, 2, 2, 3), RunFolder(tmp_path)

    def run(learner):
        one = Member(folder, plan, {}, "pass@1", restore_latest(folder, learner, Display(quiet=True)))
        Loop(learner, [one], Display(quiet=True), [lambda x: seen.append(x.step) or x.step == 2]).run()

    with pytest.raises(Interrupted):
        run(Counter({(phase, 2): lambda: signal.raise_signal(signal.SIGTERM)}))
    run(Counter())
    summary = folder.read_summary()
    assert (seen, summary["steps"], summary["final"]["pass@1"]) == ([1, 2], 2, SCORES[2])
