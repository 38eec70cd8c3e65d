"""Paths, and replacing a file all at once."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def file_name(path: FilePath) -> str:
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


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """As `open(path, "wb")`, but the file changes all at once, and only if the body succeeds."""
    mode = None
    if os.path.exists(path):
        mode = stat.S_IMODE(regular_file(path).st_mode)
        os.close(os.open(path, os.O_WRONLY))  # a rename would ignore that it is read-only
    target = os.path.realpath(path) if os.path.islink(path) else path
    draft = os.path.join(os.path.dirname(target), f".cyops-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                os.chmod(draft, mode)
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
