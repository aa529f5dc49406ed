"""The families of pretrained models, one in each file, by Hugging Face's `model_type`."""

from rlx.models.families.gemma3 import GEMMA3
from rlx.models.families.gpt2 import GPT2
from rlx.models.families.llama import LLAMA
from rlx.models.families.qwen2 import QWEN2
from rlx.models.families.qwen3 import QWEN3
from rlx.models.families.qwen3_moe import QWEN3_MOE
from rlx.models.families.smollm3 import SMOLLM3

FAMILIES = {
    "llama": LLAMA,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "smollm3": SMOLLM3,
    "gemma3_text": GEMMA3,
    "gpt2": GPT2,
}
