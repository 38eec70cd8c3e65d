"""Paths, and replacing a file all at once."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def file_name(path: FilePath) -> str:
    # No name holds a zero byte or is this long, and an ONNX model starts with a backspace.
    if isinstance(path, bytes) and (len(path) > 4096 or b"\0" in path or path[:1] == b"\b"):
        raise TypeError(f"path must be a file's name, got {len(path):,} bytes of contents")
    try:
        return os.fsdecode(path)
    except TypeError as error:
        raise TypeError(f"path must be a file's name, got {type(path).__name__}") from error


def regular_file(path: str) -> os.stat_result:
    """A device must not be replaced, and reading one or a pipe may never end."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"path must be a regular file, got a folder, pipe or device: {path}")
    return status


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """The old file's group, mode and owner, as far as this process may give them."""
    if sys.platform == "win32":  # where a file takes its folder's permissions
        return
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
    with suppress(OSError):
        os.fchown(descriptor, old.st_uid, -1)


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """As `open(path, "wb")`, but the file changes all at once, and only if the body succeeds."""
    old = None
    if os.path.exists(path):
        old = regular_file(path)
        os.close(os.open(path, os.O_WRONLY))  # a rename would ignore that it is read-only
    target = os.path.realpath(path) if os.path.islink(path) else path
    draft = os.path.join(os.path.dirname(target), f".cyops-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if old is not None:
                _inherit(file.fileno(), old)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename == draft:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    finally:
        with suppress(OSError):
            os.remove(draft)
