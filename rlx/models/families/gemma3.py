"""Gemma 3's text model (arXiv:2503.19786). Most layers see a sliding window, with a RoPE base of their own."""

import dataclasses
from typing import Any

from rlx.models.architecture import Architecture
from rlx.models.families import llama
from rlx.models.families.family import Family
from rlx.models.hf.fields import Fields, not_implemented, renamed

NAMES = {field: name for field, name in llama.NAMES.items() if field != "mlp_bias"} | {
    "sliding_window": "sliding_window",
    "sliding_rope_theta": "rope_local_base_freq",
    "query_scalar": "query_pre_attn_scalar",
}
MODULES = llama.MODULES | {
    "post_attention_norm": ["layers.{layer}.post_attention_layernorm"],
    "mlp_norm": ["layers.{layer}.pre_feedforward_layernorm"],
    "post_mlp_norm": ["layers.{layer}.post_feedforward_layernorm"],
}
_DEFAULTS = {"kv_heads": 4, "head_size": 256, "context": 131_072, "rope_theta": 1e6, "tied_embeddings": True}
_DEFAULTS |= {"sliding_window": 4096, "sliding_rope_theta": 1e4, "query_scalar": 256}
_FIXED = {"norm": "offset_rms", "mlp": "geglu", "qk_norm": True, "post_norms": True, "scaled_embeddings": True}
_SLIDING, _FULL, _GELU = "sliding_attention", "full_attention", "gelu_pytorch_tanh"


def read(fields: Fields) -> Architecture:
    a = llama.read_shape(fields, NAMES, **_DEFAULTS, **_FIXED)
    fields.only("hidden_activation", _GELU)
    fields.only("use_bidirectional_attention", False)
    period = fields.checked("sliding_window_pattern", 6, int)
    usual = [_SLIDING if (layer + 1) % period else _FULL for layer in range(a.layers)]
    sliding_layers = fields.layers_marked("layer_types", usual, _SLIDING, _FULL)

    # transformers 5 has RoPE's settings for each type of layer. Those of 4, in rope_scaling, are the full layers'.
    given = fields.take("rope_parameters", {})
    if not isinstance(given, dict) or given.keys() - {_SLIDING, _FULL}:
        raise not_implemented("rope_parameters", given)
    full = ("rope_parameters", given.get(_FULL)) if given else ("rope_scaling", fields.take("rope_scaling", None))
    theta, factor = _read_rope(*full, a.rope_theta, "linear")
    sliding_theta, _ = _read_rope("rope_parameters", given.get(_SLIDING), a.sliding_rope_theta)
    return dataclasses.replace(
        a, sliding_layers=sliding_layers, rope_theta=theta, rope_factor=factor, sliding_rope_theta=sliding_theta
    )


def write(a: Architecture) -> dict[str, Any]:
    return renamed(a, NAMES) | {
        "hidden_activation": _GELU,
        "layer_types": [_SLIDING if layer in a.sliding_layers else _FULL for layer in range(a.layers)],
        "rope_scaling": None if a.rope_factor == 1 else {"rope_type": "linear", "factor": a.rope_factor},
    }


def _read_rope(name: str, given: Any, theta: float | None, *scalings: str) -> tuple[float, float]:
    """Return RoPE's base and its linear factor."""
    if not isinstance(given, dict | None):
        raise not_implemented(name, given)
    rope = Fields(given or {})
    base, kind = rope.checked("rope_theta", theta, float), rope.take("rope_type", rope.take("type", "default"))
    factor = rope.checked("factor", None, float) if kind == "linear" else 1.0
    if kind not in ("default", *scalings) or rope.left:
        raise not_implemented(name, given)
    return base, factor


GEMMA3 = Family("Gemma3ForCausalLM", read, write, MODULES)
