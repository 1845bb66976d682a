"""CPU targets, and what the CPU under this process is."""

import functools
import math
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from .errors import SetupError


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    lanes: int  # 32-bit lanes in a vector register
    registers: int
    llvm_cpu: str
    needs: tuple[str, ...] = ()  # flags of /proc/cpuinfo
    llvm_features: tuple[str, ...] = ()

    @property
    def has_masks(self) -> bool:
        """Whether masked loads and stores cost no more than plain ones."""
        return "avx512f" in self.needs

    @property
    def has_vnni(self) -> bool:
        return self.name.endswith("vnni")

    def missing(self) -> list[str]:
        """What this CPU lacks to run the target's code."""
        if self.architecture != platform.machine():
            return [self.architecture]
        return [flag for flag in self.needs if flag not in _cpu_flags()]

    def require_runnable(self) -> None:
        if missing := self.missing():
            raise SetupError(
                f"this CPU can't run target {self.name}: it lacks {', '.join(missing)}. "
                f"Its best target is {host_target().name}"
            )


@dataclass(frozen=True)
class Machine:
    """What default configs are worked out from. Caches are in bytes, for one core."""

    target: Target
    name: str
    threads: int
    l1: int
    l2: int


_AVX2 = ("avx2", "fma", "bmi1", "bmi2", "movbe", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd")


def generic_target(architecture: str) -> Target:
    if architecture == "x86_64":
        return Target("generic", architecture, 4, 16, "x86-64")
    return Target("generic", architecture, 4, 32, "generic")


TARGETS = {  # best first
    target.name: target
    for target in (
        Target("avx512-vnni", "x86_64", 16, 32, "cascadelake", (*_AVX512, "avx512_vnni")),
        Target("avx512", "x86_64", 16, 32, "skylake-avx512", _AVX512),
        Target("avx-vnni", "x86_64", 8, 16, "haswell", (*_AVX2, "avx_vnni"), ("+avxvnni",)),
        Target("avx2", "x86_64", 8, 16, "haswell", _AVX2),
        generic_target(platform.machine()),
    )
}


@functools.cache
def host_target() -> Target:
    return next(target for target in TARGETS.values() if not target.missing())


def this_machine(target: Target, threads: int) -> Machine:
    return Machine(target, cpu_name(), threads, _cache_bytes(1, 32 << 10), _cache_bytes(2, 512 << 10))


def cpu_name() -> str:
    info = _cpu_info()
    model = "/".join(info[key] for key in ("cpu family", "model", "CPU part") if key in info)
    return f"{info.get('model name', platform.machine())} ({model})"


def usable_cpus() -> int:
    """The CPUs that this process may run on, capped by its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(count, math.ceil(int(quota) / int(period))) if quota.isdigit() else count


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


@functools.cache
def _cpu_info() -> dict[str, str]:
    first_cpu = _read("/proc/cpuinfo").partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


@functools.cache
def _cpu_flags() -> frozenset[str]:
    return frozenset(_cpu_info().get("flags", "").split())


@functools.cache
def _cache_bytes(level: int, usual: int) -> int:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(cache / "size").removesuffix("K")
        if _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction" and size.isdigit():
            return int(size) << 10
    return usual
