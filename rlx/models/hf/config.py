"""Read a Hugging Face `config.json` into an Architecture, and write one from it.

Every field is either used, known to leave the logits alone, or refused. A field that rlx has never
seen is refused too, since nothing says that it leaves the maths alone.
"""

import dataclasses
import re
from typing import Any

from rlx.errors import UserError
from rlx.models.architecture import Architecture
from rlx.models.families import FAMILIES
from rlx.models.hf.fields import Fields, not_implemented

# Bookkeeping, initialisation, generation defaults, unused heads, and dropout, which is off in RL training.
_HARMLESS = re.compile(
    r"_.*|transformers.*|unsloth.*|(torch_)?dtype|use_cache|is_llama_config|pretraining_tp|initializer_range"
    r"|.*_token_id|.*_pdrop|.*dropout|summary_.*|id2label|label2id|num_labels|problem_type|n_ctx|n_special"
    r"|task_specific_params|tokenizer_class|return_dict.*|gradient_checkpointing|use_mrope"
    r"|output_(attentions|hidden_states|scores|past)|torchscript|use_bfloat16|is_decoder|early_stopping"
    r"|reorder_and_upcast_attn|predict_special_tokens|max_window_layers|chunk_size_feed_forward|name_or_path"
    r"|do_sample|temperature|top_k|top_p|num_beams|max_length|min_length|repetition_penalty|length_penalty"
    r"|cache_implementation"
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


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Read the contents of config.json, and refuse a model whose maths rlx does not implement."""
    fields = Fields(config)
    if fields.take("auto_map", None):
        raise UserError("config.json has an auto_map: the model needs code of its own, and rlx runs no model's code")
    family = fields.take("model_type", None)
    if not isinstance(family, str) or family not in FAMILIES:
        raise UserError(f"rlx does not implement the model_type {family!r}, only {', '.join(FAMILIES)}")
    fields.only("architectures", [FAMILIES[family].class_name])
    for name in _SWITCHED_OFF:
        fields.only(name, False, {})
    architecture = dataclasses.replace(FAMILIES[family].read(fields), family=family)
    for name, value in fields.left.items():
        if not _HARMLESS.fullmatch(name):
            raise not_implemented(name, value)
    return architecture


def to_config(architecture: Architecture) -> dict[str, Any]:
    """Return the contents of config.json, in spellings that transformers 4 and 5 both read."""
    family = FAMILIES[architecture.family]
    config = {"model_type": architecture.family, "architectures": [family.class_name], "torch_dtype": "float32"}
    return config | family.write(architecture)
