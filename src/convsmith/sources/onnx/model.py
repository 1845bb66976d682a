"""Parses an ONNX model, loads its external weights and inlines its functions."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import Message
from onnx_ir.passes import common as passes

from convsmith.core.errors import ArgumentError

from .extensions import standardize


class Model:
    """`path` is its file's, or any name in the folder that holds its external weights."""

    def __init__(self, data: bytes, name: str, path: Path) -> None:
        self.name, self._path = name, path
        self.files, self.missing_files = set[Path](), set[Path]()
        try:
            proto = onnx.load_model_from_string(data)
            if not proto.graph.output or not proto.opset_import:
                raise ValueError("it has no outputs or no opset")
        except Exception as error:  # protobuf and onnx raise errors of many types
            raise ArgumentError(f"{name} is a cut or damaged ONNX model: {cause_of(error)}") from error
        for tensor in _tensors_in(proto) if b"location" in data else ():
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                self._load(tensor)
        try:
            self.ir = _normalized(ir.from_proto(proto))
        except Exception as error:
            raise ArgumentError(f"{name} is not a valid ONNX model: {cause_of(error)}") from error
        self.graph, self.opset = self.ir.graph, int(self.ir.opset_imports[""])

    def _load(self, tensor: Any) -> None:
        """A file may be a link into the folder that the model's own link leads to, as in a hub's cache."""
        entries = {each.key: each.value for each in tensor.external_data}
        path = self._path.parent / entries.get("location", "")
        try:
            folders = self._path.parent.resolve(), self._path.resolve().parent
            if not any(map(path.resolve().is_relative_to, folders)):
                raise ValueError(f"{path} is outside the model's folder")
            if not path.is_file():
                self.missing_files.add(path)
                return
            offset, room = int(entries.get("offset", 0)), path.stat().st_size
            if offset + (length := int(entries.get("length", room - offset))) > room or length < 0:
                raise ValueError(f"{path} is cut or damaged")
            with path.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"can't read the weights {tensor.name!r} of {self.name}: {error}") from error
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        self.files.add(path)


def attributes(node: Any) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def title(node: Any) -> str:
    return f"{node.domain} {node.op_type} {node.name!r}".strip()


def bodies_of(node: Any) -> list[Any]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def nodes_inside(node: Any) -> list[Any]:
    return [inner for body in bodies_of(node) for inner in body.all_nodes()]


def captured_by(node: Any) -> list[Any]:
    """Lists the values from outside that the node's bodies use."""
    inside = nodes_inside(node)
    bodies = [body for each in (node, *inside) for body in bodies_of(each)]
    used = itertools.chain(*(each.inputs for each in inside), *(body.outputs for body in bodies))
    own = {value for each in inside for value in each.outputs}
    own.update(*(body.inputs for body in bodies), *(body.initializers.values() for body in bodies))
    return [value for value in dict.fromkeys(used) if value is not None and value not in own]


def needed_nodes(graph: Any) -> list[Any]:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs, captured_by(node))
            nodes.append(node)
    return nodes[::-1]


def cause_of(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def _tensors_in(message: Any) -> Iterator[Any]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        for each in ([value] if isinstance(value, Message) else value) if field.message_type else ():
            yield from _tensors_in(each)


def _normalized(model: Any) -> Any:
    for node in model.graph.all_nodes():
        node.name = node.name or next((each.name for each in node.outputs), node.op_type)
    for function in model.functions.values():  # as in ONNX Runtime, the model's own opsets hold
        function.opset_imports.update(
            {k: v for k, v in model.opset_imports.items() if k in function.opset_imports}
        )
    for step in (passes.TopologicalSortPass, passes.InlinePass, passes.RemoveInitializersFromInputsPass):
        step()(model)
    standardize(model)
    _name_apart([model.graph, *model.graph.subgraphs()])
    return model


def _name_apart(graphs: Sequence[Any]) -> None:
    """Values from different bodies can meet in one external step, which knows them by name."""
    taken = set[str]()
    for graph in graphs:
        values = (
            *graph.inputs,
            *graph.initializers.values(),
            *(each for node in graph for each in node.outputs),
        )
        for value in dict.fromkeys(values):
            while value.name in taken and value.name:
                value.name += "'"
            taken.add(value.name)
