"""Quantized models: tensors stay in 8 bits between layers, and convolutions sum the codes themselves."""

from dataclasses import replace

import numpy as np

from convsmith.core.elements import BYTE_TYPES
from convsmith.core.errors import UnsupportedError
from convsmith.core.formula import Formula
from convsmith.core.graph import VIEWS, Graph, Node, apply, concat, constant, converted
from convsmith.core.problem import most_terms
from convsmith.core.quant import Quant

_SUM = Formula.of("add", Formula.input(0), Formula.input(1))


def keep_in_8_bits(graph: Graph) -> Graph:
    """Dequantizing moves toward the outputs, and quantizing toward the inputs, until they meet work."""

    def rule(node: Node, old: Node) -> Node | None:
        x = node.inputs[0] if node.inputs else node
        if node.kind == "quantize" and _is_uniform(node):
            return _quantized(x, node, graph.is_private(old.inputs[0]))
        if x.kind != "dequantize" or not _is_uniform(x):
            return _on_floats(node)
        if node.kind == "conv":
            return _on_codes(node, x) or _on_floats(node)
        if node.kind == "concat" and all(each.kind == x.kind and _is_alike(each, x) for each in node.inputs):
            return _behind(concat([each.inputs[0] for each in node.inputs], node["axis"]), x)
        only_moves = node.kind in VIEWS or (node.kind == "resample" and len(node.inputs) == 2)
        if only_moves or (node.kind == "pool" and node["how"] == "max" and x["scale"].item() > 0):
            codes = x.inputs[0]
            return _behind(replace(node.changed((codes, *node.inputs[1:])), dtype=codes.dtype), x)
        if node.kind == "pad" and node.inputs[1].kind == "constant" and not node.inputs[1]["value"]:
            padded = node.changed((x.inputs[0], constant(x["zero_point"].reshape(()))))
            return _behind(replace(padded, dtype=x.inputs[0].dtype), x)
        return None

    return graph.rewritten(rule)


def spell_out_quantization(graph: Graph) -> Graph:
    """What is left becomes arithmetic. Each user dequantizes for itself, so that it reads the 8 bits."""

    def real(node: Node) -> Node:
        if node.kind != "dequantize":
            return node
        zero_point = node["zero_point"].astype("float32")
        codes = node.inputs[0] - zero_point if zero_point.any() else node.inputs[0]
        return codes * node["scale"]

    def rule(node: Node, old: Node) -> Node | None:
        node = node.changed([real(each) for each in node.inputs]) if node.inputs else node
        if node.kind != "quantize":
            return node
        limits, zero_point = np.iinfo(node.dtype), node["zero_point"].astype("float32")
        steps = node.inputs[0] if np.all(node["scale"] == 1) else node.inputs[0] / node["scale"]
        steps = apply("at_most", steps, limits.max - zero_point)
        steps = apply("round", apply("at_least", steps, limits.min - zero_point))
        return converted(steps + zero_point if zero_point.any() else steps, node.dtype)

    whole = graph.rewritten(rule)
    return Graph(whole.inputs, {name: real(node) for name, node in whole.outputs.items()})


def _quantized(x: Node, quantizer: Node, is_private: bool) -> Node:
    if x.kind == "dequantize" and _is_alike(x, quantizer):
        return x.inputs[0]
    if x.kind == "concat" and is_private:
        return concat([_quantized(part, quantizer, False) for part in x.inputs], x["axis"])
    if x.kind in ("reshape", "transpose") and is_private:
        return replace(x.changed([_quantized(x.inputs[0], quantizer, False)]), dtype=quantizer.dtype)
    if x.operator == "add" and is_private and x["formula"] == _SUM and all(map(_is_plain_code, x.inputs)):
        return _quantized_sum(x, quantizer)
    return _behind(x, quantizer)


def _quantized_sum(x: Node, quantizer: Node) -> Node:
    """With all scales and zero points folded, it takes two multiply-adds and no division."""
    factors = [each["scale"].item() / quantizer["scale"].item() for each in x.inputs]
    offset = -sum(each["zero_point"].item() * factor for each, factor in zip(x.inputs, factors, strict=True))
    first, second = (
        each.inputs[0] * np.array(f, "float32") for each, f in zip(x.inputs, factors, strict=True)
    )
    steps = first + (second + np.array(offset, "float32"))
    return _behind(steps, quantizer.changed([steps], scale=np.ones((), "float32")))


def _is_plain_code(node: Node) -> bool:
    return node.kind == "dequantize" and _is_uniform(node) and node.inputs[0].dtype in BYTE_TYPES


def _behind(x: Node, converter: Node) -> Node:
    parameters = {name: converter[name].reshape(()) for name in ("scale", "zero_point")}
    return converter.changed([x], x.shape, **parameters)


def _on_codes(conv: Node, x: Node) -> Node | None:
    """The exact sum of the codes, and then its scale."""
    problem, codes = conv["problem"], conv["weights"].attributes.get("codes")
    if not codes or not {codes[0].dtype.name, x.inputs[0].dtype} <= {*BYTE_TYPES}:
        return None
    w, w_scale, w_zero_point = codes
    is_by_output = all(each.size in (1, each.shape[:1] and len(each)) for each in (w_scale, w_zero_point))
    if problem.direction != "forward" or not is_by_output or w[0].size > most_terms():
        return None
    by_channel = (-1, *[1] * (conv.rank - 2))
    scale, bias = (x["scale"].ravel() * w_scale.ravel()).reshape(by_channel), conv["bias"]
    whole, bias_scale, bias_zero = bias.attributes.get("codes", (None, 0, 0))
    is_whole = (
        whole is not None
        and np.allclose(np.ravel(bias_scale), scale.ravel(), 1e-6, 0)
        and not np.any(bias_zero)
    )
    quant = Quant(x_zero_point=x["zero_point"].item(), w_zero_point=w_zero_point.ravel())
    sums = conv.changed(
        x.inputs,
        problem=problem._with(types=(x.inputs[0].dtype, w.dtype.name, "int32")),
        weights=constant(w),
        bias=constant(whole.astype("int32") if is_whole else np.zeros(bias.shape, "int32")),
        quant=quant,
    )
    sums.dtype = "int32"
    if conv.dtype == "int32":
        return sums
    return (
        sums * scale
        if is_whole or not bias["value"].any()
        else sums * scale + bias["value"].reshape(by_channel)
    )


def _on_floats(node: Node) -> Node | None:
    if node.kind == "conv" and node.dtype == "int32":
        raise UnsupportedError(
            f"{node.origins[0][1]!r} sums more than {most_terms()} products, which could overflow"
        )
    return None


def _is_uniform(converter: Node) -> bool:
    return bool(converter["scale"].size == converter["zero_point"].size == 1)


def _is_alike(a: Node, b: Node) -> bool:
    same = (
        a[key].size == b[key].size == 1 and a[key].item() == b[key].item() for key in ("scale", "zero_point")
    )
    return all(same) and a["zero_point"].dtype == b["zero_point"].dtype
