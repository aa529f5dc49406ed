"""`tfds:NAME[:SPLIT]`: a data set of TensorFlow Datasets, as ArrayRecord, which needs no TensorFlow."""

import contextlib
import importlib
import pathlib
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlx.data.formats.rows import FileRow, Rows, within_limits
from rlx.errors import UserError, require_extra

PREFIX = "tfds:"

# A name may have a config and a version, and a split a slice: tfds:squad/v1.1:3.0.0:train[:10%].
_SOURCE = re.compile(PREFIX + r"(?P<name>(?P<builder>\w+)(?:/[^:]+)?(?::\d+\.[\d*]+\.[\d*]+)?)(?::(?P<split>.+))?")


def read(source: str) -> Rows:
    parts = _SOURCE.fullmatch(source)
    if parts is None:
        raise UserError(f"{source} is not of the form tfds:NAME[:SPLIT]")
    require_extra("tfds", "tensorflow_datasets", source)
    import tensorflow_datasets as tfds

    rows = Rows()
    try:
        _register(parts["builder"], pathlib.Path(tfds.__file__).parent)
        # The copies that Google has prepared are TFRecord files, which need TensorFlow.
        preparing = {"download_config": tfds.download.DownloadConfig(try_download_gcs=False)}
        with contextlib.redirect_stdout(sys.stderr):
            examples = tfds.data_source(
                parts["name"], split=parts["split"] or "train", download_and_prepare_kwargs=preparing
            )
        for number, example in enumerate(examples, 1):
            rows.append(within_limits(FileRow(_plain(example), f"{source} row {number}")))
    except UserError:
        raise
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UserError(f"{source}: tensorflow-datasets has no data set called {parts['name']}") from error
    except Exception as error:  # A builder is a program that downloads, and may fail in any way.
        raise UserError(f"cannot read {source}: {type(error).__name__}: {error!s:.400}") from error
    if not parts["split"]:
        rows.notes.append(f"{source}: read the split train")
    return rows


def _register(builder: str, package: pathlib.Path) -> None:
    """Import a builder, since TFDS finds those outside its `datasets` folder, such as gsm8k, only after that."""
    if not (package / "datasets" / builder).exists():
        for path in [*package.glob(f"*/{builder}.py"), *package.glob(f"*/{builder}/{builder}.py")]:
            importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))


def _plain(value: Any) -> Any:
    """Convert an example to Python's own types. TFDS gives text as bytes, and numbers and lists as arrays."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return _plain(value[()])
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, np.floating):
        return float(str(value))  # Widened to 64 bits, a float32's 0.1 would be 0.10000000149.
    return value.item() if isinstance(value, np.generic) else value
