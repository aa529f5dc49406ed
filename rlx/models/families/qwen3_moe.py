"""Qwen3-MoE (arXiv:2505.09388): Qwen3 with a mixture of experts in place of every MLP."""

import dataclasses
from typing import Any

from rlx.models.architecture import Architecture
from rlx.models.families import llama
from rlx.models.families.family import Family
from rlx.models.hf.fields import Fields, malformed

NAMES = llama.NAMES | {
    "mlp_width": "moe_intermediate_size",
    "experts": "num_experts",
    "active_experts": "num_experts_per_tok",
    "normalised_routing": "norm_topk_prob",
}
MODULES = llama.MODULES | {
    "router": ["layers.{layer}.mlp.gate"],
    "mlp_in": [f"layers.{{layer}}.mlp.experts.{{expert}}.{part}_proj" for part in ("gate", "up")],
    "mlp_out": ["layers.{layer}.mlp.experts.{expert}.down_proj"],
}


def read(fields: Fields) -> Architecture:
    fields.only("decoder_sparse_step", 1)
    fields.only("mlp_only_layers", [])
    # These count only in dense layers, under use_sliding_window, and in transformers' own loss.
    for name in ("intermediate_size", "sliding_window", "router_aux_loss_coef", "output_router_logits"):
        fields.take(name, None)
    experts = fields.checked("num_local_experts" if "num_local_experts" in fields.left else "num_experts", 128, int)
    fields.only("num_experts", experts)  # transformers 5 writes the first of these names, and 4 the second.
    a = llama.read(fields, NAMES, context=32768, kv_heads=4, experts=experts, active_experts=8)
    if a.active_experts > a.experts:
        raise malformed("num_experts_per_tok", a.active_experts, "at most num_experts")
    return dataclasses.replace(a, qk_norm=True, mlp_bias=False)


def write(architecture: Architecture) -> dict[str, Any]:
    return llama.write(architecture, NAMES)


QWEN3_MOE = Family("Qwen3MoeForCausalLM", read, write, MODULES)
