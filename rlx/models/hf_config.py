"""A Hugging Face `config.json` read into an Architecture.

Every field is either used, known to leave the logits alone, or refused. A field that rlx has never
seen is refused too, since nothing says that it leaves the maths alone.
"""

import math
import re
from typing import Any

from rlx.errors import UserError
from rlx.models.architecture import Architecture

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "gpt2": "GPT2LMHeadModel"}

# Bookkeeping, initialisation, generation defaults, unused heads, and dropout, which is off in RL training.
_HARMLESS = re.compile(
    r"_.*|transformers.*|unsloth.*|(torch_)?dtype|use_cache|is_llama_config|pretraining_tp|initializer_range"
    r"|.*_token_id|.*_pdrop|.*dropout|summary_.*|id2label|label2id|num_labels|problem_type|n_ctx|n_special"
    r"|task_specific_params|tokenizer_class|return_dict.*|gradient_checkpointing|use_mrope"
    r"|output_(attentions|hidden_states|scores|past)|torchscript|use_bfloat16|is_decoder|early_stopping"
    r"|reorder_and_upcast_attn|predict_special_tokens|max_window_layers|chunk_size_feed_forward|name_or_path"
    r"|do_sample|temperature|top_k|top_p|num_beams|max_length|min_length|repetition_penalty|length_penalty"
)
# Features that rlx lacks, and that a config may name so long as it leaves them off.
_SWITCHED_OFF = (
    "add_cross_attention",
    "is_encoder_decoder",
    "pruned_heads",
    "rope_interleaved",
    "scale_attn_by_inverse_layer_idx",
    "tie_encoder_decoder",
    "use_sliding_window",
)


class _Fields:
    """Hands each field out once, so that whatever is left at the end was not understood."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.left = {name: value for name, value in config.items() if value is not None}

    def size(self, name: str, default: int | None = None) -> int:
        value = self.left.pop(name, default)
        if type(value) is not int or value < 1:
            raise _malformed(name, value, "a positive whole number")
        return value

    def number(self, name: str, default: float) -> float:
        value = self.left.pop(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise _malformed(name, value, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.left.pop(name, default)
        if value not in (False, True):
            raise _malformed(name, value, "true or false")
        return bool(value)

    def take(self, name: str, default: Any) -> Any:
        return self.left.pop(name, default)

    def only(self, name: str, *implemented: Any) -> None:
        value = self.left.pop(name, implemented[0])
        if value not in implemented:
            raise _not_implemented(name, value)


def _malformed(name: str, value: Any, wanted: str) -> UserError:
    return UserError(f"config.json needs {wanted} for {name}, not {value!r:.100}")


def _not_implemented(name: str, value: Any) -> UserError:
    return UserError(f"config.json sets {name} to {value!r:.100}, which rlx does not implement")


def read_architecture(config: dict[str, Any]) -> Architecture:
    fields = _Fields(config)
    family = fields.take("model_type", None)
    if not isinstance(family, str) or family not in _CLASSES:
        raise UserError(f"rlx does not implement the model_type {family!r}, only {', '.join(_CLASSES)}")
    fields.only("architectures", [_CLASSES[family]])
    for name in _SWITCHED_OFF:
        fields.only(name, False, {})
    architecture = _gpt2(fields) if family == "gpt2" else _llama(fields, is_qwen=family == "qwen2")
    for name, value in fields.left.items():
        if not _HARMLESS.fullmatch(name):
            raise _not_implemented(name, value)
    return architecture


def _llama(fields: _Fields, is_qwen: bool) -> Architecture:
    width, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    layers = fields.size("num_hidden_layers")
    fields.only("hidden_act", "silu", "swish")
    fields.only("layer_types", ["full_attention"] * layers)
    fields.only("partial_rotary_factor", 1)
    if is_qwen:
        fields.take("sliding_window", None)  # It counts only under use_sliding_window.
    kv_heads, head_size = fields.size("num_key_value_heads", heads), fields.size("head_dim", width // heads)
    if heads % kv_heads:
        raise _malformed("num_key_value_heads", kv_heads, "a divisor of num_attention_heads")
    if head_size % 2:
        raise _malformed("head_dim", head_size, "an even number")
    # Qwen2's biases are fixed, whatever its config says. A tensor that disagrees is refused when it is read.
    attention_bias = fields.flag("attention_bias", False) and not is_qwen
    mlp_bias = fields.flag("mlp_bias", False) and not is_qwen
    return Architecture(
        vocab_size=fields.size("vocab_size"),
        layers=layers,
        width=width,
        mlp_width=fields.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=fields.size("max_position_embeddings", 32768 if is_qwen else 2048),
        rope_theta=_rope_theta(fields),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        qkv_bias=is_qwen or attention_bias,
        output_bias=attention_bias,
        mlp_bias=mlp_bias,
        tied_embeddings=fields.flag("tie_word_embeddings", False),
    )


def _rope_theta(fields: _Fields) -> float:
    theta = fields.number("rope_theta", 10_000.0)
    for name in ("rope_parameters", "rope_scaling"):
        given = fields.take(name, {})
        if not isinstance(given, dict):
            raise _not_implemented(name, given)
        rope = _Fields(given)
        theta = rope.number("rope_theta", theta)
        plain = [("rope_type", "default"), ("type", "default"), ("partial_rotary_factor", 1)]
        if any(item not in plain for item in rope.left.items()):
            raise _not_implemented(name, rope.left)
    return theta


def _gpt2(fields: _Fields) -> Architecture:
    width, heads = fields.size("n_embd"), fields.size("n_head")
    if width % heads:
        raise _malformed("n_head", heads, "a divisor of n_embd")
    fields.only("activation_function", "gelu_new", "gelu_pytorch_tanh")
    fields.only("scale_attn_weights", True)
    return Architecture(
        vocab_size=fields.size("vocab_size"),
        layers=fields.size("n_layer"),
        width=width,
        mlp_width=fields.size("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        context=fields.size("n_positions", 1024),
        rope_theta=None,
        norm="layer",
        norm_eps=fields.number("layer_norm_epsilon", 1e-5),
        mlp="gelu",
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        tied_embeddings=fields.flag("tie_word_embeddings", True),
    )
