"""Exports of run folders that are put together here, with no training."""

import dataclasses
import json
import os
import shutil
import subprocess
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
import yaml

import rlx
from rlx.cli import main
from rlx.models import chat
from rlx.models.lora import Lora
from rlx.models.network import Network
from rlx.models.source import find_model
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import CONFIG, MODEL, RunFolder
from rlx.runs.saved import open_model

FIXTURES = Path(__file__).parents[1] / "models" / "fixtures"
FAMILIES = ["llama", "llama3", "qwen2", "qwen3", "gpt2", "smollm3", "gemma3", "qwen3_moe"]
LORA = Lora(rank=2, alpha=3.0)


def make_run(path, name, lora=False, tokenizer=None, **options):
    """One checkpoint, of the model's own weights or of a random adapter over them."""
    name = str(FIXTURES / name) if name in FAMILIES else name
    source, folder, rng = find_model(name), RunFolder(path), np.random.default_rng(0)
    source = dataclasses.replace(source, tokenizer=dataclasses.replace(source.tokenizer, **tokenizer or {}))
    params, frozen = source.params(seed=0), {}
    if lora:
        options |= {"lora_rank": LORA.rank, "lora_alpha": LORA.alpha}
        shapes = Network(source.architecture, lora=LORA).shapes
        params, frozen = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(x.dtype), shapes), {"base": params}
    folder.write(CONFIG, yaml.safe_dump({"model": name, "max_new_tokens": 8, **options}))
    folder.write(MODEL, source.to_json())
    folder.write_summary({"steps": 1, "final": {"n": 1}, "best": {"step": 1}})
    Checkpoints(folder).save(1, frozen, {"params": params})
    return path


