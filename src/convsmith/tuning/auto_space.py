"""The design space of the algorithm `auto`, as MetaSchedule's own rules make it."""

import json
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

from convsmith.schedules.algorithm import Config, Job
from convsmith.schedules.auto import Auto
from convsmith.targets.cpu.codegen import llvm_target


def module(job: Job, algorithm: Auto) -> tvm.IRModule:
    return tvm.IRModule({"main": algorithm.define(job).run.function()})


def config(trace: Any) -> Config:
    return {
        "trace": json.dumps(
            trace.simplified(False).as_json(), separators=(",", ":"), default=lambda number: number.value
        )
    }


def target(job: Job) -> tvm.target.Target:
    if job.hardware.target.is_cpu:
        return tvm.target.Target({**llvm_target(job.target).export(), "num-cores": job.machine.threads})
    limits = job.device.limits  # the rules and their checks are the same for OpenCL
    most = {
        "max_threads_per_block": min(limits.items, 1024),
        "max_shared_memory_per_block": limits.local_bytes,
    }
    return tvm.target.Target({"kind": "cuda", "arch": "sm_75", **most})


def generator(job: Job) -> Any:
    """The stock rules, less those whose code we don't lower: virtual threads and cross-thread reductions."""
    if job.hardware.target.is_cpu:
        return ms.space_generator.PostOrderApply(sch_rules="llvm", postprocs="llvm", mutator_probs="llvm")
    rules = ms.schedule_rule
    tiling = rules.MultiLevelTiling(
        "SSRRSRS",
        tile_binds=["blockIdx.x", "threadIdx.x"],
        max_innermost_factor=16,
        vector_load_lens=[1, 2, 4],
        reuse_read=rules.ReuseType("must", [3], "shared"),
        reuse_write=rules.ReuseType("must", [2], "local"),
    )
    inline = rules.AutoInline(True, True, True, False, False, False)
    unroll = rules.ParallelizeVectorizeUnroll(-1, -1, [0, 16, 64, 512], True)
    binding = rules.AutoBind(thread_extents=[32, 64, 128, 256])
    return ms.space_generator.PostOrderApply(
        sch_rules=[tiling, inline, unroll, binding], postprocs="cuda", mutator_probs="cuda"
    )
