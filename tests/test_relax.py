"""Offloaded Relax modules, built by stock TVM, against ONNX Runtime and stock TVM's own convolutions."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tvm
from helpers import ROOT
from onnx_models import Builder, assert_close, classifier, expected
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import convsmith as cs
from convsmith.api.networks import machine_for

RELOAD = """
import sys, numpy as np
sys.modules["convsmith"] = sys.modules["torch"] = None
import tvm
main = tvm.relax.VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cpu())["main"]
np.savez("y", *(each.numpy() for each in main(tvm.runtime.tensor(np.load("x.npy")))))
"""


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def run(module, *inputs):
    results = relax.VirtualMachine(tvm.compile(module, "llvm").jit(), tvm.cpu())["main"](
        *map(tvm.runtime.tensor, inputs)
    )
    return [each.numpy() for each in ([results] if isinstance(results, tvm.runtime.Tensor) else results)]


@pytest.mark.long
def test_it_exports_and_reloads_without_convsmith(tmp_path):
    model, x = classifier(), random(3, 3, 20, 20)
    original = from_onnx(model)
    module = cs.relax.Offload()(original)
    assert "conv2d" not in module.script() and "relu" not in module.script() and "conv2d" in original.script()
    tvm.compile(module, "llvm").export_library(tmp_path / "model.so")
    np.save(tmp_path / "x", x)
    subprocess.run([sys.executable, "-c", RELOAD], cwd=tmp_path, check=True)
    assert_close(list(np.load(tmp_path / "y.npz").values()), expected(model, {"image": x}))


@pytest.mark.parametrize("weights_are_inputs", [False, True])
def test_only_private_results_are_fused(weights_are_inputs):
    net, x = Builder(), random(1, 4, 9)
    tapped = net.conv(net.input("x", x.shape), 4, 4, (3,))
    both = net.Add(net.conv(net.Relu(tapped), 4, 4, (1,)), net.conv(tapped, 4, 4, (1,)))
    up = net.ConvTranspose(
        net.Clip(both, 0.0, 5.0), net.normal(4, 3, 3), net.normal(6), strides=[2], pads=[1, 0], group=2
    )
    model = net.model(net.LeakyRelu(up, alpha=0.2), tapped)
    module, weights = relax.frontend.detach_params(from_onnx(model, keep_params_in_input=weights_are_inputs))
    module = cs.relax.Offload()(module)
    assert "conv1d" not in module.script()
    assert_close(
        run(module, x, *(each.numpy() for each in weights.get("main", []))), expected(model, {"x": x})
    )


@pytest.mark.long
def test_channels_last_records_and_what_stays(tmp_path):
    builder, x, w = relax.BlockBuilder(), random(2, 7, 6, 4), random(3, 2, 4, 8)
    given = relax.Var("x", relax.TensorType(x.shape, "float32"))
    options = {"strides": (2, 1), "padding": (1, 0, 2, 1), "data_layout": "NHWC", "kernel_layout": "HWIO"}
    with builder.function("main", [given]):
        y = relax.op.nn.relu6(relax.op.nn.conv2d(given, relax.const(w), **options) + relax.const(random(8)))
        wide = relax.op.nn.conv2d(given.astype("float64"), relax.const(w, "float64"), **options)
        builder.emit_func_output([builder.emit(y), builder.emit(wide)])
    module = cs.relax.Offload()(builder.get())
    assert module.script().count("conv2d") == 1 and "clip" not in module.script()
    assert_close(run(module, x), run(builder.get(), x))
    problem = cs.Problem(
        x.shape,
        (8, 4, 3, 2),
        stride=(2, 1),
        padding=[(1, 2), (0, 1)],
        layout="channels_last",
        activation="relu6",
    )
    record = (ROOT / "tests/stored/records-1.jsonl").read_text().splitlines()[0]
    machine = machine_for("host")
    changes = {"problem": str(problem), "target": machine.target.name, "cpu": machine.name, "threads": 2}
    general = cs.compile(problem, algorithm="general")
    changes |= {"algorithm": "general", "algorithm_version": 1, "config": general.config}
    (tmp_path / "r").write_text(json.dumps(json.loads(record) | changes))
    tuned = cs.relax.Offload(records=tmp_path / "r")(builder.get())
    assert tuned.script() != module.script()
    assert_close(run(tuned, x), run(builder.get(), x))
    with pytest.raises(cs.Error, match="CPU targets"):
        cs.relax.Offload(target="opencl")
