"""A model as a `Graph`. Operators that we don't translate become foreign nodes, for TVM to define."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convsmith.core import graph
from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.graph import Graph, Node
from convsmith.core.sizes import MOST, NeedsNumberError, is_open, require

from . import arithmetic, products, resize, shapes, statistics  # noqa: F401 (they register translations)
from .call import TRANSLATIONS, Call
from .integers import worked_out
from .model import Model, attributes, constant_of, dtype_of, label, shape_of

OLDEST_OPSET = 7  # before it, broadcasting had other rules
TYPES = (
    *(f"float{bits}" for bits in (16, 32, 64)),
    "bool",
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
)
_UNMIXED = ("LRN", "GridSample", "LpPool", "GlobalLpPool", "Conv", "ConvTranspose", "MatMul", "MaxPool")


def translate(model: Model) -> tuple[Graph, list[str]]:
    """Also why each node that can't run doesn't. Behind one of those, the graph is of no use."""
    if missing := [path for path in model.external_files() if not path.is_file()]:
        raise ArgumentError(f"{model.name} keeps its weights in {missing[0]}, which is missing")
    if model.opset < OLDEST_OPSET:
        raise UnsupportedError(f"{model.name} has opset {model.opset}; expected {OLDEST_OPSET} or later")
    reader = _Reader(model)
    for node in model.graph:
        reader.read(node)
    outputs = {value.name: reader.output_for(value) for value in model.graph.outputs}
    known = {name: node for name, node in outputs.items() if node}
    reader.refusals += [
        f"the output {name!r} (it holds sizes)" for name, n in known.items() if n.dtype == "object"
    ]
    return Graph(
        reader.inputs, known | {f"\0{i}": node for i, node in enumerate(reader.cut_off)}
    ), reader.refusals


class _Reader:
    def __init__(self, model: Model) -> None:
        self._model, self.refusals, self.cut_off = model, list[str](), list[Node]()
        self._nodes: dict[Any, Node | None] = {}
        try:
            self.inputs = tuple(
                _typed(_stand_in(value, model.open_shapes.get(value))) for value in model.inputs
            )
        except UnsupportedError as error:
            raise UnsupportedError(f"an input of {model.name} can't be taken: {error}") from error
        widened = (graph.converted(each, _inside(each.dtype)) for each in self.inputs)
        self._nodes.update(zip(model.inputs, widened, strict=True))

    def output_for(self, value: Any) -> Node | None:
        node = self.node_for(value)
        return graph.converted(node, "float16") if node and dtype_of(value) == "float16" else node

    def node_for(self, value: Any) -> Node | None:
        """None behind a node that can't run and whose result has no known shape."""
        if value not in self._nodes:
            try:
                array = constant_of(value)
            except (OSError, ValueError) as error:
                raise ArgumentError(
                    f"the weights {value.name!r} of {self._model.name} are cut or damaged"
                ) from error
            if array is None:
                raise ArgumentError(
                    f"{self._model.name} uses the tensor {value.name!r}, which nothing defines"
                )
            self._nodes[value] = graph.constant(
                array.astype("float32") if array.dtype == "float16" else array
            )
        return self._nodes[value]

    def read(self, node: Any) -> None:
        if node.op_type == "Constant":
            return
        if node.op_type == "Cast" and attributes(node).get("to") == ir.DataType.FLOAT16:
            node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
        given = [None if value is None else self.node_for(value) for value in node.inputs]
        wanted = [i for i, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()]
        self._nodes.update(dict.fromkeys(node.outputs))
        title = f"{node.domain} {node.op_type} {label(node)!r}".strip()
        try:
            if node.domain or any(each.type.name.startswith("GRAPH") for each in node.attributes.values()):
                raise UnsupportedError(
                    "it is not a standard operator" if node.domain else "it is control flow"
                )
            if all(each or value is None for each, value in zip(given, node.inputs, strict=True)):
                with self._model.unknowns.asked_by(title):
                    results = self._results(node, given, wanted)
                for i, result in zip(wanted, results, strict=True):
                    self._nodes[node.outputs[i]] = graph.credited(result, ((node.op_type, label(node)),))
        except UnsupportedError as error:
            self.refusals.append(f"{title} ({error})")
            self.cut_off += [each for each in given if each]
            self._stand_in_for(node.outputs)
        except (ValueError, KeyError, IndexError, TypeError, ZeroDivisionError) as error:
            raise ArgumentError(f"{self._model.name}: {title} is not valid: {error}") from error

    def _stand_in_for(self, values: Sequence[Any]) -> None:
        """So that the nodes behind a refused one are examined too."""
        for value in values:
            if value.shape is not None and value.shape.is_static():
                self._nodes[value] = graph.converted(_stand_in(value), _inside(dtype_of(value)))

    def _results(self, node: Any, given: list[Node | None], wanted: list[int]) -> list[Node]:
        call = Call(node.op_type, given, attributes(node), len(node.outputs), self._model.opset)
        try:
            known = worked_out(call) if self._model.open_shapes else None
            if not known and node.op_type not in TRANSLATIONS:
                raise UnsupportedError("")
            made = known or TRANSLATIONS[node.op_type](call)
            results = [made] if isinstance(made, Node) else made
            if max(wanted, default=0) >= len(results):
                raise UnsupportedError("")
        except UnsupportedError:
            return [_typed(self._foreign(node, call, i)) for i in wanted]
        return [_typed(results[i]) for i in wanted]

    def _foreign(self, node: Any, call: Call, result: int) -> Node:
        """It carries a model of just this node, with neutral names, so that equal ones share their code."""
        if any(each and (each.dtype == "object" or is_open(*each.shape)) for each in call.inputs):
            raise NeedsNumberError
        names = ["" if each is None else f"x{i}" for i, each in enumerate(call.inputs)]
        present = {name: each for name, each in zip(names, call.inputs, strict=True) if each}
        variable = {name: _typed(each) for name, each in present.items() if each.kind != "constant"}
        shape, dtype, helper = (
            shape_of(node.outputs[result]),
            _inside(dtype_of(node.outputs[result])),
            onnx.helper,
        )
        if dtype not in TYPES:
            raise UnsupportedError(f"its result is {dtype}")
        only = helper.make_node(node.op_type, names, [f"y{i}" for i in range(len(node.outputs))])
        only.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        alone = helper.make_graph(
            [only],
            "foreign",
            [_described(name, each.dtype, each.shape) for name, each in variable.items()],
            [_described(f"y{result}", dtype, shape)],
            [
                onnx.numpy_helper.from_array(c["value"], name)
                for name, c in present.items()
                if name not in variable
            ],
        )
        model = helper.make_model_gen_version(alone, opset_imports=[helper.make_opsetid("", call.opset)])
        notes = {"model": model, "keeps_images_apart": _keeps_images_apart(call, shape)}
        return Node("foreign", tuple(variable.values()), shape, dtype, notes)


