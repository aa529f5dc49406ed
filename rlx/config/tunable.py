"""Classes whose fields are an algorithm's options."""

import dataclasses
import typing

import jax


def added_later(default: typing.Any) -> typing.Any:
    """Declare a field that stored runs may lack. Its default must be what they did, and is left out of their hash."""
    return dataclasses.field(default=default, metadata={"added_later": True})


def later_defaults(thing: typing.Any) -> dict[str, typing.Any]:
    return {field.name: field.default for field in dataclasses.fields(thing) if field.metadata.get("added_later")}


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class Tunable:
    """A base whose subclasses are frozen dataclasses, and pytrees in which the fields of type float are the leaves.

    Those are arguments of a compiled step, so runs that differ only in them share it. The others are part of it.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        hints = typing.get_type_hints(cls)
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        traced = [name for name in names if hints[name] is float]
        jax.tree_util.register_dataclass(cls, traced, [name for name in names if name not in traced])
