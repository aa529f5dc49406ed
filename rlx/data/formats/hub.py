"""`hf:ID[:CONFIG][:SPLIT]`: a data set of the Hugging Face Hub, read by the `datasets` library."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlx.data.formats.rows import FileRow, Rows, quoted, within_limits
from rlx.errors import UserError, first_line, require_extra

PREFIX = "hf:"

# An id may have a revision, and a split a slice, which holds a colon: hf:openai/gsm8k@e53f048:main:train[:10%].
_ID = r"(?P<id>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>[^:]+))?"
_SOURCE = re.compile(PREFIX + _ID + r"(?::(?P<config>[^:\[]+)(?=:))?(?::(?P<last>[^:].*))?")


def read(source: str) -> Rows:
    parts = _SOURCE.fullmatch(source)
    if parts is None:
        raise UserError(f"{source} is not of the form hf:ID[:CONFIG][:SPLIT], as hf:openai/gsm8k:main:test is")
    require_extra("datasets", "datasets", source)
    try:
        builder, given = _builder_and_split(source, parts)
        split = _checked_split(source, builder, given)
        builder.download_and_prepare()
        numbered = enumerate(dataset_rows(builder.as_dataset(split)), 1)
        rows = Rows(within_limits(FileRow(row, f"{source} row {number}")) for number, row in numbered)
    except UserError:
        raise
    except Exception as error:  # The library passes on those of the network and of each format's reader.
        raise UserError(f"cannot read {source}: {first_line(error)}") from error
    if given is None:
        rows.notes.append(f"{source}: read the split {split} of the config {builder.config.name}")
    return rows


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of a `datasets.Dataset`, which by itself widens a float32's 0.1 to 0.10000000149."""
    narrow = {name for name, feature in dataset.features.items() if getattr(feature, "dtype", None) == "float32"}
    for row in dataset if dataset.format["type"] == "custom" else dataset.with_format(None):  # A transform is kept.
        yield row | {name: float(str(np.float32(row[name]))) for name in narrow if isinstance(row.get(name), float)}


def _builder_and_split(source: str, parts: re.Match[str]) -> tuple[Any, str | None]:
    """Read a lone name after the id as a config if there is one of that name, and otherwise as a split."""
    import datasets

    load: Callable[..., Any] = functools.partial(datasets.load_dataset_builder, parts["id"], revision=parts["revision"])
    config, last = parts["config"], parts["last"]
    # Loading comes before any listing, since only loading works from the cache with no network.
    if last and not config:
        with contextlib.suppress(ValueError):
            return load(last), None
    try:
        return load(config), last
    except ValueError:
        configs = datasets.get_dataset_config_names(parts["id"], revision=parts["revision"])
        if config in configs or (len(configs) == 1 and not config) or datasets.config.HF_HUB_OFFLINE:
            raise
    problem = f"has no config {config}" if config else "must name a config"
    raise UserError(f"{source} {problem}: give hf:{parts['id']}:CONFIG[:SPLIT] with one of {quoted(configs)}")


def _checked_split(source: str, builder: Any, given: str | None) -> str:
    """Choose or check the split before anything is downloaded. The default is `train`, or the only one."""
    splits = list(map(str, builder.config.data_files or builder.info.splits))
    split = given or (splits[0] if len(splits) == 1 else "train")
    for name in (part.partition("[")[0].strip() for part in split.split("+")):
        if name not in splits:
            configs = list(builder.builder_configs)
            others = f", and the configs are {quoted(configs)}" if len(configs) > 1 else ""
            raise UserError(f"{source} has no split {name}: its splits are {quoted(splits)}{others}")
    return split
