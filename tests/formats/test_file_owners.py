"""Saving over a file leaves it to those who had it."""

import os
import stat
import struct

import pytest
from support import run_python

import cyops

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture
def path(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    (tmp_path / "layer.npz").touch()
    os.chown(tmp_path / "layer.npz", 1234, 5678)
    return tmp_path / "layer.npz"


def rights(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.mark.parametrize("through_a_link", [False, True])
def test_root_keeps_the_owner_group_and_mode(path, through_a_link):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    cyops.GRU(2, 3).save(link if through_a_link else path)
    assert rights(path) == (1234, 5678, 0o600)
    assert cyops.load(path).config["hidden_size"] == 3


def save_as_user_4321(path, groups):
    path.parent.chmod(0o777)
    run_python(f"""
        import os, cyops
        os.chdir("{path.parent}")
        cyops.GRU(2, 3).save("first.npz")  # imports all that it needs while it still may
        os.setgroups({groups}), os.setgid(4321), os.setuid(4321)
        cyops.GRU(2, 3).save("layer.npz")
    """)


@pytest.mark.parametrize(("groups", "mode", "group"), [([5678], 0o660, 5678), ([], 0o666, 4321)])
def test_another_user_can_save_and_keeps_a_group_of_theirs(path, groups, mode, group):
    path.chmod(mode)
    save_as_user_4321(path, groups)
    assert rights(path) == (4321, group, mode)


@pytest.mark.parametrize(("mode", "want"), [(0o660, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_a_change_of_group_gives_nobody_more(path, mode, want):
    os.chown(path, 4321, 5678)
    path.chmod(mode)
    save_as_user_4321(path, [])
    assert rights(path) == (4321, 4321, want)


def test_a_change_of_group_keeps_the_listed_users(path):
    set_access_list(path, user=6, group=6, others=4)
    save_as_user_4321(path, [])
    assert os.getxattr(path, ACCESS) == access_list(user=6, group=4, others=4)


def access_list(user, group, others):
    """As Linux stores it, with these rights for user 4321, the file's group and the others."""
    nobody = 2**32 - 1
    entries = [(1, 6, nobody), (2, user, 4321), (4, group, nobody), (16, 6, nobody)]
    entries += [(32, others, nobody)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except (AttributeError, OSError):
        pytest.skip(f"needs a file system with Linux's {name}")


def set_access_list(path, name=ACCESS, **given):
    set_attribute(path, name, access_list(**given))


def test_the_access_list_and_the_users_attributes_stay(tmp_path):
    (path := tmp_path / "layer.npz").touch()
    set_access_list(path, user=6, group=0, others=0)
    set_attribute(path, "user.origin", b"run 7")
    cyops.GRU(2, 3).save(path)
    assert os.getxattr(path, ACCESS) == access_list(user=6, group=0, others=0)
    assert os.getxattr(path, "user.origin") == b"run 7"


def test_the_folders_default_list_reaches_only_new_files(tmp_path):
    (tmp_path / "old").touch(0o640)
    set_access_list(tmp_path, DEFAULT, user=6, group=0, others=0)
    for name in ("old", "new"):
        cyops.GRU(2, 3).save(tmp_path / name)
    assert ACCESS not in os.listxattr(tmp_path / "old")
    assert os.getxattr(tmp_path / "new", ACCESS) == access_list(user=6, group=0, others=0)


def test_the_draft_is_private_from_the_start(tmp_path, monkeypatch):
    (path := tmp_path / "layer.npz").touch(0o600)
    modes, fchown, umask = set(), os.fchown, os.umask(0)

    def watched(descriptor, *owners):
        modes.add(stat.S_IMODE(os.fstat(descriptor).st_mode))
        fchown(descriptor, *owners)

    monkeypatch.setattr(os, "fchown", watched)
    try:
        cyops.GRU(2, 3).save(path)
    finally:
        os.umask(umask)
    assert modes == {0o600}