def tensors_in(folder, pattern="model*.safetensors"):
    return {name: x for file in folder.glob(pattern) for name, x in safetensors.numpy.load_file(file).items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"), "tiny")


@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_has_the_tensors_that_transformers_saved_and_reads_back(tmp_path, name):
    out = rlx.export(make_run(tmp_path / "run", name), tmp_path / "out")
    expected = {tensor: x.astype(np.float32) for tensor, x in tensors_in(FIXTURES / name).items()}
    chex.assert_trees_all_equal(tensors_in(out), expected, strict=True)
    before, after = find_model(str(FIXTURES / name)), find_model(str(out))
    assert (after.architecture, after.tokenizer) == (before.architecture, before.tokenizer)
    config, original = (json.loads((folder / "config.json").read_text()) for folder in (out, FIXTURES / name))
    assert all(config[field] == original[field] for field in ("model_type", "architectures", "eos_token_id"))
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_a_built_in_model_reads_back_as_one(run, tmp_path, capsys):
    assert main(["export", str(run), str(tmp_path / "new" / "out")]) == 0
    assert capsys.readouterr() == (f"{tmp_path / 'new' / 'out'}\n", "These are the weights of step 1.\n")
    exported = find_model(str(tmp_path / "new" / "out"))
    assert exported.is_built_in
    assert exported.tokenizer.encode(["é\n"]) == [[0xC3, 0xA9, 0x0A]]
    chex.assert_trees_all_equal(exported.params(seed=1), find_model("tiny").params(seed=0))


@pytest.mark.parametrize(("checkpoint", "scale"), [("last", 2), ("best", 1), (1, 1)])
def test_the_checkpoint_is_chosen(run, tmp_path, checkpoint, scale):
    longer, params = shutil.copytree(run, tmp_path / "run"), find_model("tiny").params(seed=0)
    Checkpoints(RunFolder(longer)).save(2, {}, {"params": jax.tree.map(lambda x: 2 * x, params)})
    out = rlx.export(longer, tmp_path / "out", checkpoint=checkpoint)
    np.testing.assert_array_equal(tensors_in(out)["model.norm.weight"], np.full(64, scale))


@pytest.mark.parametrize(("name", "matrices"), [("qwen3", 14), ("gpt2", 8), ("qwen3_moe", 8), ("tiny", 14)])
def test_an_adapter_added_by_pefts_formula_gives_the_merged_export(tmp_path, name, matrices):
    run = make_run(tmp_path / "run", name, lora=True)
    merged, out = rlx.export(run, tmp_path / "merged"), rlx.export(run, tmp_path / "adapter", adapter=True)
    config, adapter = json.loads((out / "adapter_config.json").read_text()), tensors_in(out, "adapter_model.*")
    base = Path(config["base_model_name_or_path"])
    assert base == (out / "base" if name == "tiny" else FIXTURES / name)
    weights = {tensor: x.astype(np.float32) for tensor, x in tensors_in(base).items()}
    targets = [tensor for tensor in weights if tensor.endswith(tuple(f"{m}.weight" for m in config["target_modules"]))]
    for tensor in targets:
        a, b = (adapter.pop(f"base_model.model.{tensor.removesuffix('weight')}lora_{x}.weight") for x in "AB")
        change = config["lora_alpha"] / config["r"] * b @ a
        weights[tensor] += change.T if config["fan_in_fan_out"] else change
    assert (len(targets), adapter) == (matrices, {})
    chex.assert_trees_all_close(weights, tensors_in(merged), atol=1e-6)


def test_the_user_is_told_how_to_prompt(tmp_path, capsys):
    habits = {"system_prompt": "Be\n```\n'brief'", "prompt_template": "Q: {prompt}\n", "stop": ["\n\n"]}
    out = rlx.export(make_run(tmp_path / "run", "llama", **habits), tmp_path / "out")
    assert f"a system prompt, a prompt template, stop strings. {out / 'README.md'} shows" in capsys.readouterr().err
    readme = (out / "README.md").read_text()
    assert all(repr(value) in readme for value in habits.values())
    assert readme.count("\n```") == 2


def test_an_export_names_its_end_token_where_the_model_gave_only_the_id(tmp_path):
    out = rlx.export(make_run(tmp_path / "run", "gpt2", tokenizer={"special_tokens": {}}), tmp_path / "out")
    assert json.loads((out / "tokenizer_config.json").read_text())["eos_token"] == "</s>"


@pytest.mark.parametrize("stored", [{}, {"chat_template": None}])
def test_a_built_in_export_has_the_plain_template_and_still_takes_raw_text(tmp_path, stored):
    out = rlx.export(make_run(tmp_path / "run", "tiny", tokenizer=stored), tmp_path / "out")
    model = find_model(str(out))
    assert (out / "chat_template.jinja").read_text() == chat.PLAIN_TEMPLATE
    assert model.is_built_in and not model.tokenizer.is_chat_model


@pytest.mark.parametrize("tools", [[], ["count"]])
def test_an_export_shows_tools_to_transformers_if_the_run_used_any(tmp_path, tools):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    run = make_run(tmp_path / "run", "llama", tokenizer={"chat_template": template}, chat_template_kwargs={"a": 1})
    RunFolder(run).write_summary({"steps": 1, "final": {"n": 1}, "data": {"tools": tools}})
    out = rlx.export(run, tmp_path / "out")
    exported = (out / "chat_template.jinja").read_text()
    messages = [*MESSAGES, {"role": "assistant", "tool_calls": [chat.TRIAL_CALL]}, {"role": "tool", "content": "7"}]
    (text,), _ = render_jinja_template([messages], chat_template=exported, bos_token="<s>")
    assert (text == open_model(str(run)).tokenizer.render_chat(messages, False)) == bool(tools)
    assert (exported == template) != bool(tools)
    assert "**{'a': 1}" in (out / "README.md").read_text()


def test_a_chat_template_gains_the_bos_token_that_training_added(tmp_path):
    run = make_run(tmp_path / "run", "llama", tokenizer={"chat_template": "  {% if true %}Hi{% endif %}"})
    assert find_model(str(rlx.export(run, tmp_path / "out"))).tokenizer.render_chat([]) == "<s>Hi"


def test_an_empty_working_directory_is_filled_in_place(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rlx.export(run, ".")
    files = "README.md chat_template.jinja config.json generation_config.json model.safetensors"
    files += " tokenizer.json tokenizer_config.json"
    assert " ".join(sorted(path.name for path in Path().iterdir())) == files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{run} taken", "is not an empty folder"),
        ("{run} taken/notes.txt", "is not an empty folder"),
        ("{run} taken/notes.txt/out", "cannot write"),
        ("{run} out --adapter", "without --lora-rank, so it has no adapter"),
        ("{run} out --checkpoint 7", "has no checkpoint 7"),
        ("{run} gs://bucket/out", "local folder"),
        ("taken out", "taken is not a run folder"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("mine")
    assert main(["export", *arguments.format(run=run).split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(map(str, Path().rglob("*"))) == ["taken", "taken/notes.txt"]
    assert Path("taken/notes.txt").read_text() == "mine"


def test_a_damaged_checkpoint_leaves_no_folder(run, tmp_path, capsys):
    damaged = shutil.copytree(run, tmp_path / "run")
    for file in (damaged / "checkpoints").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:10])
    assert main(["export", str(damaged), str(tmp_path / "new" / "out")]) == 2
    assert "checkpoints/1 is damaged" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [damaged]


def test_a_full_disk_leaves_nothing(run, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(rlx.UserError, match=r"cannot write.*No space left"):
        rlx.export(run, tmp_path)
    assert list(tmp_path.iterdir()) == []


TORCH_PYTHON = os.environ.get("RLX_TORCH_PYTHON")
TEXT, MESSAGES = "the café is  12 .\n" * 3, [{"role": "user", "content": "Café?"}]
HABITS = {"system_prompt": "Be 'brief'.", "prompt_template": "Q: {prompt}\n"}
# The model, what is exported of it, and the run's options.
CASES = {
    **{f"{name} {kind}": (name, kind, {}) for name in ("tiny", *FAMILIES) for kind in ("merged", "adapter")},
    "tiny-moe": ("tiny-moe", "whole", {}),
    "chat": ("llama", "whole", HABITS),
    "plain": ("llama", "whole", HABITS | {"chat": False}),
    "chat without BOS": ("llama", "whole", {"tokenizer": {"chat_template": "U: {{ messages[0].content }}"}}),
    "stop strings": ("tiny", "whole", {"stop": [chr(code) for code in range(33, 127)], "max_new_tokens": 32}),
    "end tokens": ("qwen3", "whole", {"tokenizer": {"end_ids": list(range(1, 200))}}),
}


@pytest.fixture(scope="module")
def read_by_transformers(tmp_path_factory):
    if not TORCH_PYTHON:
        pytest.skip("set RLX_TORCH_PYTHON to a Python that has torch, transformers 5 and peft")
    place, questions = tmp_path_factory.mktemp("exports"), {}
    for case, (name, kind, options) in CASES.items():
        run = make_run(place / case / "run", name, lora=kind != "whole", **options)
        out = rlx.export(run, place / case / "out", adapter=kind == "adapter")
        (ids,) = open_model(str(run)).tokenizer.encode([TEXT])
        questions[case] = {"folder": str(out), "text": TEXT, "messages": MESSAGES, "ids": ids}
    files = [place / "questions.json", place / "answers.json"]
    files[0].write_text(json.dumps(questions))
    command = [TORCH_PYTHON, Path(__file__).with_name("read_exports.py"), *files]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return {case: (place / case / "run", found) for case, found in json.loads(files[1].read_text()).items()}


@pytest.mark.parametrize("case", CASES)
def test_transformers_reads_an_export_as_rlx_does(read_by_transformers, case, record_property):
    run, found = read_by_transformers[case]
    model, tokenizer = rlx.load(run), open_model(str(run)).tokenizer
    assert found["warnings"] == []
    assert [found["ids"]] == tokenizer.encode([TEXT])
    if tokenizer.chat_template:
        rendered = tokenizer.render_chat(MESSAGES)
        assert found["chat"] == ("<s>" if case == "chat without BOS" else "") + rendered
        assert [found["chat_ids"]] == tokenizer.encode([rendered])

    is_chat = tokenizer.is_chat_model and case != "plain"
    with jax.default_matmul_precision("float32"):
        logits = model.logits(found["ids"] + found["greedy"][:-1])
        drawn = model.sample("Your prompt", temperature=0, dtype="float32", chat=is_chat)
    length = len(found["ids"])
    difference = float(np.abs(logits[:length] - found["logits"]).max())
    record_property("largest_difference", difference)
    assert difference < 5e-5
    assert found["greedy"] == logits[length - 1 :].argmax(-1).tolist()
    assert found["readme_ids"][-len(drawn.token_ids) :] == drawn.token_ids
    if case == "end tokens":
        *before, last = found["greedy"]
        assert last in tokenizer.end_ids and not set(before) & set(tokenizer.end_ids)
    if case in ("end tokens", "stop strings"):
        assert not drawn.truncated
