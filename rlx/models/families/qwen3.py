"""Dense Qwen3 (arXiv:2505.09388): a Llama that normalises each head's query and key."""

import dataclasses

from rlx.models.architecture import Architecture
from rlx.models.families import llama
from rlx.models.families.family import Family
from rlx.models.hf.fields import Fields


def read(fields: Fields) -> Architecture:
    fields.take("sliding_window", None)  # It counts only under use_sliding_window.
    return dataclasses.replace(llama.read(fields, context=32768, head_size=128), qk_norm=True, mlp_bias=False)


QWEN3 = Family("Qwen3ForCausalLM", read, llama.write, llama.MODULES)
