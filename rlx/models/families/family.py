"""What a family's file declares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlx.models.architecture import Architecture
from rlx.models.hf.fields import Fields


class Family(NamedTuple):
    """How one `model_type` of Hugging Face's is spelled. Its maths is all in the Architecture that `read` returns."""

    class_name: str
    read: Callable[[Fields], Architecture]  # From config.json. A field that it does not take is refused.
    write: Callable[[Architecture], dict[str, Any]]  # To config.json, as both transformers 4 and 5 read it.
    modules: Mapping[str, Sequence[str]]  # Each of rlx's modules, and the checkpoint's that it joins side by side.
    prefix: str = "model."  # Of every module's name but the output matrix's.
    is_transposed: bool = True  # Whether a matrix is stored as [outputs, inputs].
