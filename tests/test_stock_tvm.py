"""The scheduled TIR is the whole program: stock TVM builds it to the same result as our lowering."""

import json

import numpy as np
import pytest
import tvm
from helpers import kernel_of, lowered
from tvm import s_tir, te

import convsmith as cs
from convsmith.cli import main
from convsmith.compiler.checking import random_case
from convsmith.ops.signature import HOMES
from convsmith.runtime import arrays
from convsmith.runtime.kernel import parameters_for
from convsmith.schedules.cpu import ALGORITHMS

SHAPES = {
    "depthwise": "g10mb2ic10ih6oc10kh3ph1",
    "narrow_groups": "g3mb2ic12ih5oc12kh3ph1",
    "input_lanes": "mb2ic10ih5oc3kh3ph1",
    "pointwise": "mb2ic6ih5oc10kh1",
    "first_layer": "mb2ic3ih7oc10kh3sh2ph1",
    "subpixel": "mb2ic3ih9oc10kh4sh2ph1",
}
FLAGS = {
    "forward": ["--residual --activation=silu", "--dt=u8:s8:u8", "--layout=NCHW4c"],
    "backward_data": ["--dir=BWD_D --layout=channels_first"],
    "backward_weight": ["--dir=BWD_W"],
}
QUICK = ("depthwise", "direct")
CASES = [
    pytest.param(
        algorithm.name,
        flags,
        marks=[pytest.mark.long]
        * (number > 0 or direction == "backward_data" or algorithm.name not in QUICK),
    )
    for algorithm in ALGORITHMS
    for direction in algorithm.directions
    for number, flags in enumerate(FLAGS[direction])
    if direction != "backward_data" or algorithm.name not in ("first_layer", "input_lanes")
]


def call_stock(module, role, *operands):
    """Each tensor is a parameter of its own there. The last operand is read back."""
    function, tensors = module[role], []
    for tensor in function.params:
        number, start = map(int, function.attrs[HOMES][tensor.name])
        shape = [getattr(size, "value", len(operands[0])) for size in tensor.shape]
        memory = operands[number] if number < len(operands) else np.empty(1024, "uint8")  # the workspace
        tensors.append((number, np.ndarray(shape, str(tensor.dtype), memory, start)))
    copies = [tvm.runtime.tensor(view) for _, view in tensors]
    tvm.compile(tvm.IRModule({role: function}), "llvm")[role](*copies)
    for (number, view), copy in zip(tensors, copies, strict=True):
        if number == len(operands) - 1:
            view[...] = copy.numpy()
    return operands[-1]


@pytest.mark.parametrize(("algorithm", "flags"), CASES)
def test_stock_tvm_gives_the_same_result(algorithm, flags, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    problem = cs.Problem.parse(f"{flags} {SHAPES.get(algorithm, 'mb2ic6ih5oc10kh3ph1')}")
    kernel, case = kernel_of(lowered(problem, algorithm, "generic")), random_case(problem)
    module, options = kernel.tir(), case.options
    if problem.direction == "backward_weight":
        factors = np.array([1, 0], "float32")
        stock = call_stock(module, "run", case.first, case.second, factors, case.empty_result())
        db = call_stock(module, "bias", case.first, case.second, factors, np.empty(problem.w_shape[0], "f4"))
        assert np.allclose(db, kernel(case.first, case.second, with_bias=True)[1])
    else:
        parameters = parameters_for(problem, options["bias"], options.get("quant"))
        packed = arrays.empty((kernel._artefact.packed_bytes,), "uint8")
        call_stock(module, "pack", case.second, parameters, packed)
        residual = [options["residual"]] if problem.residual else []
        stock = call_stock(module, "run", case.first, packed, *residual, case.empty_result())
    ours = kernel(case.first, case.second, **options)
    assert np.abs(stock.astype("float64") - ours).max() <= 1e-5 * case.scale
    assert case.error(stock) <= 1e-5


def test_explain_prints_the_tir(capsys):
    assert main(["explain", "mb1ic4ih5oc6kh3", "--tir", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)[0]["tir"]
    assert "def run(" in printed and "def pack(" in printed and "T.writes(y[" in printed


def test_tvm_still_makes_scalar_code_of_a_guarded_vector():
    """When this fails, measure whether targets/cpu can go: benchmarks/lowering.py."""
    x = te.placeholder((6,), name="x")
    padded = te.compute((8,), lambda i: te.if_then_else(i < 6, x[i] * 3, 0.0), "padded")
    sch = s_tir.Schedule(te.create_prim_func([x, padded]))
    sch.vectorize(*sch.get_loops(sch.get_sblock("padded")))
    lowered = tvm.tirx.transform.VectorizeLoop()(
        s_tir.transform.LowerOpaqueBlock()(s_tir.transform.ConvertBlocksToOpaque()(sch.mod))
    )
    assert isinstance(lowered["main"].body, tvm.tirx.For)
