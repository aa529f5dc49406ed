"""The models and data on which a GRPO step is timed."""

import contextlib
import dataclasses
import json
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tokenizers

import rlx


@dataclasses.dataclass(frozen=True)
class Workload:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    prompts: int
    prompt_tokens: int
    steps: int
    group_size: int = 8
    new_tokens: int = 32  # The limit.
    may_end: bool = False  # Whether one token of the vocabulary ends a completion.
    tied_share: float = 0.0  # Of the prompts, whose completions all get one reward.
    experts: int = 0  # If set, the model is a Qwen3-MoE, and `active_experts` of them together are `mlp_width` wide.
    active_experts: int = 1

    @property
    def flops(self) -> int:
        """Of a step's matrix products: one pass to sample and three to train, with a group's prompt read once."""
        head_size, shared = self.width // self.heads, self.prompt_tokens - 1
        layer = self.width * (2 * (self.heads + self.kv_heads) * head_size + 3 * self.mlp_width)
        sampled = self.group_size * self.new_tokens
        pairs = shared * (shared + 1) // 2 + sampled * (2 * shared + self.new_tokens + 1) // 2  # Of a query and a key.
        products = self.layers * ((shared + sampled) * layer + 2 * pairs * self.width)
        return 4 * 2 * self.prompts * (products + sampled * self.vocabulary * self.width)


WORKLOADS = {
    "tiny": Workload(4, 128, 384, heads=4, kv_heads=4, vocabulary=64, prompts=16, prompt_tokens=32, steps=12),
    "smol": Workload(30, 576, 1536, heads=9, kv_heads=3, vocabulary=49_152, prompts=2, prompt_tokens=64, steps=5),
    "half": Workload(24, 896, 4864, 14, 2, vocabulary=151_936, prompts=16, prompt_tokens=256, steps=5, new_tokens=512),
}
WORKLOADS["large"] = dataclasses.replace(WORKLOADS["smol"], prompts=32, prompt_tokens=256, new_tokens=256)
WORKLOADS["ragged"] = dataclasses.replace(WORKLOADS["tiny"], new_tokens=256, may_end=True)
WORKLOADS["loose"] = dataclasses.replace(WORKLOADS["ragged"], new_tokens=2048)
WORKLOADS["tied"] = dataclasses.replace(WORKLOADS["tiny"], tied_share=0.75)
WORKLOADS["experts"] = dataclasses.replace(WORKLOADS["tiny"], experts=16, active_experts=2)


def write_model(folder: Path, w: Workload, rng: np.random.Generator) -> None:
    """Random weights and a word-level tokenizer, which has an end token only if completions may end."""
    kv_width = w.width // w.heads * w.kv_heads
    shapes = {f"self_attn.{name}_proj": (kv_width if name in "kv" else w.width, w.width) for name in "qkvo"}
    hidden = w.mlp_width // w.active_experts
    for mlp in [f"mlp.experts.{n}" for n in range(w.experts)] or ["mlp"]:
        shapes |= {f"{mlp}.{name}_proj": (hidden, w.width) for name in ("gate", "up")}
        shapes |= {f"{mlp}.down_proj": (w.width, hidden)}
    shapes |= {"mlp.gate": (w.experts, w.width)} if w.experts else {}
    matrices = {f"layers.{n}.{name}": shape for n in range(w.layers) for name, shape in shapes.items()}
    matrices["embed_tokens"] = (w.vocabulary, w.width)
    norms = [
        "norm",
        *(f"layers.{n}.{at}_layernorm" for n in range(w.layers) for at in ("input", "post_attention")),
    ]
    weights = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in matrices.items()}
    weights |= {name: np.ones(w.width, np.float32) for name in norms}
    head_norms = [f"layers.{n}.self_attn.{name}_norm" for n in range(w.layers) for name in "qk" if w.experts]
    weights |= {name: np.ones(w.width // w.heads, np.float32) for name in head_norms}
    safetensors.numpy.save_file({f"model.{k}.weight": v for k, v in weights.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": w.vocabulary,
        "num_hidden_layers": w.layers,
        "hidden_size": w.width,
        "intermediate_size": w.mlp_width,
        "num_attention_heads": w.heads,
        "num_key_value_heads": w.kv_heads,
        "max_position_embeddings": w.prompt_tokens + w.new_tokens,
        "tie_word_embeddings": True,
        "eos_token_id": w.vocabulary - 1 if w.may_end else None,
    }
    if w.experts:
        config |= {"model_type": "qwen3_moe", "moe_intermediate_size": hidden, "norm_topk_prob": True}
        config |= {"num_experts": w.experts, "num_experts_per_tok": w.active_experts}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{n}": n for n in range(w.vocabulary)}, "t0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def length_mod_7(completions: list[str], is_tied: list[bool], **_: object) -> list[float]:
    return [0 if tied else len(text) % 7 for text, tied in zip(completions, is_tied, strict=True)]


def make_rows(w: Workload, rng: np.random.Generator) -> list[dict[str, Any]]:
    """Make a row to hold out, and then fresh prompts for every step. Only the reward reads which of them tie."""
    ids = rng.integers(w.vocabulary - w.may_end, size=(1 + w.steps * w.prompts, w.prompt_tokens))
    ties = rng.permutation(len(ids)) < w.tied_share * len(ids)
    return [{"prompt": " ".join(f"t{n}" for n in row), "is_tied": bool(x)} for row, x in zip(ids, ties, strict=True)]


def grpo_options(w: Workload, folder: str) -> dict[str, Any]:
    """Write the workload's model into `folder`, and return the options of GRPO on it."""
    rng = np.random.default_rng(0)
    held_out, *rows = make_rows(w, rng)
    write_model(Path(folder), w, rng)
    sizes = {"prompts_per_step": w.prompts, "group_size": w.group_size, "max_new_tokens": w.new_tokens}
    return {"model": folder, "task": rlx.Task(rows, [held_out], [length_mod_7]), "steps": w.steps, "kl_coef": 0} | sizes


@contextlib.contextmanager
def trained(w: Workload, **options: Any) -> Iterator[Path]:
    """The folder of a run of the workload."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(rlx.train("grpo", **grpo_options(w, scratch), out=Path(scratch) / "run", quiet=True, **options))


def peak_gigabytes() -> float:
    """The most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
