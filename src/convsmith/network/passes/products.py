"""A product with one constant matrix is a pointwise convolution, whose weights are packed ahead."""

from collections.abc import Callable

from convsmith.graph.convolution import pointwise
from convsmith.graph.matmul import MatMul
from convsmith.graph.quantization import Dequantize, is_weight
from convsmith.graph.structure import Graph, Node, Tensor, one
from convsmith.graph.views import Reshape, Transpose, move_axis, reshape


def multiply_by_convolution(graph: Graph) -> Graph:
    """Transposes and reshapes of quantized weights go to their codes, before and after."""
    return graph.rewritten(_on_codes).rewritten(_as_convolution).rewritten(_on_codes)


def _as_convolution(node: Node, _: Node) -> Tensor | None:
    if not isinstance(node.operation, MatMul) or node.result.dtype != "float32":
        return None
    a, b = node.inputs
    if _is_matrix(b):
        return pointwise(a, reshape(_swapped(b), b.shape[:-3:-1]))
    return _swapped(pointwise(_swapped(b), reshape(a, a.shape[-2:]))) if _is_matrix(a) else None


def _is_matrix(x: Tensor) -> bool:
    return is_weight(x) and all(size == 1 for size in x.shape[:-2])


def _swapped(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def _on_codes(node: Node, _: Node) -> Tensor | None:
    x = node.inputs[0] if isinstance(node.operation, Transpose | Reshape) else None
    if not (x and isinstance(x.operation, Dequantize) and is_weight(x)):
        return None
    move = _same_move(node, x)
    return move and Node(x.operation, list(map(move, x.inputs))).result


def _same_move(node: Node, x: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Returns the node's view for any tensor that broadcasts to x, if it only moves whole axes."""
    if isinstance(node.operation, Transpose):
        return lambda each: one(node.operation, each)
    shape, axes = node.result.shape, [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in axes] != [size for size in shape if size != 1]:
        return None

    def move(each: Tensor) -> Tensor:
        sizes = iter(each.shape[axis] for axis in axes)
        return reshape(each, [1 if size == 1 else next(sizes) for size in shape])

    return move
