"""Nodes that ONNX Runtime runs for us: their results' types, and the small models that hold them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from convsmith.core.errors import Error
from convsmith.core.sizes import typical_shape
from convsmith.graph.control import OPAQUE, Framework
from convsmith.graph.structure import LARGEST_FOLDED, Node, Tensor
from convsmith.runtime import onnx_sessions

from .model import Model, nodes_inside
from .types import plain_dtype, stated_shape, stated_type, tensor_type

RANDOM = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
    "Dropout",
)
MISINFERRED = (
    "AveragePool",
    "MaxPool",
    "LpPool",
    "ConvTranspose",
    "Resize",
)  # ONNX Runtime may give other sizes
LARGEST_READ = 1 << 12  # elements of a constant that ONNX's inference may need to read
LARGEST_TRIED = 1 << 24
OLDEST_IR_VERSION = 4  # before it, initializers had to be inputs too


class Payload(NamedTuple):
    node: Any
    values: Sequence[Any]  # what it reads, its bodies included
    types: Sequence[Any]  # a `TypeProto` for each of those


class OnnxRuntime(Framework):
    name: ClassVar[str] = "onnxruntime"

    def __init__(self, model: Model) -> None:
        self._opsets = [
            helper.make_opsetid(domain, number) for domain, number in model.ir.opset_imports.items()
        ]

    def joined(self, nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bytes:
        parts = [(node.operation.payload, node.inputs, node.results) for node in nodes]  # type: ignore[attr-defined]
        return bytes(self._model(parts, inputs, outputs).SerializeToString())

    def result_types(self, payload: Payload, inputs: Sequence[Tensor]) -> list[Any]:
        """Returns a `TypeProto` for each named output, which may leave much unsaid."""
        is_standard = not any(each.domain for each in (payload.node, *nodes_inside(payload.node)))
        variables = [x for x in inputs if not x.is_known or (is_standard and x.size > LARGEST_READ)]
        model = self._alone(payload, inputs, variables)
        if is_standard:
            types = [each.type for each in onnx.shape_inference.infer_shapes(model).graph.output]
            for size in (
                n
                for each in types
                for n in each.tensor_type.shape.dim[2:]
                if payload.node.op_type in MISINFERRED
            ):
                size.Clear()
            return self._with_ranks(types, payload, inputs)
        outputs = onnx_sessions.session(model.SerializeToString(), 1).get_outputs()
        return self._with_ranks(list(map(_type_of, outputs)), payload, inputs)

    def _with_ranks(self, types: list[Any], payload: Payload, inputs: Sequence[Tensor]) -> list[Any]:
        """Where inference gives no rank, a trial run does.

        Like all inferred shapes, it is checked at the call.
        """
        is_needed = any(plain_dtype(each) and stated_shape(each) is None for each in types)
        results = self._run(payload, inputs) if is_needed and not nodes_inside(payload.node) else None
        for place, result in enumerate(results or ()):
            if (dtype := plain_dtype(types[place])) and stated_shape(types[place]) is None:
                like = (x.shape for x in inputs[:1] if x.type.typical_shape == result.shape)
                types[place] = tensor_type(dtype, next(like, [None] * result.ndim))
        return types

    def folded(
        self, payload: Payload, inputs: Sequence[Tensor], types: Sequence[Any]
    ) -> list[np.ndarray] | None:
        """Returns the results, if they are the same at every call and not too large to store."""
        room = max(sum(each.type.typical_size for each in inputs), LARGEST_FOLDED)
        sizes = (math.prod(n for n in stated_shape(each) or () if isinstance(n, int)) for each in types)
        if not all(each.is_known for each in inputs) or is_random(payload.node) or max(sizes) > room:
            return None
        results = self._run(payload, inputs)
        is_plain = results and all(
            isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in results
        )
        return results if is_plain else None

    def takes(self, payload: Payload, inputs: Sequence[Tensor]) -> bool:
        """Whether it runs the node, at the typical sizes."""
        return self._run(payload, inputs) is not None

    def _run(self, payload: Payload, inputs: Sequence[Tensor]) -> list[Any] | None:
        """Tries the node on zeros. Returns None if that fails, or would take much memory."""
        variables = [each for each in dict.fromkeys(inputs) if not each.is_known]
        if any(x.dtype.startswith(OPAQUE) or x.type.typical_size > LARGEST_TRIED for x in variables):
            return None
        try:
            run = onnx_sessions.runner(self._alone(payload, inputs, variables).SerializeToString(), 1)
            return run([np.zeros(typical_shape(each.shape), each.dtype) for each in variables])
        except Error:
            return None

    def _alone(self, payload: Payload, inputs: Sequence[Tensor], variables: Sequence[Tensor]) -> Any:
        results = named_outputs(payload.node)
        return self._model([(payload, inputs, results)], list(dict.fromkeys(variables)), results)

    def _model(
        self,
        parts: Sequence[tuple[Payload, Sequence[Any], Sequence[Any]]],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> Any:
        """Each part is a node with its inputs and results. Those get new names."""
        graph, names, types = onnx.GraphProto(name="external"), dict[Any, str](), dict[Any, Any]()

        def name_of(tensor: Any) -> str:
            return names.setdefault(tensor, f"convsmith value {len(names)}")

        for (node, values, kinds), given, results in parts:
            for tensor in dict.fromkeys(given):
                if tensor not in names and tensor not in inputs and tensor.is_known:
                    graph.initializer.append(onnx.numpy_helper.from_array(tensor.value, name_of(tensor)))
            renamed = {value.name: name_of(tensor) for value, tensor in zip(values, given, strict=True)}
            renamed |= zip((each.name for each in named_outputs(node)), map(name_of, results), strict=True)
            proto, types = ir.serde.serialize_node(node), types | dict(zip(given, kinds, strict=True))
            _rename(proto, renamed)
            proto.name = f"{node.name} ({len(graph.node)})"
            graph.node.append(proto)
        graph.input.extend(helper.make_value_info(names[each], types[each]) for each in inputs)
        graph.output.extend(helper.make_empty_tensor_value_info(names[each]) for each in outputs)
        version = max(helper.find_min_ir_version_for(self._opsets, ignore_unknown=True), OLDEST_IR_VERSION)
        return helper.make_model(graph, opset_imports=self._opsets, ir_version=version)


def named_outputs(node: Any) -> list[Any]:
    return [each for each in node.outputs if each.name]


def is_random(node: Any) -> bool:
    return any(each.op_type in RANDOM for each in (node, *nodes_inside(node)))


def stated_types(node: Any) -> list[Any]:
    return [stated_type(each) for each in named_outputs(node)]


def _rename(node: Any, names: Mapping[str, str]) -> None:
    node.input[:], node.output[:] = (
        [names.get(name, name) for name in side] for side in (node.input, node.output)
    )
    for inner in (inner for each in node.attribute for inner in each.g.node):
        _rename(inner, names)


def _type_of(output: Any) -> Any:
    """ONNX Runtime spells a type as text, and gives a scalar and a tensor of unknown rank the same shape."""
    kind = onnx.parser.parse_graph(f"g ({_as_onnx_text(output.type)} x) => () {{}}").input[0].type
    if kind.HasField("tensor_type") and output.shape:
        return helper.make_tensor_type_proto(kind.tensor_type.elem_type, output.shape)
    return kind


def _as_onnx_text(kind: str) -> str:
    head, tensor, rest = kind.partition("tensor(")
    return head + rest.replace(")", "[]", 1) if tensor else kind
