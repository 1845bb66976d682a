"""The convolutions of an ONNX model. Only shapes and types matter, so external weights may be absent."""

import math
from typing import Any

from convsmith.core.elements import QUANTIZED_TYPES
from convsmith.core.errors import ArgumentError, Error, UnsupportedError
from convsmith.core.problem import Problem, type_fault

from ..workload import Workload
from . import windows
from .model import Model, attributes, constant_of, dtype_of, label, shape_of

_WEIGHT_INPUT = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}


def add_problems(model: Model, workload: Workload, layout: str, batch: int | None) -> None:
    for node in (node for node in model.graph.all_nodes() if "Conv" in node.op_type):
        try:
            problem = _problem(node, layout)
            if batch and model.fixed_batch:
                problem = problem._with(batch=max(problem.batch * batch // model.fixed_batch, 1))
            workload.add(problem, 1)
        except UnsupportedError as error:
            workload.skip(f"{model.name}: {label(node)}: {error}")
        except (Error, AttributeError, IndexError, TypeError) as error:
            raise ArgumentError(f"{model.name}: {node.op_type} {label(node)}: {error}") from error


def _problem(node: Any, layout: str) -> Problem:
    if node.op_type not in _WEIGHT_INPUT or node.domain:
        kind = f"{node.domain} {node.op_type}".strip()
        raise UnsupportedError(f"it is a {kind}; expected {', '.join(_WEIGHT_INPUT)}")
    x, w = node.inputs[0], node.inputs[_WEIGHT_INPUT[node.op_type]]
    given = (shape_of(x), shape_of(w), attributes(node), node.op_type == "ConvTranspose")
    return windows.convolution(*given, layout=layout, name=label(node), **_types_and_activation(node, x, w))


def _users(tensor: Any) -> list[Any]:
    """None if the graph's caller sees it too, since then nothing can be fused."""
    return [] if tensor.is_graph_output() else list(tensor.consumers())


def _types_and_activation(node: Any, x: Any, w: Any) -> dict[str, Any]:
    activation, result = _following_activation(node.outputs[0])
    sources = [each.producer() for each in (x, w)]
    if node.op_type == "QLinearConv":
        types, activation = [dtype_of(node.inputs[i]) for i in (2, 5, 7)], None
    elif node.op_type == "ConvInteger":
        types, activation = [dtype_of(x), dtype_of(w), "int32"], None
    elif all(
        s and s.op_type == "DequantizeLinear" and dtype_of(s.inputs[0]) in QUANTIZED_TYPES for s in sources
    ):
        result = result if activation in ("relu", "relu6") else node.outputs[0]
        users = _users(result) if node.op_type == "Conv" else []
        quantizers = {dtype_of(user.outputs[0]) if user.op_type == "QuantizeLinear" else "" for user in users}
        out = quantizers.pop() if len(quantizers) == 1 and quantizers <= {*QUANTIZED_TYPES} else "int32"
        types = [*(dtype_of(source.inputs[0]) for source in sources), out]
        activation = activation if out != "int32" and result is not node.outputs[0] else None
    else:
        types = [dtype_of(x if x.dtype else w)] * 3
    if fault := type_fault(*types):
        raise UnsupportedError(fault)
    return {"dtype": types[0], "w_dtype": types[1], "out_dtype": types[2], "activation": activation}


def _following_activation(tensor: Any) -> tuple[str | None, Any]:
    """If it is all that uses the tensor; and its result."""
    users = {user.op_type: user for user in _users(tensor)}
    if len(_users(tensor)) == 2 and users.keys() == {"Sigmoid", "Mul"}:
        is_silu = _users(users["Sigmoid"].outputs[0]) == [users["Mul"]]
        return ("silu", users["Mul"].outputs[0]) if is_silu else (None, tensor)
    if len(_users(tensor)) != 1:
        return None, tensor
    ((kind, user),) = users.items()
    options = attributes(user)
    given = map(constant_of, user.inputs[1:]) if kind == "Clip" else ()
    bounds = [each.item() if each is not None and each.size == 1 else None for each in given]
    matches = {
        "relu": kind == "Relu",
        "relu6": kind == "Clip" and (bounds or [options.get("min"), options.get("max")]) == [0, 6],
        "leaky_relu": kind == "LeakyRelu" and math.isclose(options.get("alpha", 0.01), 0.01, rel_tol=1e-6),
        "hardswish": kind == "HardSwish",
        "sigmoid": kind == "Sigmoid",
        "gelu": kind == "Gelu" and options.get("approximate", "none") == "none",
    }
    return next(((name, user.outputs[0]) for name, holds in matches.items() if holds), (None, tensor))
