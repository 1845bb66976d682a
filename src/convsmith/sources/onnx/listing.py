"""The convolutions of an ONNX model. Only shapes and types matter, so external weights may be absent."""

from typing import Any

from convsmith.core.elements import QUANTIZED_TYPES
from convsmith.core.errors import ArgumentError, Error, UnsupportedError
from convsmith.core.layout import Layout
from convsmith.core.problem import Problem, type_fault
from convsmith.core.sizes import symbols_in, typical_shape
from convsmith.graph.activations import activation_after
from convsmith.graph.control import OPAQUE
from convsmith.graph.structure import Graph

from ..workload import Workload
from . import windows
from .call import Call
from .inputs import Given
from .model import Model, attributes
from .reader import Reader

_WEIGHT_INPUT = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}


def add_problems(model: Model, given: Given, workload: Workload, layout: str) -> None:
    reader = Reader(model, given)
    graphs = {node: graph for graph in reader.graph.with_nested() for node in graph.nodes}
    is_stated = reader.shapes.batched and not reader.shapes.batch_axes  # reshapes may depend on such a batch
    stated_batch = reader.graph.inputs[reader.shapes.batched[0]].shape[0] if is_stated else None
    for node in model.graph.all_nodes():
        if "Conv" not in node.op_type or (result := reader.tensors.get(node.outputs[0])) is None:
            continue
        try:
            problem = _problem(reader, node, graphs.get(result.node, reader.graph), layout)
            if given.batch and stated_batch:
                problem = problem._with(batch=max(problem.batch * given.batch // stated_batch, 1))
            workload.add(problem, 1)
        except UnsupportedError as error:
            workload.skip(f"{model.name}: {node.name}: {error}")
        except Error as error:
            raise ArgumentError(f"{model.name}: {node.op_type} {node.name}: {error}") from error


def _problem(reader: Reader, node: Any, graph: Graph, layout: str) -> Problem:
    if node.op_type not in _WEIGHT_INPUT or node.domain:
        raise UnsupportedError(
            f"it is a {f'{node.domain} {node.op_type}'.strip()}; expected {', '.join(_WEIGHT_INPUT)}"
        )
    x, w = node.inputs[0], node.inputs[_WEIGHT_INPUT[node.op_type]]
    (batch, channels, *sizes), w_shape = _shape(reader, x), _shape(reader, w)
    call, is_transposed = (
        Call(node.op_type, [], attributes(node), 1, reader.model.opset),
        node.op_type == "ConvTranspose",
    )
    axes, padding = windows.of_convolution(call, sizes, w_shape[2:])
    groups = call.option("group", 1)
    return Problem(
        Layout.named(layout).shape(
            batch, w_shape[1] * groups if is_transposed else channels, [axis.size for axis in axes]
        ),
        w_shape,
        stride=[axis.stride for axis in axes],
        padding=padding or [axis.padding for axis in axes],
        dilation=[axis.dilation for axis in axes],
        groups=groups,
        direction="backward_data" if is_transposed else "forward",
        layout=layout,
        name=node.name,
        **_types_and_activation(reader, node, graph, x, w),
    )


def _shape(reader: Reader, value: Any) -> tuple[int, ...]:
    tensor = reader.tensors[value]
    if tensor.dtype.startswith(OPAQUE) or not symbols_in(tensor.shape) <= reader.given_symbols:
        raise UnsupportedError(f"the shape of {value.name!r} can't be inferred; --input-shape can give it")
    return typical_shape(tensor.shape)


def _types_and_activation(reader: Reader, node: Any, graph: Graph, x: Any, w: Any) -> dict[str, Any]:
    def dtype_of(value: Any) -> str:
        return reader.halves.get(value) or reader.tensors[value].dtype

    y, sources = reader.tensors[node.outputs[0]], [each.producer() for each in (x, w)]
    activation, result = activation_after(graph, y) or (None, y)
    if node.op_type in ("QLinearConv", "ConvInteger"):
        types, activation = [dtype_of(x), dtype_of(w), y.dtype], None
    elif all(
        s and s.op_type == "DequantizeLinear" and dtype_of(s.inputs[0]) in QUANTIZED_TYPES for s in sources
    ):
        activation, result = (activation, result) if activation in ("relu", "relu6") else (None, y)
        users = graph.users[result] if node.op_type == "Conv" and result not in graph.exposed else []
        codes = {user.result.dtype for user in users}
        out = codes.pop() if len(codes) == 1 and codes <= {*QUANTIZED_TYPES} else "int32"
        types, activation = (
            [*(dtype_of(source.inputs[0]) for source in sources), out],
            None if out == "int32" else activation,
        )
    else:
        types = [dtype_of(x)] * 3
    if fault := type_fault(*types):
        raise UnsupportedError(fault)
    return {"dtype": types[0], "w_dtype": types[1], "out_dtype": types[2], "activation": activation}