def _keeps_images_apart(call: Call, shape: tuple[int, ...]) -> bool:
    """Whether it is known to treat the indices of the first axis alike, and each by itself."""
    variable = [each for each in call.inputs if each and each.kind != "constant"]
    if not shape or any(each.rank < 2 or each.shape[0] != shape[0] for each in variable):
        return False
    if call.operator in _UNMIXED:
        return variable == [call[0]] or (call.operator in ("GridSample", "MatMul") and call[1].rank > 2)
    schema = onnx.defs.get_schema(call.operator, call.opset)
    if "axis" in schema.attributes and len(variable) == 1:
        return bool(call.options.get("axis", schema.attributes["axis"].default_value.i) % variable[0].rank)
    constants = [each for each in call.inputs if each and each.kind == "constant"]
    is_elementwise = (
        "element-wise" in schema.doc or "elementwise" in schema.doc or call.operator in ("Cast", "Where")
    )
    return is_elementwise and all(each.rank < len(shape) or each.shape[0] == 1 for each in constants)


def _inside(dtype: str) -> str:
    """float16 is converted where it enters and leaves, and so rounded only once."""
    return "float32" if dtype == "float16" else dtype


def _stand_in(value: Any, shape: tuple[Any, ...] | None = None) -> Node:
    return Node("input", (), shape or shape_of(value), dtype_of(value), {"name": value.name})


def _typed(node: Node) -> Node:
    if node.kind == "constant":
        return node
    if node.dtype == "object":
        raise NeedsNumberError
    if node.dtype not in TYPES:
        raise UnsupportedError(f"a tensor is {node.dtype}")
    is_filled = all(require(size - 1, "would have no output; the input is too small") for size in node.shape)
    if not (is_filled and require(MOST - 1 - node.size, "would have 2^31 elements or more")):
        raise UnsupportedError(f"a tensor is of shape {node.shape}; expected 1 to 2^31 - 1 elements")
    return node


def _described(name: str, dtype: str, shape: Sequence[int]) -> Any:
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )
