"""The same scheduled TIR through our CUDA writer and through TVM's, as nvcc compiles each for sm_90."""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import split_host_device_mods

from convsmith.compiler.choice import choose, find_algorithm, job_of
from convsmith.compiler.lowering import lower
from convsmith.compiler.request import make_request
from convsmith.sources.reading import read_sources
from convsmith.targets.gpu.nvcc import find_nvcc

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from cuda_tools import code_of, disassembled, ptxas_report  # noqa: E402

NAMES = (
    "f16:depthwise-7x7",
    "f32:depthwise-3x3",
    "f32:dense-3x3",
    "f16:dense-3x3",
    "f32:depthwise-3x3:dw",
    "f32:4-per-group",
)
PRODUCTS = {"FFMA": 1, "HMMA.16816": 64}  # of one thread


def through_tvm(function: tirx.PrimFunc) -> str:
    def plain(call: Any) -> Any:
        """TVM's CUDA for `opaque` doesn't compile."""
        is_opaque = call.op.name.endswith("reinterpret") and call.args[0].ty.dtype == call.ty.dtype
        return call.args[0] if is_opaque else call

    function = function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, plain)))
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    pipeline, _, finish = tirx.get_tir_pipeline("s_tir")
    with target:
        module = pipeline(tirx.transform.BindTarget(target)(tvm.IRModule({"run": function})))
        ((device, kernels),) = split_host_device_mods(module)[1].items()
        return str(tvm.get_global_func("target.build.cuda")(finish()(kernels), device).inspect_source())


def described(source: str) -> str:
    """Its first kernel's registers, and its hottest loop's instructions for 100 products."""
    symbol = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\))?\s*(\w+)\(", source)[0]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            report = ptxas_report(find_nvcc(), source, 90, Path(scratch))
        except AssertionError:
            return "doesn't compile | "
        sass = code_of(disassembled(find_nvcc(), sys.exit, Path(scratch)), symbol)
    registers = re.findall(rf"'{symbol}'.*?Used (\d+) registers", report, re.DOTALL)[0]
    loops = [
        found[0] for found in re.finditer(r"^(\.L_x_\d+):.*BRA[^\n]*\(\1\)", sass, re.DOTALL | re.MULTILINE)
    ]

    def products(code: str) -> int:
        return sum(code.count(name) * each for name, each in PRODUCTS.items())

    hot = max((loop for loop in loops if 4 * products(loop) > products(sass)), key=products, default=sass)
    return f"{registers} | {100 * len(re.findall(r'/[*][0-9a-f]{4,}[*]/', hot)) / products(hot):.0f}"


if __name__ == "__main__":
    problems = read_sources([str(HERE / "workloads" / "gpu.txt")], {"layout": "channels_last"}).counts
    for problem in (each for each in problems if each.name in NAMES):
        request = make_request(problem, "cuda:sm_90", to_ship=True)
        low = same = choose(request)
        if low.artefact.config.get("lanes", 0) > 4:  # nor does its vector of eight floats
            algorithm = find_algorithm(job := job_of(request), low.artefact.algorithm)
            same = lower(job, algorithm, low.artefact.config | {"lanes": 4})
        sources = low.source(), through_tvm(same.tir()["run"])
        print("", problem.name, *(described(each) for each in sources), "", sep=" | ")
