"""Convert between Hugging Face's tensors and the transformer's fused, stacked weights."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from rlx.errors import UserError, explaining
from rlx.models.architecture import Architecture
from rlx.models.families import FAMILIES
from rlx.models.network import Network, Params

# Constants that older checkpoints store beside their weights.
_REDUNDANT = re.compile(r".*\.attn\.(masked_)?bias|.*\.inv_freq")
_PREFIX = re.compile(r"^(model|transformer)\.")  # Only some checkpoints give their tensors this.
_FLOATS = ("BF16", "F16", "F32", "F64")


def read_weights(files: Sequence[Path], architecture: Architecture) -> Params:
    """Read the weights as float32, one tensor at a time."""
    unread = _index(files)

    def tensor(name: str) -> np.ndarray:
        if name not in unread:
            raise UserError(f"the model's weights lack the tensor {name}")
        file, stored_name = unread.pop(name)
        if (kind := file.get_slice(stored_name).get_dtype()) not in _FLOATS:
            raise UserError(f"the tensor {name} is stored as {kind}, and rlx does not implement quantised weights")
        return file.get_tensor(stored_name)

    params = jax.tree.map(lambda x: np.empty(x.shape, np.float32), Network(architecture).shapes)
    for full_name, view in model_tensors(params, architecture).items():
        stored = tensor(name := _PREFIX.sub("", full_name))
        if stored.shape != view.shape:
            raise UserError(f"the shape of {name} does not match config.json")
        view[...] = stored
    # Versions of transformers disagree on which of the two counts if they differ.
    if "lm_head.weight" in unread and not np.array_equal(tensor("lm_head.weight"), params["embed"]["embedding"]):
        raise UserError("config.json sets tie_word_embeddings, but lm_head.weight differs from the embeddings")
    if unused := [name for name in unread if not _REDUNDANT.fullmatch(name)]:
        raise UserError(f"the model has the tensor {unused[0]}, which its config.json gives rlx no use for")
    return params


def model_tensors(params: Params, architecture: Architecture) -> dict[str, np.ndarray]:
    """Return Hugging Face's tensors by name. They are views of NumPy `params`, which `read_weights` fills so."""
    transposes = FAMILIES[architecture.family].is_transposed
    return {
        f"{name}.{'bias' if leaf == 'bias' else 'weight'}": part.T if leaf == "kernel" and transposes else part
        for name, leaf, part in _unfused(params, architecture)
    }


def adapter_tensors(adapter: Params, architecture: Architecture) -> dict[str, np.ndarray]:
    """Return PEFT's tensors by name. It stores A and B as [outputs, inputs], for GPT-2 too."""
    parts = _unfused(adapter, architecture)
    return {f"base_model.model.{name}.lora_{leaf[-1].upper()}.weight": part.T for name, leaf, part in parts}


def adapted_modules(architecture: Architecture) -> list[str]:
    """List the modules that an adapter changes, which are PEFT's target_modules."""
    modules = FAMILIES[architecture.family].modules
    return sorted({name.rpartition(".")[2] for module in architecture.adapted_matrices for name in modules[module]})


def _unfused(params: Params, architecture: Architecture) -> Iterator[tuple[str, str, np.ndarray]]:
    """Split each weight by layer, expert and projection, and yield each part's module name, leaf name and value."""
    family = FAMILIES[architecture.family]
    for path, weight in jax.tree.leaves_with_path(params):
        module, leaf = path[-2].key, path[-1].key
        names, widths = family.modules[module], architecture.projection_widths.get(module, [0])
        cuts = len(widths) if leaf == "lora_a" else np.cumsum(widths)[:-1]  # Every projection's A has the same width.
        prefix, stacked = "" if module == "unembed" else family.prefix, np.asarray(weight)
        axes = [axis for axis in ("layer", "expert") if f"{{{axis}}}" in names[0]]
        for index in np.ndindex(stacked.shape[: len(axes)]):
            for name, part in zip(names, np.split(stacked[index], cuts, axis=-1), strict=True):
                yield prefix + name.format(**dict(zip(axes, index, strict=True))), leaf, part


def _index(files: Sequence[Path]) -> dict[str, tuple[Any, str]]:
    """Map each tensor's name without its prefix to its file and its full name."""
    index: dict[str, tuple[Any, str]] = {}
    for path in files:
        with explaining(f"cannot read {path}", safetensors.SafetensorError, OSError):
            file = safetensors.safe_open(path, framework="numpy")
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            short_name = _PREFIX.sub("", name)
            if short_name in index:
                raise UserError(f"{path} repeats the tensor {name}: keep one set of weights in the folder")
            index[short_name] = (file, name)
    return index
