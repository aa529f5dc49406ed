import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import rlx
from rlx.api import layers, provenance
from rlx.cli import main
from rlx.data.sources import eval_sets
from rlx.labelling.ledger import Written
from rlx.parallel.memory import IN_TRAINING, explaining_out_of_memory
from rlx.runs.folder import RunFolder

CHAT_MODEL = str(Path(__file__).parents[1] / "models" / "fixtures" / "llama")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text("question,answer\n[b]1+1,2\n2+2,4\n" + "9+" * 20 + "9,189\n")
    Path("held.csv").write_text("question,answer\n3+3,6\n")
    return ["--data", "sums.csv", "--eval-data", "held.csv", "--max-prompt-tokens", "30", "--max-new-tokens", "8"]


def test_a_dry_run_shows_counts_a_prompt_and_rewards_and_writes_nothing(data, capsys, monkeypatch):
    monkeypatch.setattr("rlx.models.source.ModelSource.params", None)  # No weight is read.
    assert main(["train", "grpo", *data, "--model", CHAT_MODEL, "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "training: 2 prompts, and 1 too long" in shown
    assert "U: [b]1+1\nA:" in shown
    assert re.search(r"line 2 +'2' +1 *\n.*line 2 +'I do not know.' +0", shown)
    assert sorted(path.name for path in Path().iterdir()) == ["held.csv", "sums.csv"]


def test_a_dry_run_fails_where_a_reward_would(data, capsys):
    Path("last.py").write_text("def last(completions):\n    return [float(c[-1] == '2') for c in completions]\n")
    assert main(["train", "grpo", *data, "--reward", "last.py:last", "--dry-run"]) == 2
    assert "last raised IndexError" in capsys.readouterr().err


@pytest.mark.parametrize(("algorithm", "copies"), [("dr-grpo", 3), ("grpo", 4), ("ppo", 7)])
def test_the_estimate_counts_the_moments_the_reference_and_the_critic(algorithm, copies, capsys):
    """medium has 8 x (4 + 9) x 256^2 + 257 x 256 + 17 x 256 weights."""
    rlx.train(algorithm, model="medium", difficulty=3, dry_run=True)
    assert f"weights {copies * 4 * 6_885_888 / 2**30:.2f} GiB" in capsys.readouterr().out


def test_the_estimate_shares_the_moments_among_the_devices(capsys, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    rlx.train("dr-grpo", model="medium", difficulty=3, dry_run=True)
    assert f"weights {(1 + 2 / 4) * 4 * 6_885_888 / 2**30:.2f} GiB" in capsys.readouterr().out


def test_a_dry_run_says_how_many_devices_would_do(capsys, monkeypatch):
    """0.44 billion weights are 1.6 GiB. With two moments, a reference and two gradients they are six times that."""
    monkeypatch.setattr("rlx.parallel.devices.memory_bytes", lambda: 4 * 2**30)
    options = {"layers": 32, "width": 1024, "heads": 8, "gradient_checkpointing": True, "eval_prompts": 4}
    rlx.train("grpo", **options, difficulty=3, task="grid", dry_run=True)
    shown = capsys.readouterr()
    assert "With sharded weights, 4 such devices would do." in shown.out
    assert "4 such devices would do" in " ".join(shown.err.split())


def test_a_run_that_will_not_fit_is_warned(capsys):
    rlx.train("grpo", difficulty=3, prompts_per_step=10**9, dry_run=True)
    assert re.search(r"warning: training needs about .* --lora-rank", capsys.readouterr().err)


def test_a_failed_allocation_names_the_remedies():
    with pytest.raises(rlx.RunFailed, match=r"out of memory.*--microbatches"), explaining_out_of_memory(IN_TRAINING):
        jax.jit(lambda x: jnp.full((2**25, 2**25), x))(1.0).block_until_ready()
    with pytest.raises(ValueError, match="another"), explaining_out_of_memory(IN_TRAINING):
        raise ValueError("another")


def test_held_out_sets_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("split=test").mkdir()
    Path("split=test/part.parquet").touch()
    given = ["a/dev.jsonl.gz", "hard=b=c.csv", "tfds:gsm8k:test", "split=test/part.parquet"]
    assert eval_sets(given) == dict(dev=given[0], hard="b=c.csv", part=given[3], **{"tfds-gsm8k-test": given[2]})
    with pytest.raises(rlx.UserError, match="the name test is taken"):
        eval_sets(["a/test.csv", "b/test.csv"])


def test_a_file_that_rlx_wrote_is_data(tmp_path):
    file = tmp_path / "texts.jsonl"
    file.write_text('{"text": "a"}\n{"text": "b"}\n')
    assert rlx.train("sft", data=Written(file, 2, {}), steps=1, out=tmp_path / "run", quiet=True).summary["steps"] == 1


def test_a_path_may_begin_in_the_home_folder(data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("llama").symlink_to(CHAT_MODEL)
    paths = ["--data=~/sums.csv", "--eval-data=~/held.csv", "--model=~/llama"]
    assert main(["train", "grpo", *paths, "--max-new-tokens", "8", "--dry-run"]) == 0
    assert provenance.absolute("~/sums.csv") == str((tmp_path / "sums.csv").resolve())
    assert RunFolder("~/run").path == RunFolder(tmp_path / "run").path


def test_the_same_folder_by_a_relative_path_is_no_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("base", "other"):
        Path(name).mkdir()
    run = {"task": "sort", "model": str(Path("base").resolve()), "lr": 0.5, "system_prompt": "long " * 1000}
    assert layers.inherit(run, {"model": "base/", "system_prompt": "long " * 1000})["lr"] == 0.5
    assert "lr" not in layers.inherit(run, {"model": "other"})
