"""Declare options with pydantic, and parse them with errors that name the option."""

import contextlib
import dataclasses
import functools
import inspect
import os
import typing
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

from rlx.errors import UserError, explaining, suggestion
from rlx.io.console import warn
from rlx.io.credentials import WITHHELD, holds_credential, is_surely_credential, scrubbed

Count = Annotated[int, Field(ge=0, lt=2**31)]
Size = Annotated[int, Field(ge=1, lt=2**31)]

Values = Mapping[str, Any]

DERIVED: Any = None  # As a default: it is worked out from the model, the task or the machine before a run is built.
MAY_CHANGE = object()  # In `Annotated`: the option leaves each step's result alone, so a resumed run may change it.

_warn_once = functools.cache(warn)


def as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Text = Annotated[str, Field(min_length=1), BeforeValidator(path_as_text)]
OneOrMore = BeforeValidator(as_list)


class Options(BaseModel):
    """A set of options. Flags, YAML keys, keywords, `--help` and the manual's tables all come from its fields."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, arbitrary_types_allowed=True
    )


SomeOptions = TypeVar("SomeOptions", bound=Options)


class Follows:
    """In `Annotated`: the option's default follows from these, so a stored value goes stale when one of them changes.

    A source is an option's name, "task options" for any keyword of the task, or "adapter" for whether there is one.
    """

    def __init__(self, *sources: str) -> None:
        self.sources = set(sources)


@dataclasses.dataclass(frozen=True)
class Idle:
    """A mark for an option's `Annotated` type, which says when the option does nothing in online RL.

    A run warns of an idle option that the user has chosen, and its advice never names one.

    Attributes:
        condition: a function of the `ResolvedRun` that is true where the option is idle.
        reason: the words after "--option does nothing", which say what would make it act.
    """

    condition: Callable[[Any], Any]
    reason: str


def following(fields: Mapping[str, FieldInfo], changed: set[str]) -> set[str]:
    """Name the options whose defaults follow from something that has changed."""
    marks = ((name, mark) for name, field in fields.items() for mark in field.metadata if isinstance(mark, Follows))
    return {name for name, mark in marks if mark.sources & changed}


def merged(*layers: Values) -> dict[str, Any]:
    """Merge layers of options, of which later ones win. None means that a layer does not set the option."""
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def keyword_schema(
    function: Callable[..., Any], reserved: Collection[str], without: tuple[str, ...] = ()
) -> type[Options]:
    """Turn a recipe's, task's or model's keywords into options.

    One with no annotation takes its default's type, and a string in its `Annotated` type is its description.
    """
    parameters = inspect.signature(function).parameters.keys() - without
    for name in parameters & set(reserved):
        raise UserError(f"{function_name(function)} has the keyword {name}, which is already an option: rename it")
    if not parameters:
        return Options
    return (_cached_schema if isinstance(function, Hashable) else _cached_schema.__wrapped__)(function, without)


@functools.lru_cache(maxsize=64)  # A sweep asks for each several times a run, and pydantic is slow to make one.
def _cached_schema(function: Callable[..., Any], without: tuple[str, ...]) -> type[Options]:
    annotated, hints = function.func if isinstance(function, functools.partial) else function, {}
    has_hints = inspect.isfunction(annotated) or dataclasses.is_dataclass(annotated)
    refusing = explaining(f"cannot read the annotations of {function_name(function)}", NameError)
    with refusing if annotated is function else contextlib.suppress(NameError):  # A bound object's type may be unknown.
        hints = typing.get_type_hints(annotated, include_extras=True) if has_hints else {}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in without and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            default = ... if parameter.default is parameter.empty else parameter.default
            guessed = type(default) if isinstance(default, int | float | str) else Any
            hint = hints.get(name, guessed)
            texts = [Field(description=x) for x in getattr(hint, "__metadata__", ()) if isinstance(x, str)]
            fields[name] = (Annotated[hint, texts[-1]] if texts else hint, default)
    return pydantic.create_model("Keywords", __base__=Options, **fields)


def plain_values(keywords: Options) -> dict[str, Any]:
    """Return keywords as YAML gives them back, without objects and without credentials that are only the default."""
    found = {}
    for name, value in keywords:
        if holds_credential(name, value) and value == type(keywords).model_fields[name].default:
            continue
        with contextlib.suppress(pydantic_core.PydanticSerializationError):
            found[name] = pydantic_core.to_jsonable_python(value)
    return found


def require_known(values: Mapping[str, Any], *schemas: type[Options]) -> None:
    known = [name for schema in schemas for name in schema.model_fields]
    for name in values:
        if name not in known:
            raise UserError(f"unknown option {name}{suggestion(name, known)}")


def parse(schema: type[SomeOptions], values: Mapping[str, Any]) -> SomeOptions:
    """Convert and check those of `values` that `schema` has."""
    fields = schema.model_fields
    values = {name: x for name, x in values.items() if name in fields and not (x is None is fields[name].default)}
    values = {name: x for name, x in values.items() if not _is_withheld(schema, name, x)}
    try:
        options = schema.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name, problem = str(first["loc"][0]), first["msg"][0].lower() + first["msg"][1:]
        given = f", not {scrubbed(values[name], name)!r:.80}" if name in values else ""
        raise UserError(f"{flag(name)}: {problem}{given}") from None
    for name, value in options:
        if isinstance(values.get(name), bool) and not isinstance(value, bool):  # YAML reads `yes` and `off` so.
            raise UserError(f"{flag(name)} takes a number, not {values[name]}")
    return options


def _is_withheld(schema: type[Options], name: str, value: Any) -> bool:
    """Tell whether a stored value stands for a credential, which the option's default then supplies."""
    if not isinstance(value, str | list | dict) or WITHHELD not in str(value):
        return False
    field = schema.model_fields[name]
    if field.is_required() or not is_surely_credential(name):
        raise UserError(f"{flag(name)} held a credential, which a run does not store: give it again")
    if not field.default:
        _warn_once(f"the run's {flag(name)} is a credential, which was not stored: give it again if it is needed")
    return True


def parse_one(schema: type[Options], name: str, value: Any) -> Any:
    return getattr(parse(schema_with_only(schema, name), {name: value}), name)


@functools.lru_cache(maxsize=64)
def schema_with_only(schema: type[Options], *names: str) -> type[Options]:
    fields: Any = {name: (schema.model_fields[name].annotation, schema.model_fields[name]) for name in names}
    return pydantic.create_model("Some", __base__=Options, **fields)


def with_defaults(options: SomeOptions, **defaults: Any) -> SomeOptions:
    """Fill in the options that are still None."""
    return options.model_copy(update={k: v for k, v in defaults.items() if getattr(options, k) is None})


def function_name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)
