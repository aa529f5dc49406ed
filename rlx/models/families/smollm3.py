"""SmolLM3: a Llama in which some layers, by default every fourth, have no rotary embedding."""

import dataclasses
from typing import Any

from rlx.models.architecture import Architecture
from rlx.models.families import llama
from rlx.models.families.family import Family
from rlx.models.hf.fields import Fields


def read(fields: Fields) -> Architecture:
    fields.take("sliding_window", None)  # It counts only under use_sliding_window.
    a = llama.read(fields, context=32768, kv_heads=4, rope_theta=2e6, tied_embeddings=True)
    interval = fields.checked("no_rope_layer_interval", 4, int)
    usual = [int((layer + 1) % interval != 0) for layer in range(a.layers)]
    # Despite its name, the list has a 1 for each layer that does rotate.
    return dataclasses.replace(a, no_rope_layers=fields.layers_marked("no_rope_layers", usual, mark=0, other=1))


def write(a: Architecture) -> dict[str, Any]:
    return llama.write(a) | {"no_rope_layers": [int(layer not in a.no_rope_layers) for layer in range(a.layers)]}


SMOLLM3 = Family("SmolLM3ForCausalLM", read, write, llama.MODULES)
