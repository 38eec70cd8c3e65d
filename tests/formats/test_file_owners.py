"""Saving over a file leaves it to those who had it."""

import os
import stat

import pytest
from support import run_python

import cyops

pytestmark = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away"
)


@pytest.fixture
def path(tmp_path):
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


@pytest.mark.parametrize(("groups", "mode", "group"), [([5678], 0o660, 5678), ([], 0o666, 4321)])
def test_another_user_can_save_and_keeps_a_group_of_theirs(path, groups, mode, group):
    path.chmod(mode)
    path.parent.chmod(0o777)
    run_python(f"""
        import os, cyops
        os.chdir("{path.parent}")
        cyops.GRU(2, 3).save("first.npz")  # imports all that it needs while it still may
        os.setgroups({groups}), os.setgid(4321), os.setuid(4321)
        cyops.GRU(2, 3).save("layer.npz")
    """)
    assert rights(path) == (4321, group, mode)
