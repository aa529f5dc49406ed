"""Where a model comes from: a built-in size, a Hugging Face folder or a Hugging Face id."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlx.errors import UserError, suggestion
from rlx.models.architecture import SIZES, Architecture
from rlx.models.hf_config import read_architecture
from rlx.models.hf_weights import read_weights
from rlx.models.network import Network, Params
from rlx.models.tokenizer import Tokenizer, byte_tokenizer

_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHT_FILES = "model*.safetensors"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model whose weights are read only when they are needed."""

    architecture: Architecture
    tokenizer: Tokenizer
    read_params: Callable[[], Params] | None  # None for a built-in size, which starts from random weights.

    @property
    def is_built_in(self) -> bool:
        """Whether this is a built-in size, trained or not."""
        return self.tokenizer.ids_are_bytes

    def params(self, seed: int) -> Params:
        return Network(self.architecture).init(seed) if self.read_params is None else self.read_params()

    def to_json(self) -> str:
        """All but the weights."""
        return json.dumps({name: dataclasses.asdict(getattr(self, name)) for name in ("architecture", "tokenizer")})

    @classmethod
    def from_json(cls, text: str, read_params: Callable[[], Params]) -> "ModelSource":
        saved = json.loads(text)
        return cls(Architecture(**saved["architecture"]), Tokenizer(**saved["tokenizer"]), read_params)


def find_model(name: str) -> ModelSource:
    if name in SIZES:
        return ModelSource(SIZES[name], byte_tokenizer(), None)
    is_local = Path(name).is_dir()
    folder = Path(name) if is_local else _download(name, _TEXT_FILES)
    config = _read_json(folder / "config.json", required=True)
    # Before the weights are fetched, so that an unsupported model costs no large download.
    architecture, tokenizer = read_architecture(config), _read_tokenizer(folder, config)

    def read_params() -> Params:
        files = sorted((folder if is_local else _download(name, [_WEIGHT_FILES])).glob(_WEIGHT_FILES))
        if not files:
            raise UserError(f"{name} has no model.safetensors, the only kind of weights that rlx reads")
        return read_weights(files, architecture)

    return ModelSource(architecture, tokenizer, read_params)


def _download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub

    if name.count("/") != 1 or name.startswith((".", "/", "~")) or Path(name).parent.is_dir():
        raise UserError(
            f"no model {name!r}{suggestion(name, SIZES)}: give a built-in size ({', '.join(SIZES)}), "
            "an existing folder, or a Hugging Face id such as distilbert/distilgpt2"
        )
    try:
        return Path(str(huggingface_hub.snapshot_download(name, allow_patterns=patterns)))
    except Exception as error:  # The Hub's client raises its own errors, its HTTP library's and the system's.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no folder, and the Hugging Face Hub did not give it: {reason}") from error


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"the model in {path.parent} has no {path.name}") from None
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _read_json(path: Path, required: bool = False) -> dict[str, Any]:
    try:
        content = json.loads(_read_text(path)) if required or path.exists() else {}
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object")
    return content


def _read_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    special_tokens = {
        name: _token_text(name, token)
        for name, token in settings.items()
        if name in ("bos_token", "eos_token", "pad_token", "unk_token") and token
    }
    template_file = folder / "chat_template.jinja"
    template = _read_text(template_file) if template_file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    tokenizer = Tokenizer(_read_text(folder / "tokenizer.json"), [], template, special_tokens)
    try:
        end_ids = {tokenizer.token_id(special_tokens.get("eos_token", ""))}
    except Exception as error:  # The tokenizers library raises the bare class.
        raise UserError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
    for source in (config, _read_json(folder / "generation_config.json")):
        ids = source.get("eos_token_id")
        for index in ids if isinstance(ids, list) else [ids]:
            if not isinstance(index, int | None):
                raise UserError(f"the model's eos_token_id should be one or more whole numbers, not {ids!r}")
            end_ids.add(index)
    usable = sorted(index for index in end_ids if index is not None and 0 <= index < config["vocab_size"])
    return dataclasses.replace(tokenizer, end_ids=usable, model_vocab_size=config["vocab_size"])


def _token_text(name: str, token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise UserError(f"the tokenizer's {name} should be text, not {token!r}")
    return text
