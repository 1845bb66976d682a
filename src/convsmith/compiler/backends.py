"""All that building does differently for a CPU and for a GPU."""

import abc
from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar

from convsmith.runtime.artefact import Entry
from convsmith.runtime.gpu.plan import Plan
from convsmith.runtime.gpu.target import Device
from convsmith.runtime.targets import AnyTarget
from convsmith.schedules import cpu, gpu, steps
from convsmith.schedules.algorithm import Algorithm, Job
from convsmith.schedules.cpu import probes as cpu_probes
from convsmith.schedules.gpu import probes as gpu_probes
from convsmith.targets.cpu import codegen as cpu_code
from convsmith.targets.gpu import codegen as gpu_code
from convsmith.targets.gpu import nvcc
from convsmith.targets.nest import Nest

Nests = dict[str, Nest]  # by symbol
SPARE_ITEMS = 32


class Backend(abc.ABC):
    algorithms: ClassVar[tuple[Algorithm, ...]]
    probes: ModuleType

    def __init__(self, target: Any) -> None:
        self.target = target

    @abc.abstractmethod
    def entry(self, symbol: str, nest: Nest) -> Entry | Plan: ...

    @abc.abstractmethod
    def source(self, nests: Nests) -> str:
        """Assembly, OpenCL C or CUDA C++."""

    @abc.abstractmethod
    def code(self, nests: Nests) -> bytes:
        """An object file, OpenCL source, or a CUDA fat binary."""

    def essence(self, nests: Nests, code: bytes) -> bytes:
        """What shows whether two builds are the same."""
        return code

    def spare(self, job: Job) -> tuple[Algorithm, Job] | None:
        """What is built beside a kernel, in case that can't be launched."""
        return None


class _Cpu(Backend):
    algorithms = (*cpu.ALGORITHMS, *steps.ALGORITHMS)
    probes = cpu_probes

    def entry(self, symbol: str, nest: Nest) -> Entry:
        return Entry(symbol, nest.shared_bytes, nest.thread_bytes)

    def source(self, nests: Nests) -> str:
        return str(cpu_code.generate(nests, self.target).inspect_source("asm"))

    def code(self, nests: Nests) -> bytes:
        return cpu_code.object_code(cpu_code.generate(nests, self.target))


class _Gpu(Backend):
    """An instance serves one build."""

    algorithms = gpu.ALGORITHMS
    probes = gpu_probes
    _source = ""

    def entry(self, symbol: str, nest: Nest) -> Plan:
        return gpu_code.plan(symbol, nest)

    def source(self, nests: Nests) -> str:
        self._source = self._source or gpu_code.source(nests, self.target)
        return self._source

    def code(self, nests: Nests) -> bytes:
        source = self.source(nests)
        return nvcc.fat_binary(source, self.target.sm) if self.target.api == "cuda" else source.encode()

    def essence(self, nests: Nests, code: bytes) -> bytes:
        return self.source(nests).encode()

    def spare(self, job: Job) -> tuple[Algorithm, Job] | None:
        """An OpenCL compiler may allow a kernel with many registers fewer items than the GPU does."""
        limits = job.device.limits
        if self.target.api == "cuda" or limits.cpu_lanes:
            return None
        last_resort = [each for each in self.algorithms if each.serves(job.problem)][-1]
        return last_resort, replace(job, hardware=Device(self.target, replace(limits, items=SPARE_ITEMS)))


def backend_for(target: AnyTarget) -> Backend:
    return _Cpu(target) if target.is_cpu else _Gpu(target)
