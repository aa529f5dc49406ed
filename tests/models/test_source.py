"""Model folders that are unusual or broken."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from rlx.errors import UserError
from rlx.models.source import ModelSource, find_model

FIXTURES = Path(__file__).parent / "fixtures"
UP = "model.layers.3.mlp.up_proj.weight"
SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.fixture
def llama(tmp_path):
    return shutil.copytree(FIXTURES / "llama", tmp_path / "llama")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(FIXTURES / "llama3", tmp_path / "llama3")


@pytest.fixture
def gpt2(tmp_path):
    return shutil.copytree(FIXTURES / "gpt2", tmp_path / "gpt2")


def weights_of(folder):
    return find_model(str(folder)).params(seed=0)


def set_fields(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def set_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    (folder / "model.safetensors").unlink()
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (UP, None, "lack the tensor layers.3.mlp.up_proj.weight"),
        ("lm_head.weight", None, "lack the tensor lm_head.weight"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(6, np.float32), "q_norm.weight.*no use for"),
        (UP, np.ones((16, 12), np.float32), "shape of .*layers.3.mlp.up_proj.weight"),
        (UP, np.ones((13, 16), np.float32), "shape of .*layers.3.mlp.up_proj.weight"),
        ("model.norm.weight", np.ones(1, np.float32), "shape of norm.weight"),
        ("model.norm.weight", np.ones((), np.float32), "shape of norm.weight"),
        (UP, np.ones((12, 16), np.int8), "up_proj.weight is stored as I8"),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(llama, name, tensor, message):
    set_tensors(llama, {name: tensor})
    with pytest.raises(UserError, match=message):
        weights_of(llama)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 4}, "layers.4.*no use for"),
        ({"mlp_bias": False}, "mlp.*bias.*no use for"),
        ({"vocab_size": 300}, "shape of embed_tokens.weight"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_config_that_disagrees_with_the_weights_is_refused(llama, fields, message):
    set_fields(llama / "config.json", **fields)
    with pytest.raises(UserError, match=message):
        weights_of(llama)


def test_shards_are_read_as_one_file(llama):
    tensors = list(load_file(FIXTURES / "llama" / "model.safetensors").items())
    (llama / "model.safetensors").unlink()
    for shard in (0, 1):
        save_file(dict(tensors[shard::2]), llama / f"model-0000{shard + 1}-of-00002.safetensors")
    chex.assert_trees_all_equal(weights_of(llama), weights_of(FIXTURES / "llama"))


def test_an_index_says_which_files_are_the_weights(sharded):
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace(SHARD, "rest.safetensors"))
    shutil.copy(sharded / SHARD, sharded / "rest.safetensors")
    chex.assert_trees_all_equal(weights_of(sharded), weights_of(FIXTURES / "llama3"))


def test_a_missing_shard_is_named(sharded):
    (sharded / SHARD).unlink()
    with pytest.raises(UserError, match=f"lacks the shard {SHARD}"):
        weights_of(sharded)


def test_a_lone_file_beside_an_index_is_refused(sharded):
    shutil.copy(sharded / SHARD, sharded / "model.safetensors")
    with pytest.raises(UserError, match="keep one set"):
        weights_of(sharded)


@pytest.mark.parametrize("place", ["../{shard}", "{outside}/{shard}", "pytorch_model.bin"])
def test_a_shard_is_a_safetensors_file_inside_the_folder(sharded, place):
    (sharded / SHARD).rename(sharded.parent / SHARD)
    elsewhere = place.format(shard=SHARD, outside=sharded.parent)
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace(SHARD, elsewhere))
    with pytest.raises(UserError, match="not a safetensors file inside"):
        weights_of(sharded)


@pytest.mark.parametrize("weight_map", [None, {}, [SHARD], {"lm_head.weight": 1}])
def test_a_malformed_index_is_named(sharded, weight_map):
    set_fields(sharded / INDEX, weight_map=weight_map)
    with pytest.raises(UserError, match=INDEX):
        weights_of(sharded)


def test_pickled_weights_are_refused(llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin is a pickle"):
        weights_of(llama)


@pytest.mark.parametrize("model_type", ["llama", "its_own"])
def test_a_model_with_code_of_its_own_is_refused(llama, model_type):
    set_fields(llama / "config.json", model_type=model_type, auto_map={"AutoModelForCausalLM": "modeling.Custom"})
    with pytest.raises(UserError, match=r"auto_map.*runs no model's code"):
        find_model(str(llama))


def test_an_adapter_is_not_taken_for_a_model(llama):
    (llama / "config.json").rename(llama / "adapter_config.json")
    with pytest.raises(UserError, match="is a PEFT adapter"):
        find_model(str(llama))


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_recognised(llama, file):
    (llama / file).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n")
    with pytest.raises(UserError, match=f"{file} is a git-lfs pointer.*git lfs pull"):
        weights_of(llama)


def test_two_sets_of_weights_are_refused(llama):
    shutil.copy(llama / "model.safetensors", llama / "model-old.safetensors")
    with pytest.raises(UserError, match="repeats the tensor"):
        weights_of(llama)


def test_an_older_checkpoints_names_and_redundant_tensors_are_understood(gpt2):
    tensors = {name.removeprefix("transformer."): x for name, x in load_file(gpt2 / "model.safetensors").items()}
    tensors |= {"h.0.attn.bias": np.tri(64, dtype=bool), "lm_head.weight": tensors["wte.weight"].copy()}
    (gpt2 / "model.safetensors").unlink()
    save_file(tensors, gpt2 / "model.safetensors")
    chex.assert_trees_all_equal(weights_of(gpt2), weights_of(FIXTURES / "gpt2"))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(llama, file):
    (llama / file).unlink()
    with pytest.raises(UserError, match=f"has no {file}"):
        weights_of(llama)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
@pytest.mark.parametrize("content", ["cut short", b"", b"[]", b"\xff\xfe\x00"])
def test_a_broken_file_is_named(llama, file, content):
    path = llama / file
    path.write_bytes(path.read_bytes()[:-20] if content == "cut short" else content)
    with pytest.raises(UserError, match=file):
        weights_of(llama)


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [("generation_config.json", "eos_token_id", "</s>"), ("tokenizer_config.json", "bos_token", {"id": 0})],
)
def test_a_malformed_special_token_is_named(llama, file, field, value):
    set_fields(llama / file, **{field: value})
    with pytest.raises(UserError, match=field):
        find_model(str(llama))


def test_end_tokens_come_from_every_file_and_lie_in_the_vocabulary(llama):
    set_fields(llama / "config.json", eos_token_id=7)
    set_fields(llama / "generation_config.json", eos_token_id=[9, -1, 266])
    assert find_model(str(llama)).tokenizer.end_ids == [1, 7, 9]


@pytest.mark.parametrize(
    "template", ["{{ bos_token }}hi", [{"name": "tools", "template": "no"}, {"name": "default", "template": "<s>hi"}]]
)
def test_a_chat_template_is_found_in_the_tokenizers_config(llama, template):
    (llama / "chat_template.jinja").unlink()
    set_fields(llama / "tokenizer_config.json", chat_template=template, bos_token={"content": "<s>"})
    assert find_model(str(llama)).tokenizer.render_chat([]) == "<s>hi"


def test_a_template_that_is_named_for_tools_is_taken_when_there_are_tools(llama):
    (llama / "chat_template.jinja").unlink()
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools }}{{ messages }}"}]
    set_fields(llama / "tokenizer_config.json", chat_template=named)
    tokenizer = find_model(str(llama)).tokenizer
    assert tokenizer.render_chat([]) == "plain"
    assert tokenizer.render_chat([{"role": "user", "content": "Q"}], tools=[{"name": "count"}]).endswith("'Q'}]")


def test_sampling_stops_where_the_template_ends_a_turn(llama):
    (llama / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<s>\n{% endfor %}")
    source = find_model(str(llama))
    eos, turn_end = map(source.tokenizer.token_id, ("</s>", "<s>"))
    assert {eos, turn_end} <= set(source.tokenizer.end_ids)
    assert source.tokenizer.closing == [eos]


def test_a_token_that_the_model_lacks_is_refused_only_where_a_text_has_it(gpt2):
    core = tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    core.add_special_tokens(["[PAD]"])
    core.save(str(gpt2 / "tokenizer.json"))
    source = find_model(str(gpt2))
    for tokenizer in (source.tokenizer, ModelSource.from_json(source.to_json(), dict).tokenizer):
        assert tokenizer.encode(["the"]) == [[core.token_to_id("the")]]
        with pytest.raises(UserError, match=r"'\[PAD\]' \(id 266\).*only 266 tokens"):
            tokenizer.encode(["the", "the[PAD]"])


def test_an_id_that_the_tokenizer_lacks_adds_no_text():
    source = find_model(str(FIXTURES / "qwen2"))
    the = source.tokenizer.token_id("the")
    assert source.tokenizer.decode([[the, source.architecture.vocab_size - 1, the]]) == ["thethe"]


@pytest.mark.parametrize("name", ["tiny", "llama", "llama3", "qwen3", "gpt2"])
def test_a_model_survives_being_written_as_json(name):
    source = find_model(name if name == "tiny" else str(FIXTURES / name))
    restored = ModelSource.from_json(source.to_json(), dict)
    assert (restored.architecture, restored.tokenizer) == (source.architecture, source.tokenizer)
    assert hash(restored.architecture) == hash(source.architecture)
    assert restored.is_built_in == (name == "tiny")


@pytest.mark.parametrize(("name", "message"), [("tinny", "did you mean tiny"), ("./absent", "no model './absent'")])
def test_a_name_that_cannot_be_a_hub_id_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        find_model(name)
