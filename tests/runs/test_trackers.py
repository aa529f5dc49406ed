"""What TensorBoard and Weights & Biases are left with, read back from their files. W&B is never online here."""

import json
import math
import struct
import sys
from types import SimpleNamespace

import pytest

import rlx
from rlx.errors import UserError
from rlx.runs.folder import RunFolder
from rlx.runs.trackers import open_trackers, require


def trained(step, **more):
    return {"step": step, "loss": 10.0 * step, **more}


def evaluated(step):
    return {"step": step, "eval/pass@1": step / 8}


def kill_and_resume(name, path):
    """The first command saves step 2 and gets to step 3. The second evaluates step 2 again, and differs at step 3."""
    folder = RunFolder(path)
    with (
        folder.claim(),
        pytest.raises(KeyboardInterrupt),
        open_trackers([name], folder, {"steps": 3}, None, None) as log,
    ):
        for row in (evaluated(0), trained(1), trained(2), evaluated(2), trained(3, loss=-1.0)):
            log(row)
        folder.write_rows("metrics.jsonl", [trained(1), trained(2) | evaluated(2), trained(3, loss=-1.0)])
        folder.write_summary({"start": {"pass@1": 0.0}})
        raise KeyboardInterrupt
    with open_trackers([name], RunFolder(path), {"steps": 4}, None, 2) as log:
        for row in (evaluated(2), trained(3, kl=math.nan), trained(4, kl=None), evaluated(4)):
            log(row)


CURVES = {"loss": [(1, 10), (2, 20), (3, 30), (4, 40)], "eval/pass@1": [(0, 0), (2, 0.25), (4, 0.5)]}


def fetched(bucket, tmp_path):
    for name, content in bucket.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path / "bucket" / "a"


def tensorboard_curves(path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(path / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(e.step, e.tensor_proto.float_val[0]) for e in events.Tensors(tag)] for tag in events.Tags()["tensors"]
    }


def test_a_resumed_run_continues_its_tensorboard_curves(tmp_path):
    kill_and_resume("tensorboard", tmp_path)
    assert tensorboard_curves(tmp_path) == CURVES


def test_tensorboard_events_reach_a_bucket_when_the_folder_is_flushed(bucket, tmp_path):
    folder = RunFolder("gs://bucket/a")
    with open_trackers(["tensorboard"], folder, {}, None, None) as log:
        log(trained(1, **{"rewards/_my $x$/mean": 1}))
        log(trained(2))
        assert len(bucket.changes) == 1
        folder.flush()
        curves = tensorboard_curves(fetched(bucket, tmp_path))
    assert curves == {"loss": [(1, 10), (2, 20)], "rewards/_my $x$/mean": [(1, 1)]}


