"""An ONNX graph with its shapes inferred, and what feeds and follows each node."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from convsmith.core.errors import ArgumentError, UnsupportedError

LARGEST_CONSTANT = 1024  # elements; shape inference needs no larger one
# ONNX Runtime's own operators, as standard ones that give the same shape, and the inputs that these take.
_STAND_INS = {
    "QLinearAdd": ("Add", slice(0, 4, 3)),
    "QLinearMul": ("Mul", slice(0, 4, 3)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearAveragePool": ("AveragePool", slice(1)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", slice(1)),
    "QLinearLeakyRelu": ("Identity", slice(1)),
    "QLinearSigmoid": ("Identity", slice(1)),
    "QLinearSoftmax": ("Identity", slice(1)),
    "QuantizeLinear": ("QuantizeLinear", slice(None)),
    "DequantizeLinear": ("DequantizeLinear", slice(None)),
    "FusedConv": ("Conv", slice(3)),
}


class Graph:
    def __init__(
        self, data: bytes, name: str, batch: int | None, shapes: Mapping[str, Sequence[int]]
    ) -> None:
        try:
            model = onnx.load_model_from_string(data)
            model = onnx.inliner.inline_local_functions(model) if model.functions else model
        except Exception as error:  # protobuf and onnx raise errors of many types
            raise ArgumentError(f"{name} is a cut or damaged ONNX model: {error}") from error
        graphs = list(_graphs(model.graph))
        self.built_for_batch = _set_input_shapes(model.graph, name, batch, shapes)
        self._constants = {t.name: t for graph in graphs for t in graph.initializer}
        for tensor in self._constants.values():
            if np.prod(tensor.dims) > LARGEST_CONSTANT:
                tensor.ClearField("raw_data")
        for node in (node for graph in graphs for node in graph.node):
            _standardize(node)
        try:
            graphs = list(_graphs(onnx.shape_inference.infer_shapes(model, data_prop=True).graph))
        except Exception as error:
            raise ArgumentError(f"the shapes in {name} don't fit together: {error}") from error
        self.nodes = [node for graph in graphs for node in graph.node]
        self._types = {
            v.name: v.type.tensor_type for g in graphs for v in (*g.output, *g.value_info, *g.input)
        }
        self._producers = {output: node for node in self.nodes for output in node.output}
        self._users: dict[str, list[Any]] = collections.defaultdict(list)
        for node in self.nodes:
            for tensor in node.input:
                self._users[tensor].append(node)
        self._outputs = {value.name for graph in graphs for value in graph.output}

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor in self._constants:
            return tuple(self._constants[tensor].dims)
        kind = self._types.get(tensor)
        if not kind or not kind.HasField("shape") or not all(d.HasField("dim_value") for d in kind.shape.dim):
            raise UnsupportedError(f"the shape of {tensor!r} can't be inferred")
        return tuple(d.dim_value for d in kind.shape.dim)

    def dtype(self, tensor: str) -> str:
        kind = self._types.get(tensor)
        code = self._constants[tensor].data_type if tensor in self._constants else kind and kind.elem_type
        name = onnx.TensorProto.DataType.Name(code or 0).lower()
        return {"float": "float32", "double": "float64"}.get(name, name)

    def scalar(self, tensor: str) -> float | None:
        node = self._producers.get(tensor)
        value = (
            attributes(node).get("value")
            if node and node.op_type == "Constant"
            else self._constants.get(tensor)
        )
        if value is None or np.prod(value.dims) != 1 or value.external_data:
            return None
        return float(onnx.numpy_helper.to_array(value).item())

    def producer(self, tensor: str, op_type: str) -> Any:
        node = self._producers.get(tensor)
        return node if node and node.op_type == op_type else None

    def users(self, tensor: str) -> list[Any]:
        """None if the graph's caller sees it too, since then nothing can be fused."""
        return [] if tensor in self._outputs else self._users[tensor]


def attributes(node: Any) -> dict[str, Any]:
    values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *[attribute.g] * attribute.HasField("g")):
                yield from _graphs(inner)


def _standardize(node: Any) -> None:
    if node.domain == "com.microsoft" and node.op_type in _STAND_INS:
        node.op_type, kept = _STAND_INS[node.op_type]
        node.domain, node.input[:] = "", node.input[kept]


def _set_input_shapes(
    graph: Any, name: str, batch: int | None, shapes: Mapping[str, Sequence[int]]
) -> int | None:
    """Returns the batch of a model that has a fixed one, which its reshapes may depend on."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {v.name: v.type.tensor_type.shape for v in graph.input if v.name not in weights}
    shapes = {key or next(iter(inputs), ""): shape for key, shape in shapes.items()}
    if unknown := shapes.keys() - inputs.keys():
        raise ArgumentError(
            f"--input-shape names {min(unknown)!r}, but the inputs of {name} are {', '.join(inputs)}"
        )
    leading = [shape.dim[0] for key, shape in inputs.items() if shape.dim and key not in shapes]
    fixed = leading[0].dim_value if leading and leading[0].dim_value > 0 else None
    for key, shape in inputs.items():
        if key in shapes:
            if shape.dim and len(shape.dim) != len(shapes[key]):
                raise ArgumentError(
                    f"--input-shape has {len(shapes[key])} axes, but {key!r} of {name} has {len(shape.dim)}"
                )
            del shape.dim[:], graph.value_info[:]
            for size in shapes[key]:
                shape.dim.add().dim_value = size
            for output in graph.output:
                output.type.tensor_type.ClearField("shape")
        if batch and shape.dim and shape.dim[0].dim_value <= 0:
            shape.dim[0].dim_value = batch
        if symbolic := [axis for axis, d in enumerate(shape.dim) if d.dim_value <= 0]:
            sizes = "x".join(str(d.dim_value) if d.dim_value > 0 else d.dim_param or "?" for d in shape.dim)
            advice = "--batch N" if symbolic == [0] else f"--input-shape {key}=1x3x224x224, with your sizes"
            raise ArgumentError(f"the input {key!r} of {name} has the symbolic shape {sizes}; pass {advice}")
    return fixed
