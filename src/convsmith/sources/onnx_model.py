"""The convolutions of an ONNX model. Only shapes and types are read, so external weights may be absent."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from convsmith.core.errors import ArgumentError, Error, UnsupportedError
from convsmith.core.geometry import Axis, per_axis
from convsmith.core.layout import Layout
from convsmith.core.problem import BYTE_TYPES, Problem

from .onnx_graph import Graph, attributes
from .workload import Workload

_WEIGHT_INPUT = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}


def read_model(
    data: bytes, name: str, workload: Workload, flags: dict[str, str], shapes: Mapping[str, Sequence[int]]
) -> None:
    batch = int(flags.get("mb", 0)) or None
    graph = Graph(data, name, batch, shapes)
    for node in (node for node in graph.nodes if "Conv" in node.op_type):
        label = node.name or next(iter(node.output), node.op_type)
        try:
            problem = _problem(graph, node, Layout.named(flags["layout"]), label)
            if batch and graph.built_for_batch:
                problem = problem._with(batch=max(problem.batch * batch // graph.built_for_batch, 1))
            workload.add(problem, 1)
        except UnsupportedError as error:
            workload.skipped.append(f"{name}: {label}: {error}")
        except (Error, IndexError, TypeError) as error:
            raise ArgumentError(f"{name}: {node.op_type} {label}: {error}") from error


def _problem(graph: Graph, node: Any, layout: Layout, name: str) -> Problem:
    if node.op_type not in _WEIGHT_INPUT or node.domain not in ("", "ai.onnx"):
        kind = f"{node.domain} {node.op_type}".strip()
        raise UnsupportedError(f"it is a {kind}; expected {', '.join(_WEIGHT_INPUT)}")
    x, w = node.input[0], node.input[_WEIGHT_INPUT[node.op_type]]
    (batch, channels, *sizes), w_shape, options = graph.shape(x), graph.shape(w), attributes(node)
    if not 1 <= len(sizes) <= 3:
        raise UnsupportedError(f"it has {len(sizes)} spatial axes; expected 1 to 3")
    groups, is_transposed = options.get("group", 1), node.op_type == "ConvTranspose"
    stride, dilation = (per_axis(key, options.get(key, 1), len(sizes)) for key in ("strides", "dilations"))
    axes = [
        Axis(size, 0, k, s, d, 0) for size, k, s, d in zip(sizes, w_shape[2:], stride, dilation, strict=False)
    ]
    padding = _padding(axes, options)
    if is_transposed:
        axes = _transposed(axes, options)
        channels, sizes, padding = w_shape[1] * groups, [a.size for a in axes], [a.padding for a in axes]
    return Problem(
        layout.shape(batch, channels, sizes),
        w_shape,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        direction="backward_data" if is_transposed else "forward",
        layout=layout.name,
        name=name,
        **_types_and_activation(graph, node, x, w),
    )


def _split(total: int, auto_pad: str) -> tuple[int, int]:
    """The odd one goes to the end only for SAME_UPPER."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _padding(axes: Sequence[Axis], options: dict[str, Any]) -> list[tuple[int, int]]:
    auto_pad, rank = options.get("auto_pad", "NOTSET"), len(axes)
    if auto_pad.startswith("SAME"):
        return [_split(max(a._replace(out=-(-a.size // a.stride)).after, 0), auto_pad) for a in axes]
    pads = options.get("pads", [0] * 2 * rank) if auto_pad != "VALID" else [0] * 2 * rank
    return [(pads[i], pads[rank + i]) for i in range(rank)]


def _transposed(axes: Sequence[Axis], options: dict[str, Any]) -> list[Axis]:
    """Those of the convolution whose data gradient it is."""
    auto_pad, rank, found = options.get("auto_pad", "NOTSET"), len(axes), []
    wanted = options.get("output_shape") or [a.size * a.stride for a in axes] * auto_pad.startswith("SAME")
    for i, (axis, (before, after)) in enumerate(zip(axes, _padding(axes, options), strict=True)):
        full = (axis.size - 1) * axis.stride + axis.span + options.get("output_padding", [0] * rank)[i]
        size = wanted[i - rank] if wanted else full - before - after
        before = _split(max(full - size, 0), auto_pad)[0] if wanted else before
        found.append(axis._replace(size=size, out=axis.size, before=before))
    return found


def _types_and_activation(graph: Graph, node: Any, x: str, w: str) -> dict[str, Any]:
    activation, result = _following_activation(graph, node.output[0])
    sources = [graph.producer(each, "DequantizeLinear") for each in (x, w)]
    if node.op_type == "QLinearConv":
        types, activation = [graph.dtype(node.input[i]) for i in (2, 5, 7)], None
    elif node.op_type == "ConvInteger":
        types, activation = [graph.dtype(x), graph.dtype(w), "int32"], None
    elif all(source and graph.dtype(source.input[0]) in BYTE_TYPES for source in sources):
        result = result if activation in ("relu", "relu6") else node.output[0]
        users = graph.users(result) if node.op_type == "Conv" else []
        quantizers = {
            graph.dtype(user.output[0]) if user.op_type == "QuantizeLinear" else "" for user in users
        }
        out = quantizers.pop() if len(quantizers) == 1 and quantizers <= {*BYTE_TYPES} else "int32"
        types = [*(graph.dtype(source.input[0]) for source in sources), out]
        activation = activation if out != "int32" and result != node.output[0] else None
    else:
        types = [graph.dtype(x)] * 3
    if not {*types} <= {"float32", "float16", "int32", *BYTE_TYPES}:
        raise UnsupportedError(f"it is in {types[0]}; expected float32, float16, uint8 or int8")
    return {"dtype": types[0], "w_dtype": types[1], "out_dtype": types[2], "activation": activation}


def _following_activation(graph: Graph, tensor: str) -> tuple[str | None, str]:
    """If it is all that uses the tensor; and its result."""
    users = {user.op_type: user for user in graph.users(tensor)}
    if len(graph.users(tensor)) == 2 and users.keys() == {"Sigmoid", "Mul"}:
        is_silu = graph.users(users["Sigmoid"].output[0]) == [users["Mul"]]
        return ("silu", users["Mul"].output[0]) if is_silu else (None, tensor)
    if len(graph.users(tensor)) != 1:
        return None, tensor
    ((kind, user),) = users.items()
    options = attributes(user)
    bounds = [graph.scalar(each) for each in user.input[1:]] if kind == "Clip" else []
    matches = {
        "relu": kind == "Relu",
        "relu6": kind == "Clip" and (bounds or [options.get("min"), options.get("max")]) == [0, 6],
        "leaky_relu": kind == "LeakyRelu" and math.isclose(options.get("alpha", 0.01), 0.01, rel_tol=1e-6),
        "hardswish": kind == "HardSwish",
        "sigmoid": kind == "Sigmoid",
        "gelu": kind == "Gelu" and options.get("approximate", "none") == "none",
    }
    return next(((name, user.output[0]) for name, holds in matches.items() if holds), (None, tensor))