def test_a_tracker_added_on_resuming_gets_the_earlier_steps_and_a_new_start_drops_them(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_rows("metrics.jsonl", [trained(1), trained(2)])
    folder.write_summary({"start": None})
    with open_trackers(["tensorboard", "tensorboard"], folder, {}, None, 1):
        assert tensorboard_curves(tmp_path) == {"loss": [(1, 10)]}
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    folder.clear()
    assert not list(tmp_path.iterdir())


def test_a_finished_run_gives_a_tracker_the_last_evaluation_that_is_in_no_row(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_rows("metrics.jsonl", [trained(1), trained(2)])
    folder.write_summary({"start": {"return": 3}, "final": {"return": 7}, "steps": 2})
    with open_trackers(["tensorboard"], folder, {}, None, 2):
        assert tensorboard_curves(tmp_path) == {"loss": [(1, 10), (2, 20)], "eval/return": [(0, 3), (2, 7)]}


SAMPLES = [{"step": 2, "prompt": [{"role": "user", "content": "1+1"}], "completion": "a\n# <b>2</b>\r![](x)"}]


def log_samples(name, path, **config):
    """Add a tracker to a run that is resumed after an evaluation. A second step of rollouts was not evaluated."""
    folder = RunFolder(path)
    folder.write_rows("metrics.jsonl", [trained(1), trained(2)])
    folder.write_rows("samples.jsonl", SAMPLES)
    folder.write_rows("rollouts.jsonl", [{"step": n, "completion": f"c{n}", "tokens": ["c"]} for n in (1, 2)])
    folder.write_summary({"start": None})
    with open_trackers([name], folder, config, None, 2) as log:
        log({"step": 3, "samples": [{"completion": "later"}], "rollouts": []})


def test_tensorboard_shows_samples_as_text_and_not_as_markup(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    log_samples("tensorboard", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    shown = {
        (tag.partition("/")[0], event.step): markdown_to_safe_html(event.tensor_proto.string_val[0])
        for tag in events.PluginTagToContent("text")
        for event in events.Tensors(tag)
    }
    assert shown.keys() == {("samples", 2), ("rollouts", 2), ("samples", 3)}
    assert shown["rollouts", 2] == "<pre><code>completion: c2\n</code></pre>"
    assert "completion: a\n# &lt;b&gt;2&lt;/b&gt;\\r![](x)\n</code>" in shown["samples", 2]


def test_no_text_is_sent_where_no_rollouts_are_logged(tmp_path):
    log_samples("tensorboard", tmp_path, log_rollouts=0)
    assert tensorboard_curves(tmp_path) == {"loss": [(1, 10), (2, 20)]}


def test_a_failing_tracker_warns_once_and_the_run_goes_on(tmp_path, caplog):
    with open_trackers(["tensorboard"], RunFolder(tmp_path), {}, None, None) as log:
        (tmp_path / "tensorboard").rename(tmp_path / "gone")
        log(trained(1))
        log(trained(2))
    (warning,) = caplog.messages
    assert warning.startswith("logging to tensorboard stopped at step 1: ")


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        settings = {"MODE": "offline", "ERROR_REPORTING": "false", "PROJECT": "mine"}
        settings |= dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"), "true")
        settings |= dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path_factory.mktemp("wandb")))
        for name, value in settings.items():
            patch.setenv(f"WANDB_{name}", value)
        yield
        sys.modules["wandb"].teardown()


def wandb_logs(path):
    """A log is a 7-byte header and then records, each after its checksum, length and kind. These fit one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    logs = []
    for file in path.glob("wandb/offline-run-*/*.wandb"):
        data, log = file.read_bytes()[7:], SimpleNamespace(curves={})
        while data:
            _, length, _ = struct.unpack("<IHB", data[:7])
            record, data = Record.FromString(data[7 : 7 + length]), data[7 + length :]
            if (kind := record.WhichOneof("record_type")) in ("run", "exit"):
                setattr(log, kind, getattr(record, kind))
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            for name in (name for name in row if not name.startswith("_")):
                log.curves.setdefault(name, []).append((row["_step"], row[name]))
        logs.append(log)
    return sorted(logs, key=lambda log: log.run.start_time.ToNanoseconds())


def test_a_resumed_run_is_the_same_wandb_run_and_its_newest_log_is_whole(offline, tmp_path):
    kill_and_resume("wandb", tmp_path / "a")
    first, second = wandb_logs(tmp_path / "a")
    assert first.run.run_id == second.run.run_id
    assert (first.exit.exit_code, second.exit.exit_code, second.curves) == (1, 0, CURVES)
    assert {item.key: item.value_json for item in second.run.config.update}["steps"] == "4"


def test_wandb_gets_samples_as_tables(offline, tmp_path):
    log_samples("wandb", tmp_path)
    tables = [json.loads(file.read_text()) for file in tmp_path.glob("wandb/offline-run-*/files/**/*.table.json")]
    cells = [json.dumps(SAMPLES[0]["prompt"]), SAMPLES[0]["completion"]]
    assert sorted(table["data"] for table in tables) == [[cells], [["c2"]], [["later"]]]


def test_wandb_runs_are_open_side_by_side_on_a_disk_and_in_a_bucket(offline, bucket, tmp_path):
    with (
        open_trackers(["wandb"], RunFolder("gs://bucket/a"), {}, "sweep", None) as log_a,
        open_trackers(["wandb"], RunFolder(tmp_path / "b"), {}, "sweep", None) as log_b,
    ):
        log_a(trained(1))
        log_b(trained(1, loss=5))
        log_a(trained(2))
    (a,), (b,) = wandb_logs(fetched(bucket, tmp_path)), wandb_logs(tmp_path / "b")
    assert (a.curves, b.curves) == ({"loss": [(1, 10), (2, 20)]}, {"loss": [(1, 5)]})
    names = [(log.run.project, log.run.run_group, log.run.display_name) for log in (a, b)]
    assert names == [("mine", "sweep", "a"), ("mine", "sweep", "b")] and a.run.run_id != b.run.run_id


def fake_wandb(monkeypatch, is_logged_in, run=None):
    settings = SimpleNamespace(mode="online", project=None, run_name=None)
    fake = SimpleNamespace(run=None, Settings=dict, setup=lambda: SimpleNamespace(settings=settings))
    fake.login = lambda prompt=True, **_: pytest.fail("it may prompt") if prompt else is_logged_in
    fake.init = lambda resume, **_: run if resume else pytest.fail("it would not continue the run")
    monkeypatch.setitem(sys.modules, "wandb", fake)


def test_wandb_without_a_login_says_what_to_do(monkeypatch, tmp_path):
    fake_wandb(monkeypatch, is_logged_in=False)
    with pytest.raises(UserError, match="wandb login"), open_trackers(["wandb"], RunFolder(tmp_path), {}, None, None):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("next_step", "expected"), [(2, [2, 3, 4, 5]), (5, [5])])
def test_a_server_gets_the_steps_that_it_lacks_and_no_other(monkeypatch, tmp_path, next_step, expected):
    sent, folder = [], RunFolder(tmp_path)
    run = SimpleNamespace(step=next_step, log=lambda _, step: sent.append(step), finish=lambda exit_code: None)
    fake_wandb(monkeypatch, is_logged_in=True, run=run)
    folder.write_rows("metrics.jsonl", [trained(step) for step in (1, 2, 3)])
    folder.write_summary({"start": {"pass@1": 0.0}})
    with open_trackers(["wandb"], folder, {}, None, 3) as log:
        log(trained(4))
        log(trained(5))
    assert sent == expected


@pytest.mark.parametrize(("name", "package"), [("tensorboard", "tensorboardX"), ("wandb", "wandb")])
def test_a_missing_package_names_its_extra(monkeypatch, name, package):
    require([name])
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{name}\]'"):
        require([name])


def test_a_misspelt_tracker_is_named(tmp_path):
    with pytest.raises(UserError, match="--track: input should be 'tensorboard' or 'wandb', not 'wanb'"):
        rlx.train("grpo", track="wanb", out=tmp_path)
