"""Read and write files on a local disk or in a `gs://` bucket, through the few operations that both have.

A bucket cannot append, rename or lock, and its folders are only shared beginnings of names. A put is atomic.
A failed lookup raises UserError, so that it is never taken for an empty folder. A failed change raises OSError.
"""

import contextlib
import errno
import logging
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import filelock
import fsspec
from etils import epath

from rlx.errors import UserError, require_extra

_SCHEME = "gs://"

# gcsfs logs a traceback of each error that it raises.
logging.getLogger("gcsfs").setLevel(logging.CRITICAL)


def locate(path: epath.PathLike) -> epath.Path:
    name = os.fspath(path)
    if name.startswith(_SCHEME) and name.removeprefix(_SCHEME).strip("/"):
        # By default a listing is kept for good, and would hide what other processes write. This reaches epath too.
        fsspec.config.conf.setdefault("gs", {})["use_listings_cache"] = False
        if "gcs" not in fsspec.registry:
            require_extra("gcs", "gcsfs", name)
    elif "://" in name or name.startswith("gs:/"):  # The latter is what pathlib makes of an address.
        raise UserError(f"{name} is neither a local path nor of the form gs://BUCKET/FOLDER")
    return epath.Path(os.path.expanduser(name))  # noqa: PTH111 (Path would mangle gs://)


def in_bucket(path: epath.PathLike) -> bool:
    return os.fspath(path).startswith(_SCHEME)


def absolute(path: epath.PathLike) -> epath.Path:
    """Return the absolute path. epath's own `resolve` takes a bucket for a local folder named `gs:`."""
    return locate(path) if in_bucket(path) else locate(path).resolve()


def exists(path: epath.Path) -> bool:
    if not in_bucket(path):
        return path.exists()
    with _bucket(path, UserError) as store:
        store.info(str(path))
        return True
    return False


def files_under(path: epath.Path) -> list[str]:
    """List the files at any depth, by their paths relative to the folder."""
    if not in_bucket(path):
        walk = os.walk(path, followlinks=True)
        return [os.path.relpath(pathlib.Path(folder, name), path) for folder, _, names in walk for name in names]
    prefix = f"{str(path).removeprefix(_SCHEME)}/"
    with _bucket(path, UserError) as store:
        # Some tools make an empty object, with a name that ends in a slash, to stand for a folder.
        return [n.removeprefix(prefix) for n in store.find(str(path)) if n.startswith(prefix) and n[-1] != "/"]
    return []


def read(path: epath.Path) -> bytes:
    if not in_bucket(path):
        return path.read_bytes()
    with _bucket(path, OSError) as store:
        return store.cat_file(str(path))
    raise FileNotFoundError("there is no such file")


def write(path: epath.Path, content: bytes) -> None:
    """Replace a file atomically, so that a kill or a power cut leaves the old content or the new."""
    if in_bucket(path):
        with _bucket(path, OSError) as store:
            return store.pipe_file(str(path), content)
        raise _no_bucket(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".{path.name}.draft"
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: epath.PathLike) -> None:
    """Wait until a local file, or a folder's list of names, is on the disk."""
    if not in_bucket(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
                raise
        finally:
            os.close(descriptor)


def upload(local: pathlib.Path, path: epath.Path) -> None:
    with _bucket(path, OSError) as store:
        return store.put_file(str(local), str(path))
    raise _no_bucket(path)


def download(path: epath.Path, local: pathlib.Path) -> None:
    local.parent.mkdir(parents=True, exist_ok=True)
    with _bucket(path, UserError) as store:
        return store.get_file(str(path), str(local))
    raise FileNotFoundError(f"{path} is gone")


def remove(path: epath.Path) -> None:
    """Remove a file or a folder, if it is there. A kill may leave part of a folder."""
    if in_bucket(path):
        for file in [path / name for name in files_under(path)] or [path]:
            with _bucket(file, OSError) as store:
                store.rm_file(str(file))  # `rm` would read brackets and stars in a name as a pattern.
    elif path.is_dir() and not pathlib.Path(path).is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def lock(path: epath.Path, busy: str) -> Any:
    """Lock a file until the returned context exits or the process dies. If it is taken, raise `UserError(busy)`."""
    if in_bucket(path):  # It has no locks, so this only tries whether it can be written to.
        write(path, b"")
        remove(path)
        return contextlib.nullcontext()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(busy) from None


@contextlib.contextmanager
def _bucket(path: epath.Path, failure: type[Exception]) -> Iterator[Any]:
    """Yield the bucket's client. If the object or the bucket is missing, the code after the block runs."""
    try:
        yield fsspec.filesystem("gcs")
    except FileNotFoundError:
        pass
    except Exception as error:  # gcsfs passes on errors of many kinds from the layers below it.
        reason = str(error).strip().rpartition("\n")[2][:300] or type(error).__name__
        raise failure(f"cannot reach {path}: {reason}") from error


def _no_bucket(path: epath.Path) -> OSError:
    return FileNotFoundError(f"there is no bucket {_SCHEME}{path.parts[2]}")
