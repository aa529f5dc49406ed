"""Take checked values out of a Hugging Face `config.json`, so that whatever is left can be refused."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from rlx.errors import UserError
from rlx.models.architecture import Architecture, RopeScaling

_TYPES = {field.name: field.type for cls in (Architecture, RopeScaling) for field in dataclasses.fields(cls)}


class Fields:
    """A config that hands each field out once, so that whatever is left at the end was not understood."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.left = {name: value for name, value in config.items() if value is not None}

    def read(self, names: Mapping[str, str], required: Collection[str] = ()) -> dict[str, Any]:
        """Take and check those of `names` that are set or `required`, and return them under rlx's names."""
        wanted = {field: name for field, name in names.items() if name in self.left or field in required}
        return {field: self.checked(name, None, _TYPES[field]) for field, name in wanted.items()}

    def take(self, name: str, default: Any) -> Any:
        return self.left.pop(name, default)

    def checked(self, name: str, default: Any, kind: Any) -> Any:
        """Take a flag, a size or else a positive float, according to `kind`."""
        value = self.take(name, default)
        if kind is bool:
            if value not in (False, True):
                raise malformed(name, value, "true or false")
            return bool(value)
        if type(value) not in ((int,) if kind is int else (int, float)) or not 0 < value < math.inf:
            raise malformed(name, value, "a positive whole number" if kind is int else "a positive number")
        return value if kind is int else float(value)

    def only(self, name: str, *implemented: Any) -> None:
        """Refuse a field that is set to anything but one of these values."""
        value = self.take(name, implemented[0])
        if value not in implemented:
            raise not_implemented(name, value)

    def layers_marked(self, name: str, default: list[Any], mark: Any, other: Any) -> tuple[int, ...]:
        """Take a list with `mark` or `other` for each layer, and return the indices of the marked layers."""
        entries = self.take(name, default)
        if not isinstance(entries, list) or len(entries) != len(default):
            raise malformed(name, entries, f"a list of {len(default)} entries")
        if unknown := [entry for entry in entries if entry not in (mark, other)]:
            raise not_implemented(name, unknown)
        return tuple(index for index, entry in enumerate(entries) if entry == mark)


def renamed(values: Architecture | RopeScaling, names: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields in `names` under Hugging Face's names, which undoes `Fields.read`."""
    return {name: getattr(values, field) for field, name in names.items()}


def malformed(name: str, value: Any, wanted: str) -> UserError:
    return UserError(f"config.json needs {wanted} for {name}, not {value!r:.100}")


def not_implemented(name: str, value: Any) -> UserError:
    return UserError(f"config.json sets {name} to {value!r:.100}, which rlx does not implement")
