"""Convolutions, matrix products and attention."""

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.graph.attention import scaled_dot_product
from convsmith.graph.concat import concat
from convsmith.graph.convolution import convolution
from convsmith.graph.matmul import einsum, matmul
from convsmith.graph.scalars import is_float
from convsmith.graph.structure import Tensor
from convsmith.graph.views import move_axis, reshape

from . import windows
from .call import Call, translates


@translates("Conv", "ConvTranspose")
def _convolution(call: Call) -> Tensor:
    return convolved(call, call[0], call[1], call.given(2))


def convolved(
    call: Call,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    zero_points: tuple[int, tuple[int, ...]] = (0, (0,)),
) -> Tensor:
    if x.rank != w.rank:
        raise ArgumentError(f"its input of shape {x.shape} doesn't fit weights of shape {w.shape}")
    axes, padding = windows.of_convolution(call, x.shape[2:], w.shape[2:])
    is_transposed, groups = call.operator == "ConvTranspose", call.option("group", 1)
    return convolution(
        x, w, bias, axes, groups, is_transposed=is_transposed, padding=padding, zero_points=zero_points
    )


@translates("Gemm")
def _gemm(call: Call) -> Tensor:
    alpha, beta, c = call.option("alpha", 1.0), call.option("beta", 1.0), call.given(2)
    if (call[0].rank, call[1].rank) != (2, 2) or not (is_float(call[0].dtype) or alpha == beta == 1):
        raise UnsupportedError("its factors are not matrices of floats")
    product = matmul(
        *(move_axis(call[i], 0, 1) if call.option(f"trans{name}") else call[i] for i, name in enumerate("AB"))
    )
    product = product if alpha == 1 else product * alpha
    return product if c is None or beta == 0 else product + (c if beta == 1 else c * beta)


@translates("MatMul")
def _matmul(call: Call) -> Tensor:
    return matmul(call[0], call[1])


@translates("Einsum")
def _einsum(call: Call) -> Tensor:
    return einsum(call.option("equation"), call.every_input())


@translates("Attention")
def _attention(call: Call) -> list[Tensor]:
    call.ignores("softmax_precision", "qk_matmul_output_mode")
    q, k, v = (
        _by_head(call.real(i), call.option(f"{name}_num_heads")) for i, name in enumerate(("q", "kv", "kv"))
    )
    past, mask = call.given(4) and call[4].shape[2], call.given(3)
    if past is not None:
        k, v = concat([call[4], k], 2), concat([call[5], v], 2)
    if mask and (mask.shape[-1] != k.shape[2] or mask.dtype not in ("bool", "float32")):
        raise UnsupportedError("its mask is shorter than its keys, or holds integers")
    offset = (past or 0) if call.option("is_causal") else None
    y = scaled_dot_product(q, k, v, mask, call.option("scale"), offset, call.option("softcap", 0))
    batch, heads, length, depth = y.shape
    return [y if call[0].rank == 4 else reshape(move_axis(y, 1, 2), (batch, length, heads * depth)), k, v]


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x if x.rank == 4 else move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)
