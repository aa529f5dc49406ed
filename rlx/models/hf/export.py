"""Write a model as `transformers` reads it, and an adapter as PEFT does."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from rlx.errors import UserError
from rlx.models.architecture import Architecture
from rlx.models.families import FAMILIES
from rlx.models.hf.config import to_config
from rlx.models.hf.files import ADAPTER_CONFIG, SPECIAL_TOKENS, WEIGHTS
from rlx.models.hf.weights import adapted_modules, adapter_tensors, model_tensors
from rlx.models.lora import Lora
from rlx.models.network import Params
from rlx.models.source import ModelSource


def write_model(folder: Path, model: ModelSource, params: Params) -> None:
    assert isinstance(model.architecture, Architecture)
    tokenizer = model.tokenizer
    bos, pad = (tokenizer.token_id(tokenizer.special_tokens.get(name, "")) for name in ("bos_token", "pad_token"))
    end_ids = list(tokenizer.end_ids)
    # Each is written even as null, or transformers would take another model's.
    ids = {"bos_token_id": bos, "eos_token_id": end_ids[0] if len(end_ids) == 1 else end_ids or None}
    if pad is None or pad >= model.architecture.vocab_size:
        pad = next(iter(end_ids), None)
    _write_tokenizer(folder, model)
    # In config.json, a padding token would stop its embedding from training in transformers.
    _write_json(folder / "config.json", to_config(model.architecture) | ids | {"pad_token_id": None})
    _write_json(folder / "generation_config.json", ids | {"pad_token_id": pad})
    _write_tensors(folder / WEIGHTS, model_tensors(params, model.architecture))


def write_adapter(folder: Path, model: ModelSource, lora: Lora, adapter: Params, base_name: str) -> None:
    """Write a LoRA adapter. `base_name` is where PEFT finds the weights that it is added to."""
    assert isinstance(model.architecture, Architecture)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": adapted_modules(model.architecture),
        "fan_in_fan_out": not FAMILIES[model.architecture.family].is_transposed,
        "inference_mode": True,
    }
    _write_tokenizer(folder, model)
    _write_json(folder / ADAPTER_CONFIG, config)
    _write_tensors(folder / "adapter_model.safetensors", adapter_tensors(adapter, model.architecture))


def _write_tokenizer(folder: Path, model: ModelSource) -> None:
    tokenizer = model.tokenizer
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # The one that takes tokenizer.json as it is.
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": model.architecture.context,
        "clean_up_tokenization_spaces": False,
        **dict.fromkeys(SPECIAL_TOKENS),
        **tokenizer.named_tokens,
    }
    _write_json(folder / "tokenizer_config.json", settings)
    if (template := tokenizer.chat_template) is not None:
        with contextlib.suppress(UserError):  # A template may refuse the trial message, and still serve for others.
            if opening := tokenizer.opening_left_out_of_chat():
                literal = json.dumps(opening, ensure_ascii=False)
                template = "{{ " + literal + " }}{# In training, every prompt began with this. #}\n" + template
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    laid_out = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}
    safetensors.numpy.save_file(laid_out, path, metadata={"format": "pt"})
    shutil.copymode(path.with_name("tokenizer.json"), path)  # safetensors makes a file that only its owner can read.
