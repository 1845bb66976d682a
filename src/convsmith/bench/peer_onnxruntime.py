"""ONNX Runtime on a whole model, or on one node with constant weights. ONNX is always channels-first."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from convsmith.compiler.checking import random_array
from convsmith.core.errors import UnsupportedError
from convsmith.core.problem import Problem, is_quantized
from convsmith.tuning.timing import Run


def ways(problem: Problem, threads: int) -> list[Run]:
    if problem.direction != "forward" or min(map(min, problem.padding)) < 0:
        raise UnsupportedError("ONNX has no gradients and no negative padding")
    rng, helper = np.random.default_rng(0), onnx.helper
    shape = (problem.batch, problem.w_shape[1] * problem.groups, *(axis.size for axis in problem._axes))
    x, w = random_array(rng, shape, problem.dtype), random_array(rng, problem.w_shape, problem.w_dtype)
    node = helper.make_node(
        "ConvInteger" if is_quantized(problem) else "Conv",
        ["x", "w"],
        ["y"],
        strides=problem.stride,
        dilations=problem.dilation,
        group=problem.groups,
        pads=[pair[side] for side in (0, 1) for pair in problem.padding],
    )
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)
    result = helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph([node], "conv", [given], [result], [onnx.numpy_helper.from_array(w, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return [network(model.SerializeToString(), {"x": x}, threads)]


def network(model: Path | bytes, inputs: Mapping[str, np.ndarray], threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)
