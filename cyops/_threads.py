"""How many threads the kernels use."""

import math
import os
import sys
from functools import cache
from typing import Any

from ._checks import integer
from ._kernels import host

_MOST_THREADS = 1024  # libgomp ends the process when it cannot start a thread


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def cpu_quota(mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The CPUs that this process's control group and its parents allow, under cgroup v1 or v2."""
    groups = {"": "/", "cpu": "/"}  # by the hierarchy's folder in `mount`, which v2 does not have
    for line in _read(membership).split("\n"):
        # "number:controllers:path", where v2 lists no controllers and the path may hold colons
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and not controllers:
            groups[""] = path
        elif "cpu" in controllers.split(","):
            groups["cpu"] = groups[controllers] = path
    cpus = math.inf
    for hierarchy, path in groups.items():
        names = [name for name in path.split("/") if name]
        if ".." in names:  # outside this cgroup namespace, so no folder in sight is its parent
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if hierarchy else ["cpu.max"]
        for depth in range(len(names) + 1):
            folder = os.path.join(mount, hierarchy, *names[:depth])
            limit = " ".join(_read(folder, name) for name in files).split()
            if len(limit) == 2 and limit[0].isdigit():  # "max" and "-1" mean no quota
                cpus = min(cpus, int(limit[0]) / int(limit[1]))
    return cpus


def _openmp_default() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (outermost.isdecimal() and int(outermost)) or host.processor_count()


_NO_LIMIT = _openmp_default()  # what OpenMP reports unless a program has set a limit


class _Setting:
    def __init__(self, threads: int, overridden: int) -> None:
        self.threads = threads
        self.overridden = overridden  # OpenMP's limit when the count was set
        self.heard = threads  # the limit that counts in its place, which threadpoolctl may change


_setting = _Setting(max(1, int(min(_NO_LIMIT, host.processor_count(), cpu_quota()))), _NO_LIMIT)


@cache
def _listen_to(threadpoolctl: Any) -> None:
    """OpenMP cannot tell that a limit was set again to the same number, but threadpoolctl can."""

    class Listener(threadpoolctl.LibController):
        user_api, internal_api = "openmp", "cyops"
        filename_prefixes, check_symbols = ("host.",), ("PyInit_host",)

        def get_version(self) -> None:
            return None

        def get_num_threads(self) -> int:
            return _setting.heard

        def set_num_threads(self, n: int) -> None:
            _setting.heard = n

    threadpoolctl.register(Listener)


def set_num_threads(n: int) -> None:
    """Sets the most threads that a call may use, for the whole process.

    Small calls use fewer threads. The count does not change any result.

    Parameters
    ----------
    n : int
        From 1 to 1024. In a build without OpenMP, the count stays 1.

    Notes
    -----
    The default is the smallest of three numbers, which are read when cyops is imported: the CPUs in
    the process's affinity mask, `OMP_NUM_THREADS`, and the CPU quota of the process's control group
    and that group's parents (cgroup v1 or v2, rounded down, and at least 1).

    `threadpoolctl` and `torch.set_num_threads` set OpenMP's limit, which cyops reads and never
    changes. A lower limit lowers the count, unless this function is called after it was set. cyops
    can miss such a limit in two cases, in which you should call this function instead:

    - The limit equals OpenMP's default, which is `OMP_NUM_THREADS` or else the number of CPUs. It
      then looks like no limit.
    - The limit repeats one that this function has overridden. cyops still notices a limit from
      `threadpoolctl`, if that was imported before this function was called.

    Examples
    --------
    >>> before = cyops.get_num_threads()
    >>> cyops.set_num_threads(1)
    >>> cyops.get_num_threads()
    1
    >>> cyops.set_num_threads(before)
    """
    global _setting
    n = integer("n", n, minimum=1)
    if n > _MOST_THREADS:
        raise ValueError(f"n must be at most {_MOST_THREADS}, got {n}")
    n, limit = n if host.OPENMP else 1, host.openmp_limit()
    _setting = _Setting(n, limit)
    threadpoolctl = sys.modules.get("threadpoolctl")
    if _NO_LIMIT != limit < n and hasattr(threadpoolctl, "register"):
        _listen_to(threadpoolctl)


def get_num_threads() -> int:
    """Returns the most threads that a call from this thread would use now.

    Returns
    -------
    int
        The count from `set_num_threads`, or its default. If `threadpoolctl` or PyTorch has since
        set a lower limit for this thread, it is that limit.

    Examples
    --------
    >>> cyops.get_num_threads() >= 1
    True
    """
    setting, limit = _setting, host.openmp_limit()
    if limit == _NO_LIMIT:
        return setting.threads
    return min(setting.threads, setting.heard if limit == setting.overridden else limit)


# A forked child would wait for ever on libgomp workers that were not copied into it.
if sys.platform != "win32":
    os.register_at_fork(before=host.stop_workers)
