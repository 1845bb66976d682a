"""The machine code of each x86 target: what it holds, and that it is right even where this CPU lacks it."""

import dataclasses
import platform

import emulated
import pytest
import tvm
from assembly import hottest_loop
from helpers import built, kernel_with, lowered, python, require_target, workload
from tvm import tirx

import convsmith as cs
from convsmith.compiler import cache
from convsmith.compiler.checking import random_case
from convsmith.compiler.choice import find_algorithm
from convsmith.compiler.lowering import lower
from convsmith.core import hardware
from convsmith.runtime.kernel import make_kernel
from convsmith.schedules.algorithm import Job
from convsmith.targets.cpu import codegen, halves, intrinsics, vectors

SHAPES = {
    "direct": "mb1ic20ih7oc40kh3ph1",
    "pointwise": "mb1ic20ih7oc40kh1",
    "first_layer": "mb1ic3ih12oc20kh5sh2ph2",
    "im2col": "mb1ic6ih7oc20kh3ph1",
    "winograd": "mb1ic20ih7oc20kh3ph1",
    "depthwise": "g20mb1ic20ih9oc20kh3sh2ph1",
    "narrow_groups": "g6mb1ic24ih7oc24kh3ph1",
}
INT8 = [(name, f"--dt=u8:s8:s32 {shape}") for name, shape in SHAPES.items()]
AVX512 = [
    *(("avx512", name, shape) for name, shape in SHAPES.items()),
    *(("avx512-vnni", *case) for case in INT8),
    ("avx512-vnni", "direct", f"--dt=s8:u8:s8 --layout=channels_first {SHAPES['direct']}"),
    ("avx512", "direct", f"--dt=u8:s8:s32 {SHAPES['direct']}"),
    ("avx512", "direct", f"--dt=u8:s4:s32 {SHAPES['direct']}"),
    ("avx512-vnni", "direct", f"--dt=s4:u4:s16 {SHAPES['direct']}"),
    ("avx512", "depthwise", f"--dt=u8:s8:s16 {SHAPES['depthwise']}"),
    ("avx512", "col2im", "--dir=BWD_D mb1ic3ih12oc20kh5sh2ph2"),
    *(
        ("avx512", name, f"--dir=BWD_W {SHAPES[name]}")
        for name in ("direct", "winograd", "depthwise", "narrow_groups")
    ),
]


@pytest.mark.parametrize(("target", "algorithm", "descriptor"), AVX512)
@pytest.mark.parametrize("where", ["native", "bochs"])
@pytest.mark.long
def test_avx512_code_is_executed(target, algorithm, descriptor, where, tool, tmp_path):
    problem = cs.Problem.parse(descriptor)
    case = random_case(problem)
    if where == "native":
        require_target(target)
        assert case.check(kernel_with(problem, algorithm, target)) <= 1e-5
        return
    if platform.machine() != "x86_64":
        pytest.skip("the compiler here doesn't build for x86")
    tool("bochs-bin")
    assert case.error(emulated.run(built(lowered(problem, algorithm, target)), case, tmp_path)) <= 1e-5


def spelled_out(dot, sums, a, b, lanes, depth):
    """A dot-product instruction in plain vector arithmetic, on the same operands."""
    wide = [intrinsics.operate("Cast", "int32", [factor]) for factor in (a, b)]
    products = intrinsics.operate("Mul", "int32", wide).spread(lanes * depth)
    for i in range(depth):
        part = vectors.Value(vectors.shuffle([products], range(i, lanes * depth, depth)), "int32", lanes)
        sums = intrinsics.operate("Add", "int32", [sums, part])
    return sums


@pytest.mark.parametrize(("algorithm", "descriptor"), INT8)
@pytest.mark.parametrize("where", ["native", "swapped"])
@pytest.mark.long
def test_avx_vnni_code_is_executed(algorithm, descriptor, where, monkeypatch, tmp_path):
    problem, target = cs.Problem.parse(descriptor), hardware.TARGETS["avx-vnni"]
    require_target("avx-vnni" if where == "native" else "avx2")
    if where == "swapped":
        target = dataclasses.replace(target, needs=hardware.TARGETS["avx2"].needs, llvm_features=())
        monkeypatch.setattr(intrinsics, "apply_dot", spelled_out)
    job = Job(problem, hardware.this_machine(target, 2))
    chosen = find_algorithm(job, algorithm)
    low = lower(job, chosen, chosen.default(job))
    entry = cache.store(tmp_path / "kernel", low.artefact, low.code())
    assert random_case(problem).check(make_kernel(low.artefact, entry.load)) == 0


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("avx512-vnni", "u8:s8:s32", "vpdpbusd"),
        ("avx-vnni", "u8:s8:s32", "vpdpbusd"),
        ("avx2", "u8:s8:s32", "vpmaddwd"),
        ("avx512", "f32", "vfmadd"),
        ("avx2", "f32", "vfmadd"),
    ],
)
@pytest.mark.parametrize("problem", [p for p in workload("int8") if p.groups == 1][:5], ids=lambda p: p.name)
@pytest.mark.long
def test_inner_loop_multiplies_and_spills_nothing(problem, target, dtype, instruction):
    assembly = cs.compile(
        cs.Problem.parse(f"--dt={dtype} {str(problem).split()[-1]}"), target=target
    ).source()
    loop = hottest_loop(assembly)
    assert sum(instruction in line for line in loop) >= 8
    assert not [line for line in loop if "mm" in line and "%rsp" in line]
    assert not [
        line for line in loop if line.startswith("vmov") and line.endswith(")")
    ]  # no vector is stored
    assert "vpmaddubsw" not in assembly


