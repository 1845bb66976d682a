"""Quantized models: tensors stay in 8 bits between layers, and convolutions sum the codes themselves."""

from dataclasses import replace

import numpy as np

from convsmith.core.elements import BYTE_TYPES
from convsmith.core.formula import Formula
from convsmith.core.problem import most_terms
from convsmith.core.sizes import is_dynamic
from convsmith.graph.concat import Concat, concat
from convsmith.graph.convolution import Conv
from convsmith.graph.elementwise import Map, cast
from convsmith.graph.matmul import MatMul, product_of_codes
from convsmith.graph.pad import Pad
from convsmith.graph.quantization import Dequantize, Quantize, is_weight
from convsmith.graph.structure import Graph, Node, Tensor, constant, credited, one
from convsmith.graph.views import Reshape, Transpose, along, reshape

_SUM = Map(Formula.of("add", Formula.input(0), Formula.input(1)))


def keep_in_8_bits(graph: Graph) -> Graph:
    """Dequantizing moves toward the outputs, and quantizing toward the inputs, until they meet work."""

    def rule(node: Node, old: Node) -> Tensor | None:
        operation, x = node.operation, node.inputs[0] if node.inputs else node.result
        if _is_uniform(node.result, Quantize):
            return _quantized(x, node.result, graph.is_private(old.inputs[0]), _passing_term(graph, old))
        if not node.inputs or not _is_uniform(x, Dequantize):
            return None
        if isinstance(operation, Conv):
            return _on_codes(node, x)
        if isinstance(operation, MatMul):
            return _product_on_codes(*node.inputs)
        if isinstance(operation, Concat) and all(
            _is_uniform(each, Dequantize) and _is_alike(each, x) for each in node.inputs
        ):
            return _behind(concat([each.inputs[0] for each in node.inputs], operation.axis), x)
        if operation.only_moves and x.inputs[1].value.item() > 0:
            return _behind(one(operation, x.inputs[0], *node.inputs[1:]), x)
        if isinstance(operation, Pad) and node.inputs[1].is_known and not node.inputs[1].value:
            return _behind(one(operation, x.inputs[0], reshape(x.inputs[2], ())), x)
        return None

    return graph.rewritten(rule)


def dequantize_in_each_user(graph: Graph) -> Graph:
    """Repeats a dequantization in each user, so that the real numbers are never stored."""

    def real(x: Tensor) -> Tensor:
        return (
            credited(x.operation.decomposed(*x.inputs), x.node.origins)
            if isinstance(x.operation, Dequantize)
            else x
        )

    return graph.rewritten(lambda node, _: node.on([real(each) for each in node.inputs]))


def _passing_term(graph: Graph, quantizer: Node) -> int | None:
    """Finds the last term of a quantized sum whose codes nothing else uses, so that they need not be made."""
    terms = quantizer.inputs[0].inputs if quantizer.inputs[0].operation == _SUM else ()
    passing = [_is_plain_code(x) and graph.is_private(x) and graph.is_private(x.inputs[0]) for x in terms]
    return max((place for place, each in enumerate(passing) if each), default=None)


def _quantized(x: Tensor, quantizer: Tensor, is_private: bool, passing: int | None = None) -> Tensor:
    if _is_uniform(x, Dequantize) and _is_alike(x, quantizer):
        return x.inputs[0]
    if isinstance(x.operation, Concat) and is_private:
        return concat([_quantized(part, quantizer, False) for part in x.inputs], x.operation.axis)
    if isinstance(x.operation, Reshape | Transpose) and is_private:
        return one(x.operation, _quantized(x.inputs[0], quantizer, False))
    if x.operation == _SUM and is_private and all(map(_is_plain_code, x.inputs)):
        return _quantized_sum(x, quantizer, passing)
    return _behind(x, quantizer)


