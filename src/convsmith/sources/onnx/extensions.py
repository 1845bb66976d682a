"""ONNX Runtime's own operators, which its tools write into models, as standard ones."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

DOMAIN = "com.microsoft"
_WRAPPED = ("Add", "Mul", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def standardize(model: Any) -> None:
    for node in list(model.graph.all_nodes()):
        replacement = _Replacement(node)
        if node.domain == DOMAIN and not node.attributes.get_int("channels_last") and replacement.is_made():
            made = replacement.nodes
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], made, node.outputs, made[-1].outputs
            )
    model.opset_imports.setdefault("", 13)


class _Replacement:
    def __init__(self, node: Any) -> None:
        self._node, self.nodes = node, list[Any]()

    def is_made(self) -> bool:
        kind, inputs = self._node.op_type, list(self._node.inputs)
        options = {k: v for k, v in self._node.attributes.items() if k not in ("channels_last", "opset")}
        if kind in ("QuantizeLinear", "DequantizeLinear"):
            self._add(kind, inputs, options)
        elif kind == "FusedConv":
            self._fused_conv(inputs, options)
        elif kind == "QLinearConcat":
            self._add("QuantizeLinear", [self._add("Concat", self._real(inputs[2:]), options), *inputs[:2]])
        elif kind.removeprefix("QLinear") in _WRAPPED:
            given = 6 if kind in ("QLinearAdd", "QLinearMul") else 3
            result = self._add(kind.removeprefix("QLinear"), self._real(inputs[:given]), options)
            self._add("QuantizeLinear", [result, *inputs[given:]])
        elif kind == "QGemm":
            self._gemm(inputs, options)
        return bool(self.nodes)

    def _fused_conv(self, inputs: Sequence[Any], options: dict[str, Any]) -> None:
        activation, numbers = options.pop("activation", None), options.pop("activation_params", None)
        result = self._add("Conv", inputs[:3], options)
        result = self._add("Add", [result, inputs[3]]) if inputs[3:] and inputs[3] is not None else result
        values = list(numbers.value) if numbers else []
        if activation and activation.value == "Clip":
            self._add(
                "Clip", [result, *(self._add("Constant", [], {"value_float": each}) for each in values)]
            )
        elif activation:
            self._add(
                activation.value,
                [result],
                dict(zip(_PARAMETERS.get(activation.value, ()), values, strict=False)),
            )

    def _gemm(self, inputs: list[Any], options: dict[str, Any]) -> None:
        """The bias is in units of the products, alpha included."""
        axis = 0 if self._node.attributes.get_int("transB") else 1
        operands = [*self._real(inputs[:3]), self._add("DequantizeLinear", inputs[3:6], {"axis": axis})]
        if inputs[6:] and inputs[6] is not None:
            scale = self._add("Mul", [inputs[1], inputs[4]])
            operands.append(self._add("DequantizeLinear", [inputs[6], scale], {"axis": -1}))
        result = self._add(
            "Gemm", operands, options | {"beta": self._node.attributes.get_float("alpha", 1.0)}
        )
        if inputs[7:] and inputs[7] is not None:
            self._add("QuantizeLinear", [result, *inputs[7:]])

    def _real(self, triples: Sequence[Any]) -> list[Any]:
        return [self._add("DequantizeLinear", triples[i : i + 3]) for i in range(0, len(triples), 3)]

    def _add(self, kind: str, inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
        is_main = kind not in ("Constant", "DequantizeLinear", "QuantizeLinear")
        name = self._node.name if is_main and not any(n.name == self._node.name for n in self.nodes) else None
        self.nodes.append(ir.node(kind, inputs, options, name=name))
        return self.nodes[-1].outputs[0]
