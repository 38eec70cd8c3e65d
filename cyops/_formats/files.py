"""Paths, and replacing a file all at once."""

import errno
import os
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from operator import and_
from typing import BinaryIO

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# Linux's access lists. An entry has a tag, rights and a user or group; users have the lowest tags.
_ACCESS_LIST = "system.posix_acl_access"
_ENTRY = struct.Struct("<HHI")
_GROUP_TAG, _OTHERS_TAG = 0x04, 0x20


def file_name(path: FilePath) -> str:
    # No name holds a zero byte or is this long, and an ONNX model starts with a backspace.
    if isinstance(path, bytes) and (len(path) > 4096 or b"\0" in path or path[:1] == b"\b"):
        raise TypeError(f"path must be a file's name, got {len(path):,} bytes of contents")
    try:
        return os.fsdecode(path)
    except TypeError as error:
        raise TypeError(f"path must be a file's name, got {type(path).__name__}") from error


def regular_file(path: str) -> os.stat_result:
    """Returns the status of `path`, and refuses anything but a regular file.

    A device must not be replaced, and reading a device or a pipe may never end.
    """
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"path must be a regular file, got a folder, pipe or device: {path}")
    return status


def _attributes(file: str | int) -> list[str]:
    """Returns the names of a file's extended attributes, which Python reads only on Linux."""
    try:
        return os.listxattr(file) if sys.platform == "linux" else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def _for_another_group(access_list: bytes) -> bytes:
    """Returns the access list to use when the new file cannot keep the old file's group.

    The file's group and the others get only the rights that all groups and the others had.
    """
    entries = list(_ENTRY.iter_unpack(access_list[4:]))  # after the format's version
    shared = reduce(and_, (rights for tag, rights, _ in entries if tag >= _GROUP_TAG))
    return access_list[:4] + b"".join(
        _ENTRY.pack(tag, shared if tag in (_GROUP_TAG, _OTHERS_TAG) else rights, who)
        for tag, rights, who in entries
    )


def _inherit(descriptor: int, path: str, old: os.stat_result) -> None:
    """Gives the new, private file the old file's owner, group and rights, where that is allowed.

    The steps are ordered so that none lets in a user whom the old file kept out.
    """
    if sys.platform == "win32":  # where a file takes its folder's permissions
        return
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    keeps_group, names = os.fstat(descriptor).st_gid == old.st_gid, _attributes(path)
    if _ACCESS_LIST in names:  # which holds the mode too
        rights = os.getxattr(path, _ACCESS_LIST)
        os.setxattr(descriptor, _ACCESS_LIST, rights if keeps_group else _for_another_group(rights))
    else:
        if _ACCESS_LIST in _attributes(descriptor):  # the folder's default
            os.removexattr(descriptor, _ACCESS_LIST)
        mode = old.st_mode & 0o777
        shared = mode & (mode >> 3) & 0o7  # the rights of both the group and the others
        os.fchmod(descriptor, mode if keeps_group else (mode & 0o700) | (shared << 3) | shared)
    for name in names:
        if name.startswith(("user.", "security.selinux")):
            with suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(path, name))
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
    mode = 0o666 if old is None else 0o600  # whoever opened the draft could go on reading it
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            if old is not None:
                _inherit(file.fileno(), path, old)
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