def summed_in_pairs(dot, sums, a, b, lanes, depth):
    """`vdpbf16ps` in plain vector arithmetic."""
    wide = [halves.widened(None, vectors.Value(v.spread(2 * lanes), v.dtype, 2 * lanes)) for v in (a, b)]
    products = intrinsics.operate("Mul", "float32", wide).expr
    for i in (1, 0):
        part = vectors.Value(vectors.shuffle([products], range(i, 2 * lanes, 2)), "float32", lanes)
        sums = intrinsics.operate("Add", "float32", [sums, part])
    return sums


@pytest.mark.parametrize("algorithm", ["direct", "pointwise", "first_layer", "im2col"])
@pytest.mark.parametrize("where", ["native", "swapped"])
def test_bfloat16_pairs_are_executed(algorithm, where, monkeypatch, tmp_path):
    shape = SHAPES[algorithm].replace("ic3ih", "ic4ih")  # an odd run of terms is summed in float32
    problem, target = cs.Problem.parse(f"--dt=bf16 {shape}"), hardware.TARGETS["avx512-bf16"]
    assert "vdpbf16ps" in lowered(problem, algorithm, target.name).source()
    require_target(target.name if where == "native" else "generic")
    if where == "swapped":
        target = dataclasses.replace(hardware.TARGETS["generic"], dots=(hardware.VDPBF16PS,))
        monkeypatch.setattr(intrinsics, "apply_dot", summed_in_pairs)
    job = Job(problem, hardware.this_machine(target, 2))
    chosen = find_algorithm(job, algorithm)
    low = lower(job, chosen, chosen.default(job))
    entry = cache.store(tmp_path / "kernel", low.artefact, low.code())
    assert random_case(problem).check(make_kernel(low.artefact, entry.load)) <= 4e-3


@pytest.mark.long
def test_tvm_still_has_no_bfloat16_for_llvm():
    """When this fails, targets/cpu/bfloat.py can call the intrinsics."""
    program = """
        import tvm
        from tvm import tirx
        bits, target = tirx.Var("bits", "uint16"), tvm.target.Target("llvm")
        use = tirx.Evaluate(tirx.call_extern("int32", "use", tirx.reinterpret("bfloat16", bits)))
        function = tirx.PrimFunc([bits], use).with_attr({"global_symbol": "f", "target": target})
        tvm.get_global_func("target.build.llvm")(tvm.IRModule({"f": function}), target)
    """
    assert python(program, check=False).returncode


def test_tvm_still_refuses_a_widening_shuffle():
    """When this fails, the filler in `vectors.shuffle` can go."""
    with pytest.raises(Exception, match="total_lanes"):
        tirx.Shuffle([tirx.Broadcast(tirx.const(1), 2)], [tirx.const(0)] * 4)


@pytest.mark.parametrize(("dtype", "promise"), [("int32", "nsw"), ("uint32", "nuw")])
def test_tvm_still_promises_that_sums_do_not_wrap(dtype, promise):
    """When this fails, `intrinsics.operate` need not add in 64 bits."""
    a, b = tirx.Var("a", dtype), tirx.Var("b", dtype)
    target = codegen.llvm_target(hardware.TARGETS["generic"])
    use = tirx.Evaluate(tirx.call_extern("int32", "use", a - b))
    function = tirx.PrimFunc(
        [a, b], tirx.SeqStmt([use, tirx.Return(tirx.const(0))]), tvm.ir.PrimType("int32")
    )
    module = tvm.IRModule({"f": function.with_attr({"global_symbol": "f", "target": target})})
    assert f"sub {promise}" in tvm.get_global_func("target.build.llvm")(module, target).inspect_source("ll")
