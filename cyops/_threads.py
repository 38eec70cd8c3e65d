"""How many threads the kernels use."""

import math
import os

from ._checks import integer
from ._kernels import host

_MOST_THREADS = 1024  # libgomp ends the process when it cannot start a thread


def _read_words(*path: str) -> list[str]:
    try:
        with open(os.path.join(*path)) as file:
            return file.read().split()
    except OSError:
        return []


def cpu_quota(mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The CPUs that this process's control group and its parents allow, under cgroup v1 or v2."""
    groups = {""}
    for line in _read_words(membership):
        names = line.rpartition(":")[2].strip("/").split("/")
        groups.update("/".join(names[: depth + 1]) for depth in range(len(names)))
    cpus = math.inf
    for group in groups:
        limit = _read_words(mount, group, "cpu.max") or [
            *_read_words(mount, "cpu", group, "cpu.cfs_quota_us"),
            *_read_words(mount, "cpu", group, "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and limit[0].isdigit():  # "max" and "-1" mean no quota
            cpus = min(cpus, int(limit[0]) / int(limit[1]))
    return cpus


def _openmp_default() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (outermost.isdecimal() and int(outermost)) or host.processor_count()


_OPENMP_DEFAULT = _openmp_default()
_threads = max(1, int(min(_OPENMP_DEFAULT, host.processor_count(), cpu_quota())))
_overruled_limit = _OPENMP_DEFAULT


def set_num_threads(n: int) -> None:
    """Sets the most threads that a call may use, for the whole process."""
    global _threads, _overruled_limit
    n = integer("n", n, minimum=1)
    if n > _MOST_THREADS:
        raise ValueError(f"n must be at most {_MOST_THREADS}, got {n}")
    _threads = n if host.OPENMP else 1
    _overruled_limit = host.openmp_limit()


def get_num_threads() -> int:
    """The most threads that a call made now would use.

    A lower OpenMP limit (threadpoolctl, PyTorch) applies unless `set_num_threads` came later.
    """
    limit = host.openmp_limit()
    if limit >= _threads or limit in (_OPENMP_DEFAULT, _overruled_limit):
        return _threads
    return limit


# A forked child would wait for ever on libgomp workers that were not copied into it.
os.register_at_fork(before=host.stop_workers)
