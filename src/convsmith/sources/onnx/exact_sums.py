"""Keeps ONNX Runtime's integer sums exact, for when it is the reference.

Without VNNI it multiplies unsigned with signed bytes in saturating 16 bits. Two unsigned operands it sums
exactly.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

# The places of x's zero point, of the weights, and of their zero point.
_PLACES = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (2, 1, 3)),
}


def with_unsigned_weights(data: bytes) -> bytes | None:
    """Returns the model with 128 added to such weights and their zero points, or None if it has none."""
    if not any(name.encode() in data for name in _PLACES):
        return None
    model, nodes = onnx.load_model_from_string(data), list[onnx.NodeProto]()
    graph = model.graph
    signed = {each.name for each in graph.initializer if each.data_type == TensorProto.INT8}
    signed |= {each.name for each in graph.input if each.type.tensor_type.elem_type == TensorProto.INT8}
    for node in graph.node:
        x_zero, *places = _PLACES.get(node.op_type, (0, 0, 0))
        if (
            places[0]
            and len(node.input) > places[1]
            and node.input[places[0]] in signed
            and node.input[x_zero] not in {"", *signed}
        ):
            for place in places:
                wide, raised, name = (
                    f"convsmith {stage} {len(nodes)}" for stage in ("wide", "raised", "unsigned")
                )
                nodes.append(helper.make_node("Cast", [node.input[place]], [wide], to=TensorProto.INT32))
                nodes.append(helper.make_node("Add", [wide, "convsmith shift"], [raised]))
                nodes.append(helper.make_node("Cast", [raised], [name], to=TensorProto.UINT8))
                node.input[place] = name
        nodes.append(node)
    shift = helper.make_node(
        "Constant", [], ["convsmith shift"], value=onnx.numpy_helper.from_array(np.array(128, "int32"))
    )
    copies = helper.make_graph([shift, *nodes], "", [], []).node
    del graph.node[:]
    graph.node.extend(copies)
    return bytes(model.SerializeToString())
