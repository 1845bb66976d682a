"""Which CPUs this process may use, and how many threads they can feed. runtime/c/cpus.c does the same."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePath


def allowed_cpus() -> set[int]:
    """Under OMP_PROC_BIND, OpenMP pins the main thread as it loads; its places still cover the rest."""
    cpus, process = os.sched_getaffinity(os.getpid()), ctypes.CDLL(None)
    for place in range(process.omp_get_num_places() if hasattr(process, "omp_get_num_places") else 0):
        numbers = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, numbers)
        cpus.update(numbers)
    return cpus


def usable_cpus(root: Path = Path("/")) -> int:
    """The allowed ones, capped by any quota."""
    return min([len(allowed_cpus()), *filter(None, map(_quota, _control_groups(root)))])


def read_system_file(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _control_groups(root: Path) -> Iterator[Path]:
    """A quota on any ancestor of the group holds too. A container sees its own group as the root."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = PurePath(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / ("cpu" if controllers else "") / each


def _quota(group: Path) -> int | None:
    words = (read_system_file(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    with contextlib.suppress(ValueError):  # absent, or "max"
        quota, period = map(int, " ".join(words).split())
        if quota > 0:
            return math.ceil(quota / period)
    return None
