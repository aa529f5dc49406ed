"""GPT-2: learned positions, LayerNorm, a plain GELU MLP, and biases everywhere."""

from typing import Any

from rlx.models.architecture import Architecture
from rlx.models.families.family import Family
from rlx.models.hf.fields import Fields, malformed, renamed

NAMES = {
    "vocab_size": "vocab_size",
    "layers": "n_layer",
    "width": "n_embd",
    "mlp_width": "n_inner",
    "heads": "n_head",
    "context": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "tied_embeddings": "tie_word_embeddings",
}
MODULES = {
    "embed": ["wte"],
    "position_embed": ["wpe"],
    "attention_norm": ["h.{layer}.ln_1"],
    "qkv": ["h.{layer}.attn.c_attn"],
    "attention_out": ["h.{layer}.attn.c_proj"],
    "mlp_norm": ["h.{layer}.ln_2"],
    "mlp_in": ["h.{layer}.mlp.c_fc"],
    "mlp_out": ["h.{layer}.mlp.c_proj"],
    "final_norm": ["ln_f"],
    "unembed": ["lm_head"],
}


def read(fields: Fields) -> Architecture:
    given = fields.read(NAMES, required=("vocab_size", "layers", "width", "heads"))
    width, heads = given["width"], given["heads"]
    if width % heads:
        raise malformed("n_head", heads, "a divisor of n_embd")
    fields.only("activation_function", "gelu_new", "gelu_pytorch_tanh")
    fields.only("scale_attn_weights", True)
    defaults = {"mlp_width": 4 * width, "context": 1024, "norm_eps": 1e-5}
    fixed = {"kv_heads": heads, "head_size": width // heads, "rope_theta": None, "norm": "layer", "mlp": "gelu"}
    return Architecture(**defaults | given | fixed, qkv_bias=True, output_bias=True, mlp_bias=True)


def write(architecture: Architecture) -> dict[str, Any]:
    return renamed(architecture, NAMES) | {"activation_function": "gelu_new"}


GPT2 = Family("GPT2LMHeadModel", read, write, MODULES, prefix="transformer.", is_transposed=False)
