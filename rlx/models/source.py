"""Find a model by its name: a built-in size, a Hugging Face folder or a Hugging Face id."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlx.errors import UserError, explaining, suggestion
from rlx.models.architecture import BYTE_VOCABULARY, SIZES, Architecture
from rlx.models.hf import files
from rlx.models.hf.config import read_architecture
from rlx.models.hf.weights import read_weights
from rlx.models.network import AnyArchitecture, Network, Params
from rlx.models.tokenizer import Tokenizer, byte_tokenizer
from rlx.parallel import devices


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model whose weights are read only when they are needed."""

    architecture: AnyArchitecture
    tokenizer: Tokenizer
    read_params: Callable[[], Params] | None  # None for a model that starts from random weights.

    @property
    def is_built_in(self) -> bool:
        """Whether it reads bytes, and so takes the defaults of a built-in size, trained or not, and exported or not."""
        return self.tokenizer.ids_are_bytes

    def params(self, seed: int) -> Params:
        return Network(self.architecture).init(seed) if self.read_params is None else self.read_params()

    def dtype(self, given: str | None = None) -> str:
        """Choose the compute dtype: the one `given`, else for a transformer the machine's."""
        return given or (devices.default_dtype() if isinstance(self.architecture, Architecture) else "float32")

    def to_json(self) -> str:
        """Describe everything but the weights."""
        return json.dumps(
            {"architecture": self.architecture.to_dict(), "tokenizer": dataclasses.asdict(self.tokenizer)}
        )

    @classmethod
    def from_json(cls, text: str, read_params: Callable[[], Params], own: Any = None) -> "ModelSource":
        """Read what `to_json` wrote. `own` is the rebuilt OwnArchitecture, where the text describes one."""
        saved = json.loads(text)
        tokenizer = Tokenizer(**saved["tokenizer"]).stopping_at_turn_end()
        return cls(own or Architecture.from_dict(saved["architecture"]), tokenizer, read_params)


def find_model(name: str) -> ModelSource:
    if name in SIZES:
        return ModelSource(SIZES[name], byte_tokenizer(), None)
    is_local = (local := Path(os.path.expanduser(name))).is_dir()  # noqa: PTH111 (pathlib raises on an unknown user)
    if not is_local and (name.count("/") != 1 or name.startswith((".", "/", "~")) or Path(name).parent.is_dir()):
        raise UserError(
            f"no model {name!r}{suggestion(name, SIZES)}: give a built-in size ({', '.join(SIZES)}), "
            "an existing folder, or a Hugging Face id such as distilbert/distilgpt2"
        )
    folder = local if is_local else files.download_from_hub(name, files.TEXT_FILES)
    if (folder / files.ADAPTER_CONFIG).exists():
        raise UserError(
            f"{name} is a PEFT adapter, not a whole model: give the run that it came from, "
            "or merge it into its base with PEFT's merge_and_unload and save_pretrained"
        )
    config = files.read_json(folder / "config.json", required=True)
    # Before the weights are fetched, so that an unsupported model costs no large download.
    architecture, tokenizer = read_architecture(config), _read_tokenizer(folder, config)
    if is_local:
        files.weight_files(folder, name)  # So that a dry run finds a missing or unreadable file.

    def read_params() -> Params:
        whole = (
            folder if is_local else files.download_from_hub(name, [*files.TEXT_FILES, *files.weight_patterns(folder)])
        )
        return read_weights(files.weight_files(whole, name), architecture)

    return ModelSource(architecture, tokenizer, read_params)


def _read_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    settings = files.read_json(folder / "special_tokens_map.json") | files.read_json(folder / "tokenizer_config.json")
    special_tokens = {
        name: _token_text(name, token) for name, token in settings.items() if name in files.SPECIAL_TOKENS and token
    }
    template_file = folder / "chat_template.jinja"
    template = files.read_text(template_file) if template_file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        named = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
        if template and named.get("tool_use"):  # transformers takes that one when it is given tools.
            with_tools, without = (text.removesuffix("\n") for text in map(str, (named["tool_use"], template)))
            template = "{% if tools %}" + with_tools + "{% else %}" + without + "{% endif %}"
    tokenizer = Tokenizer(files.read_text(folder / "tokenizer.json"), [], template, special_tokens)
    # The tokenizers library raises the bare class.
    with explaining(f"cannot read {folder / 'tokenizer.json'}", Exception):
        end_ids = {tokenizer.token_id(special_tokens.get("eos_token", ""))}
    for source in (config, files.read_json(folder / "generation_config.json")):
        ids = source.get("eos_token_id")
        for index in ids if isinstance(ids, list) else [ids]:
            if not isinstance(index, int | None):
                raise UserError(f"the model's eos_token_id should be one or more whole numbers, not {ids!r}")
            end_ids.add(index)
    usable = sorted(index for index in end_ids if index is not None and 0 <= index < config["vocab_size"])
    size, by_byte = config["vocab_size"], byte_tokenizer()
    # An exported built-in model keeps its defaults, and rewards that read its bytes inside the compiled step.
    ids_are_bytes = (size, usable) == (BYTE_VOCABULARY, by_byte.end_ids) and tokenizer.has_same_tokens(by_byte)
    tokenizer = dataclasses.replace(tokenizer, end_ids=usable, ids_are_bytes=ids_are_bytes, model_vocab_size=size)
    return tokenizer.stopping_at_turn_end()


def _token_text(name: str, token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise UserError(f"the tokenizer's {name} should be text, not {token!r}")
    return text
