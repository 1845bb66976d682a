"""CPU and GPU targets under one set of names."""

from dataclasses import replace

from ..core import hardware
from ..core.errors import ArgumentError
from ..core.hardware import Machine, Target
from .gpu.target import Device, GpuTarget

AnyTarget = Target | GpuTarget
Hardware = Machine | Device


def find_target(name: object) -> AnyTarget:
    if isinstance(name, str) and name.partition(":")[0] in ("opencl", "cuda"):
        return GpuTarget.named(name)
    if name == "host":
        return hardware.host_target()
    if name in ("generic:aarch64", "generic:x86_64"):
        return hardware.generic_target(name.partition(":")[2])
    if not isinstance(name, str) or name not in hardware.TARGETS:
        known = ", ".join(hardware.TARGETS)
        raise ArgumentError(
            f"target is {name!r}; expected host, {known}[:aarch64], opencl[:device] or cuda[:sm_90]"
        )
    return hardware.TARGETS[name]


def stored_target(name: str, architecture: str) -> AnyTarget:
    """The target of a kernel that may have been built on another kind of machine."""
    target = find_target(name)
    return replace(target, architecture=architecture) if isinstance(target, Target) else target


def hardware_for(target: AnyTarget, threads: int) -> Hardware:
    return Device.of(target) if isinstance(target, GpuTarget) else hardware.this_machine(target, threads)
