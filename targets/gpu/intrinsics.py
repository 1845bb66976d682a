"""CUDA's instructions that replace whole loops: dp4a, tensor cores and asynchronous copies."""

import numpy as np

from convsmith.core import index as ix

from ..nest import Choice, Constant, Expression, Load, Loop, Operation, Store
from .cuda import WIDEST_ACCESS
from .dialect import is_aligned
from .expressions import is_padded_load
from .scope import NEVER, Scope
from .writer import Writer

FRAGMENT = 16


def dot_product(out: Writer, loop: Loop, scope: Scope) -> None:
    """`loop` adds up four products of unsigned and signed bytes."""
    _, store = _perfect_nest(loop)
    scope, words = scope.at(loop.depth, ix.ZERO), {}
    for factor in _factors(store.value):
        kind = "unsigned" if factor.dtype == "uint8" else "int"
        place = out.element(factor.memory, scope.offset(factor.memory, factor.offset))
        words[kind] = out.loaded(kind, f"*(const {kind} *)&{place}")
    sums = out.element(store.memory, scope.offset(store.memory, store.offset))
    out.line(f"{sums} = dot4({words['unsigned']}, {words['int']}, {sums});")


def fragment_operation(out: Writer, loop: Loop, scope: Scope) -> None:
    """`loop` and those inside it run over a fragment's rows, its columns and, in a product, its depth."""
    (row, column, *depth), store = _perfect_nest(loop)
    corner = scope
    for each in (row, column, *depth):
        corner = corner.at(each, ix.ZERO)

    def accumulator(access: Load | Store) -> str:
        return out.element(
            access.memory, ix.quotient(corner.offset(access.memory, access.offset), FRAGMENT**2)
        )

    def matrix(access: Load | Store, down: int, across: int) -> tuple[str, str]:
        """Its address and leading dimension, and its order."""
        start = corner.offset(access.memory, access.offset)
        steps = [
            corner.at(axis, ix.constant(1)).offset(access.memory, access.offset).plus(start, -1).constant
            for axis in (down, across)
        ]
        assert min(steps) == 1 and is_aligned(start, 32 // np.dtype(access.memory.dtype).itemsize)
        order = "row_major" if steps[1] == 1 else "col_major"
        return f"&{out.element(access.memory, start)}, {max(steps)}", order

    def operand(role: str, place: str, order: str) -> str:
        kind = f"wmma::fragment<wmma::{role}, 16, 16, 16, __half, wmma::{order}>"
        return out.fragment(place, lambda name: f"{kind} {name}; wmma::load_matrix_sync({name}, {place});")

    if isinstance(store.value, Constant):
        out.line(f"wmma::fill_fragment({accumulator(store)}, 0.0f);")
    elif isinstance(store.value, Load):
        place, order = matrix(store, row, column)
        address, _, leading = place.rpartition(", ")
        out.line(
            f"wmma::store_matrix_sync({address}, {accumulator(store.value)}, {leading}, wmma::mem_{order});"
        )
    else:
        left, right = _factors(store.value)
        a, b = (
            operand("matrix_a", *matrix(left, row, *depth)),
            operand("matrix_b", *matrix(right, depth[0], column)),
        )
        out.line(f"wmma::mma_sync({accumulator(store)}, {a}, {b}, {accumulator(store)});")


def asynchronous_copy(out: Writer, store: Store, scope: Scope) -> tuple[str, str] | None:
    """A cp.async for a store that only moves aligned bytes, and the condition that they aren't padding."""
    source, inside = store.value, scope.open_tests(())
    if isinstance(source, Choice) and is_padded_load(source):
        inside = scope.open_tests(source.tests)
        source = source.then
    size = scope.lanes * np.dtype(store.memory.dtype).itemsize
    if not isinstance(source, Load) or inside in (None, NEVER) or not 4 <= size <= WIDEST_ACCESS:
        return None
    places = []
    for access in (store, source):
        offset = scope.offset(access.memory, access.offset)
        first = offset if scope.lanes == 1 else scope.first_of_neighbours(offset)
        if first is None or not is_aligned(first, scope.lanes):
            return None
        places.append(out.element(access.memory, first))
    return f"__pipeline_memcpy_async(&{places[0]}, &{places[1]}, {size});", out.condition(inside or ())


def _perfect_nest(loop: Loop) -> tuple[list[int], Store]:
    (inner,) = loop.body
    depths, store = _perfect_nest(inner) if isinstance(inner, Loop) else ([], inner)
    assert not store.tests
    return [loop.depth, *depths], store


def _factors(update: Expression) -> tuple[Load, Load]:
    match update:
        case Operation(
            args=(_, Operation(args=(Operation(args=(Load() as a,)), Operation(args=(Load() as b,)))))
        ):
            return a, b
    raise NotImplementedError("expected a sum of products of widened operands")