def _quantized_sum(x: Tensor, quantizer: Tensor, passing: int | None) -> Tensor:
    """Folds a quantized sum's scales and zero points, which leaves two multiply-adds."""
    terms, offset = [], 0.0
    for place, (codes, scale, zero_point) in enumerate(each.inputs for each in x.inputs):
        factor, steps, zero = scale.value.item() / quantizer.inputs[1].value.item(), cast(codes, "float32"), 0
        if place == passing and _is_uniform(codes, Quantize):
            steps, zero = (
                credited(Quantize.steps(*codes.inputs), codes.node.origins),
                codes.inputs[2].value.item(),
            )
        terms.append(steps * np.array(factor, "float32"))
        offset += (zero - zero_point.value.item()) * factor
    steps = credited(terms[0] + (terms[1] + np.array(offset, "float32")), x.node.origins)
    return _behind(steps, quantizer, constant(1, "float32"))


def _is_plain_code(x: Tensor) -> bool:
    return _is_uniform(x, Dequantize) and x.inputs[0].dtype in BYTE_TYPES


def _behind(x: Tensor, converter: Tensor, scale: Tensor | None = None) -> Tensor:
    """Converts x as the other tensor was converted."""
    parameters = (reshape(each, [1] * x.rank) for each in (scale or converter.inputs[1], converter.inputs[2]))
    return Node(converter.operation, [x, *parameters], converter.node.origins).result


def _on_codes(node: Node, x: Tensor) -> Tensor | None:
    """Returns the exact sum of the codes, times its scale."""
    (_, w, bias), conv = node.inputs, node.operation
    assert isinstance(conv, Conv)
    if not (isinstance(w.operation, Dequantize) and is_weight(w)) or conv.is_transposed:
        return None
    (codes, w_scale, w_zero_point), (x_codes, x_scale, x_zero_point) = w.inputs, x.inputs
    is_by_output = all(each.size == each.shape[0] for each in (w_scale, w_zero_point))
    terms = w.size // w.shape[0]
    if not ({codes.dtype, x_codes.dtype} <= {*BYTE_TYPES} and is_by_output) or terms > most_terms():
        return None
    scale = x_scale.value.ravel() * w_scale.value.ravel()
    whole = _whole_bias(bias, scale, terms)
    on_codes = replace(
        conv,
        problem=conv.problem._with(types=(x_codes.dtype, codes.dtype, "int32")),
        x_zero_point=x_zero_point.value.item(),
        w_zero_points=tuple(w_zero_point.value.ravel().tolist()),
    )
    sums = Node(
        on_codes, [x_codes, codes, whole or constant(np.zeros(bias.shape, "int32"))], node.origins
    ).result
    real = cast(sums, "float32") * along(constant(scale), 1, x.rank)
    return real if whole or (bias.is_known and not bias.value.any()) else real + along(bias, 1, x.rank)


def _product_on_codes(a: Tensor, b: Tensor) -> Tensor | None:
    if not (_is_plain_code(a) and _is_plain_code(b)) or is_dynamic(a.shape[-1]) or a.shape[-1] > most_terms():
        return None
    (a, a_scale, a_zero), (b, b_scale, b_zero) = a.inputs, b.inputs
    return cast(product_of_codes(a, a_zero, b, b_zero), "float32") * (a_scale * b_scale)


def _whole_bias(bias: Tensor, scale: np.ndarray, terms: int) -> Tensor | None:
    """Returns the bias in units of the sum, if the model has it so and no sum can carry it past 32 bits."""
    if not (isinstance(bias.operation, Dequantize) and is_weight(bias)):
        return None
    codes, own_scale, zero_point = (each.value for each in bias.inputs)
    fits = np.abs(codes.astype("int64")).max() + terms * 255 * 255 < 2**31
    return (
        constant(codes, "int32")
        if fits and np.allclose(own_scale, scale, 1e-6, 0) and not zero_point.any()
        else None
    )


def _is_uniform(x: Tensor, kind: type) -> bool:
    """Whether it is converted that way, with one constant scale and zero point."""
    return isinstance(x.operation, kind) and all(each.is_known and each.size == 1 for each in x.inputs[1:])


def _is_alike(a: Tensor, b: Tensor) -> bool:
    pairs = zip(a.inputs[1:], b.inputs[1:], strict=True)
    return all(own.dtype == other.dtype and own.value.item() == other.value.item() for own, other in pairs)
