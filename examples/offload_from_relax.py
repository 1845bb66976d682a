"""Imports an ONNX model into Relax, and times it under stock TVM with and without our convolutions."""

import argparse
import tempfile
import timeit

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import convsmith.relax


def run(module: tvm.IRModule, x: np.ndarray) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as folder:
        tvm.compile(module, "llvm").export_library(f"{folder}/model.so")
        main = relax.VirtualMachine(tvm.runtime.load_module(f"{folder}/model.so"), tvm.cpu())["main"]
    given = tvm.runtime.tensor(x)
    return main(given).numpy(), min(timeit.repeat(lambda: main(given), number=1, repeat=3))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="with one input and one output, such as make_model.py writes")
module = from_onnx(onnx.load(parser.parse_args().model))
shape = [getattr(size, "value", 1) for size in module["main"].params[0].ty.shape.values]
x = np.random.default_rng(0).standard_normal(shape, "float32")

expected, stock = run(module, x)
found, ours = run(convsmith.relax.Offload()(module), x)
error = np.abs(found - expected).max() / np.abs(expected).max()
print(f"stock {stock * 1e3:.1f} ms, offloaded {ours * 1e3:.1f} ms: {stock / ours:.0f}x, error {error:.0e}")
assert error < 1e-3
