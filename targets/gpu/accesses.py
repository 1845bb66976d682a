"""Which memories a statement touches."""

import functools
from collections.abc import Iterator

from ..nest import Choice, Expression, Let, Load, Loop, Memory, Operation, Statement, Store

GROUP_SCOPES = ("shared", "warp")  # local memory, in OpenCL's words


def loops_in(node: Statement) -> Iterator[Loop]:
    if isinstance(node, Loop):
        yield node
        for child in node.body:
            yield from loops_in(child)


def stores_in(node: Statement) -> list[Store]:
    if isinstance(node, Store):
        return [node]
    return [store for child in node.body for store in stores_in(child)]


def memories_of(node: Statement) -> tuple[set[Memory], set[Memory]]:
    """Those that it reads, and those that it writes."""
    stores = stores_in(node)
    return {memory for store in stores for memory in _read_by(store.value)}, {s.memory for s in stores}


@functools.lru_cache(maxsize=256)
def group_memories(node: Statement) -> tuple[set[Memory], set[Memory]]:
    reads, writes = ({m for m in memories if m.scope in GROUP_SCOPES} for memories in memories_of(node))
    return reads, writes


def _read_by(node: Expression) -> list[Memory]:
    match node:
        case Load():
            return [node.memory]
        case Operation():
            return [memory for arg in node.args for memory in _read_by(arg)]
        case Choice():
            return _read_by(node.then) + _read_by(node.otherwise)
        case Let():
            return _read_by(node.value) + _read_by(node.body)
    return []
