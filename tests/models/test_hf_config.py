import json
from pathlib import Path

import pytest

from rlx.errors import UserError
from rlx.models.architecture import Architecture, RopeScaling
from rlx.models.hf.config import read_architecture
from rlx.models.network import Network

# The config.json files of Qwen/Qwen2.5-0.5B, TinyLlama/TinyLlama-1.1B-Chat-v1.0 and openai-community/gpt2.
CONFIGS = json.loads((Path(__file__).parent / "fixtures" / "published_configs.json").read_text())
FIXTURES = Path(__file__).parent / "fixtures"
CONFIGS |= {
    name: json.loads((FIXTURES / name / "config.json").read_text()) for name in ("smollm3", "gemma3", "qwen3_moe")
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("name", "parameters", "rope_theta", "norm_eps", "context"),
    [
        ("qwen2", 494_032_768, 1e6, 1e-6, 32768),
        ("llama", 1_100_048_384, 1e4, 1e-5, 2048),
        ("gpt2", 124_439_808, None, 1e-5, 1024),
    ],
)
def test_published_configs_give_models_of_the_published_size(name, parameters, rope_theta, norm_eps, context):
    architecture = read_architecture(CONFIGS[name])
    assert Network(architecture).size == parameters
    assert (architecture.rope_theta, architecture.norm_eps, architecture.context) == (rope_theta, norm_eps, context)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("llama", "model_type", "mistral"),
        ("llama", "model_type", ["llama"]),
        ("llama", "architectures", ["LlamaForSequenceClassification"]),
        ("llama", "rope_scaling", LLAMA3_ROPE | {"attention_factor": 2.0}),
        ("llama", "rope_scaling", {"type": "linear", "factor": 2.0}),
        ("llama", "rope_scaling", "linear"),
        ("llama", "rope_parameters", {"rope_type": "yarn", "rope_theta": 1e4}),
        ("llama", "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_interleaved", True),
        ("llama", "sliding_window", 128),
        ("llama", "hidden_act", "gelu"),
        ("llama", "quantization_config", {"quant_method": "gptq", "bits": 4}),
        ("qwen2", "use_sliding_window", True),
        ("qwen2", "layer_types", ["sliding_attention"] * 24),
        ("gpt2", "activation_function", "gelu"),  # The exact one, where GPT-2's own is an approximation.
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("llama", "logit_softcapping", 30.0),
        ("llama", "output_multiplier", 0.5),
        ("llama", "is_causal", False),  # Being false or 0 does not make an unknown field harmless.
        ("gpt2", "residual_scale", 0),
        ("smollm3", "use_sliding_window", True),
        ("smollm3", "no_rope_layers", [1, 2, 1]),
        ("gemma3", "model_type", "gemma3"),  # It has a vision tower.
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "gelu"),
        ("gemma3", "layer_types", ["chunked_attention"] * 5),
        ("gemma3", "rope_parameters", {"full_attention": {"rope_type": "yarn", "factor": 2.0}}),
        ("gemma3", "rope_parameters", {"sliding_attention": {"rope_type": "linear", "factor": 2.0}}),
        ("gemma3", "rope_parameters", {"rope_type": "default"}),
        ("gemma3", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),  # Beside rope_parameters.
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("qwen3_moe", "use_sliding_window", True),
    ],
)
def test_what_rlx_does_not_implement_is_refused_by_name(name, field, value):
    with pytest.raises(UserError, match=f"{field}.*does not implement|does not implement the {field}"):
        read_architecture(CONFIGS[name] | {field: value})


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("llama", "hidden_size", None),
        ("llama", "hidden_size", "2048"),
        ("llama", "num_hidden_layers", 0),
        ("llama", "num_hidden_layers", True),
        ("llama", "num_key_value_heads", 5),
        ("llama", "head_dim", 63),
        ("llama", "rope_theta", "1e4"),
        ("llama", "rope_theta", 0),
        ("llama", "rms_norm_eps", float("nan")),
        ("llama", "tie_word_embeddings", "false"),
        ("llama", "attention_bias", "no"),
        ("gpt2", "n_head", 7),
        ("smollm3", "no_rope_layers", [1, 0]),
        ("gemma3", "sliding_window", 0),
        ("qwen3_moe", "num_experts_per_tok", 6),
        ("gpt2", "layer_norm_epsilon", [1e-5]),
    ],
)
def test_a_malformed_field_is_named(name, field, value):
    with pytest.raises(UserError, match=f"needs .* for {field}"):
        read_architecture(CONFIGS[name] | {field: value})


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"rope_interleaved": False, "attention_dropout": 0.1, "_name_or_path": "a/b", "unknown": None}),
        ("qwen2", {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("qwen2", {"rope_scaling": {"type": "default"}, "layer_types": ["full_attention"] * 24}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False, "pruned_heads": {}, "output_past": True, "n_inner": 3072}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 5}),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 3, "cache_implementation": "hybrid"}),
        ("gemma3", {"rope_parameters": None, "rope_theta": 300, "rope_local_base_freq": 20, "rope_scaling": LINEAR}),
    ],
)
def test_fields_that_leave_the_maths_alone_are_accepted(name, fields):
    assert read_architecture(CONFIGS[name] | fields) == read_architecture(CONFIGS[name])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_stored_architecture_reads_back(name):
    architecture = read_architecture(CONFIGS[name])
    assert Architecture.from_dict(json.loads(json.dumps(architecture.to_dict()))) == architecture


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gpt2"])
def test_the_first_releases_models_get_their_family(name):
    stored = read_architecture(json.loads((FIXTURES / name / "config.json").read_text())).to_dict()
    del stored["family"]
    assert Architecture.from_dict(stored).family == name


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
        {"rope_theta": None, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE | {"type": "llama3"}, "rope_parameters": LLAMA3_ROPE},
    ],
)
def test_llama_3s_scaling_is_read_in_either_spelling(fields):
    architecture = read_architecture(CONFIGS["llama"] | fields)
    assert (architecture.rope_theta, architecture.rope_scaling) == (5e5, RopeScaling(32, 1, 4, 8192))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_scaling": LLAMA3_ROPE | {"factor": None}}, "positive number for factor"),
        ({"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 1.0}}, "above low_freq_factor"),
        ({"rope_scaling": LLAMA3_ROPE, "rope_parameters": {"rope_type": "default"}}, "disagree"),
    ],
)
def test_unusable_scaling_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        read_architecture(CONFIGS["llama"] | fields)
