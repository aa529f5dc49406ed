"""Qwen2 and Qwen2.5 (arXiv:2407.10671): a Llama with biases on its queries, keys and values."""

import dataclasses

from rlx.models.architecture import Architecture
from rlx.models.families import llama
from rlx.models.families.family import Family
from rlx.models.hf.fields import Fields


def read(fields: Fields) -> Architecture:
    fields.take("sliding_window", None)  # It counts only under use_sliding_window.
    # The biases are fixed, whatever the config says. A tensor that disagrees is refused when it is read.
    return dataclasses.replace(llama.read(fields, context=32768), qkv_bias=True, output_bias=False, mlp_bias=False)


QWEN2 = Family("Qwen2ForCausalLM", read, llama.write, llama.MODULES)
