"""Llama 2 and 3 (arXiv:2407.21783), and the names and checks that the families derived from it share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rlx.errors import UserError
from rlx.models.architecture import Architecture, RopeScaling
from rlx.models.families.family import Family
from rlx.models.hf.fields import Fields, malformed, not_implemented, renamed

# The names in config.json of the fields of Architecture and RopeScaling.
NAMES = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "context": "max_position_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "output_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "tied_embeddings": "tie_word_embeddings",
}
_SCALING_NAMES = {
    "factor": "factor",
    "slow_turns": "low_freq_factor",
    "fast_turns": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
MODULES = {
    "embed": ["embed_tokens"],
    "attention_norm": ["layers.{layer}.input_layernorm"],
    "qkv": [f"layers.{{layer}}.self_attn.{part}_proj" for part in "qkv"],
    "query_norm": ["layers.{layer}.self_attn.q_norm"],
    "key_norm": ["layers.{layer}.self_attn.k_norm"],
    "attention_out": ["layers.{layer}.self_attn.o_proj"],
    "mlp_norm": ["layers.{layer}.post_attention_layernorm"],
    "mlp_in": ["layers.{layer}.mlp.gate_proj", "layers.{layer}.mlp.up_proj"],
    "mlp_out": ["layers.{layer}.mlp.down_proj"],
    "final_norm": ["norm"],
    "unembed": ["lm_head"],
}


def read(fields: Fields, names: Mapping[str, str] = NAMES, **defaults: Any) -> Architecture:
    """Read a config that is laid out as Llama's. `defaults` are a family's own, for what the config leaves out."""
    a = read_shape(fields, names, **defaults)
    fields.only("hidden_act", "silu", "swish")
    fields.only("layer_types", ["full_attention"] * a.layers)
    # transformers 4 writes RoPE's settings as rope_scaling, and 5 as rope_parameters.
    given = {name: fields.take(name, {}) for name in ("rope_parameters", "rope_scaling")}
    readings = {_read_rope(name, settings, a.rope_theta) for name, settings in given.items() if settings != {}}
    if len(readings) > 1:
        raise UserError("config.json has rope_parameters and rope_scaling that disagree: keep one")
    theta, scaling = readings.pop() if readings else (a.rope_theta, None)
    return dataclasses.replace(a, rope_theta=theta, rope_scaling=scaling)


def write(architecture: Architecture, names: Mapping[str, str] = NAMES) -> dict[str, Any]:
    scaling = architecture.rope_scaling
    rope = scaling and {"rope_type": "llama3", **renamed(scaling, _SCALING_NAMES)}
    return renamed(architecture, names) | {"hidden_act": "silu", "rope_scaling": rope}


def read_shape(fields: Fields, names: Mapping[str, str], **defaults: Any) -> Architecture:
    """Read and check the fields in `names`."""
    given = fields.read(names, required=("vocab_size", "layers", "width", "heads", "mlp_width"))
    fields.only("partial_rotary_factor", 1)
    heads = given["heads"]
    usual = {"kv_heads": heads, "head_size": given["width"] // heads, "context": 2048, "tied_embeddings": False}
    a = Architecture(**usual | defaults | given, qkv_bias=given.get("output_bias", False))
    if a.heads % a.kv_heads:
        raise malformed("num_key_value_heads", a.kv_heads, "a divisor of num_attention_heads")
    if a.head_size % 2 or not a.head_size:
        raise malformed("head_dim", a.head_size, "a positive even number")
    return a


def _read_rope(name: str, given: Any, theta: float | None) -> tuple[float, RopeScaling | None]:
    if not isinstance(given, dict):
        raise not_implemented(name, given)
    rope = Fields(given)
    base, kind = rope.checked("rope_theta", theta, float), rope.take("rope_type", rope.take("type", "default"))
    scaling = RopeScaling(**rope.read(_SCALING_NAMES, required=_SCALING_NAMES)) if kind == "llama3" else None
    if scaling and scaling.fast_turns <= scaling.slow_turns:
        raise malformed("high_freq_factor", scaling.fast_turns, "a number above low_freq_factor")
    if kind not in ("default", "llama3") or rope.take("partial_rotary_factor", 1) != 1 or rope.left:
        raise not_implemented(name, given)
    return base, scaling


LLAMA = Family("LlamaForCausalLM", read, write, MODULES)
