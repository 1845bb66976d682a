"""Which of a phase's loops the runtime may cut, and how much work they hold.

A loop with the TASK hint need not be directly inside the one before. What stands beside it sets a run of
tasks up, as by copying their input. Each thread that takes any of those tasks does that for itself.
"""

from collections.abc import Iterator, Sequence

from tvm import tirx

from convsmith.core import index as ix
from convsmith.core.index import Index

from .. import hints
from ..nest import MOST_EXTENT, Choice, Expression, Let, Load, Loop, Memory, Operation, Statement, Store
from .skipping import stores_in

# Work counts about one for each vector multiply-add.
THREAD_WORK = 2500  # is worth waking a thread for, and so worth cutting finer
MEMORY_WORK, OPERATIONS_A_UNIT = 3, 4
LONGEST_GUESS = 4096  # for a loop whose length comes from a table
ONE = ix.constant(1)


class Tasks:
    def __init__(self, root: Statement, extents: int, scratch: int) -> None:
        """`scratch` is the number of the operand that is a thread's own workspace."""
        self._extents, self._scratch = extents, scratch
        self.spans: dict[Loop, Index] = {}  # the tasks in one turn of each loop that can be cut
        self.count = self._cut(root) if isinstance(root, Loop) and hints.TASK in root.hints else ONE
        self.work = self._work([root])

    def setup_of(self, loop: Loop) -> list[Statement]:
        """Lists the statements that a thread need not repeat for further tasks. It remembers one such run."""
        return self._beside(loop) if loop is next(filter(self._beside, self.spans), None) else []

    def _beside(self, loop: Loop) -> list[Statement]:
        beside = [each for each in loop.body if not any(map(self.spans.__contains__, _task_loops([each])))]
        return beside if len(beside) < len(loop.body) else []

    @property
    def setup(self) -> int:
        """Estimates what it costs to begin a run, counted in tasks."""
        for loop in self.spans:
            inner = [each for each in _task_loops(loop.body) if each in self.spans]
            whole, own = self._work(loop.body), self._work(loop.body, only=inner)
            if inner and not (whole.terms or own.terms or self.spans[loop].terms) and whole != own:
                return round(
                    (whole.constant - own.constant) * self.spans[loop].constant / max(own.constant, 1)
                )
        return 0

    @property
    def in_a_pass(self) -> Index:
        """Counts the tasks that advance together through a loop which is not cut, as through a long sum."""
        for loop in reversed(self.spans):
            around = (each for each in loop.body if isinstance(each, Loop) and each not in self.spans)
            if any(
                each.extent != ONE and not self.spans.keys().isdisjoint(_task_loops(each.body))
                for each in around
            ):
                return self.spans[loop]
        return ONE

    def _cut(self, loop: Loop) -> Index:
        """Returns how many tasks the loop holds."""
        inner, work = list(_task_loops(loop.body)), self._work(loop.body)
        is_worthwhile = bool(work.terms) or work.constant >= 2 * THREAD_WORK
        counts = (
            {self._cut(each) for each in inner}
            if is_worthwhile and self._can_repeat_setup(loop, inner)
            else set()
        )
        assert len(counts) < 2, "loops that share their tasks must have as many"
        self.spans[loop] = next(iter(counts), ONE)
        return ix.product(self._trips(loop, MOST_EXTENT), self.spans[loop])

    def _can_repeat_setup(self, loop: Loop, inner: Sequence[Loop]) -> bool:
        """Whether the setup needs nothing of the tasks, and leaves them only the thread's workspace."""
        of_tasks = {store for each in inner for store in stores_in(each)}
        of_setup = set(stores_in(loop)) - of_tasks if inner else set()
        read, needed = (
            {m for store in each for m in _memories(store.value)} for each in (of_tasks, of_setup)
        )
        left = {store.memory for store in of_setup}
        return needed.isdisjoint(store.memory for store in of_tasks) and all(
            each.operand == self._scratch or (each.operand is None and each not in read) for each in left
        )

    def _trips(self, loop: Loop, most: int = LONGEST_GUESS) -> Index:
        """Returns the most turns that it takes in this call."""
        is_known = loop.extent.depth < self._extents and all(
            atom.kind != "entry" for atom, _ in loop.extent.terms
        )
        return loop.extent if is_known else ix.constant(min(ix.bounds(loop.extent)[1], most))

    def _work(self, nodes: Sequence[Statement], only: Sequence[Loop] | None = None) -> Index:
        """Leaves out fallbacks, which are rare. With `only`, it counts just what lies inside those loops."""
        total = ix.ZERO
        for node in nodes:
            if isinstance(node, Store):
                own = (
                    1
                    + _operations(node.value) // OPERATIONS_A_UNIT
                    + MEMORY_WORK * (node.memory.operand is not None)
                )
                total = total.shifted(own * (only is None))
            elif hints.RARE not in node.hints:
                is_once = node.kind == tirx.ForKind.VECTORIZED or {hints.DOT, hints.TRIPS} & node.hints.keys()
                inside = self._work(node.body, None if node in (only or ()) else only)
                total = total.plus(inside if is_once else ix.product(self._trips(node), inside))
        return total


def _task_loops(nodes: Sequence[Statement]) -> Iterator[Loop]:
    """Yields the outermost ones."""
    for loop in (each for each in nodes if isinstance(each, Loop)):
        yield from [loop] if hints.TASK in loop.hints else _task_loops(loop.body)


def _parts(node: Expression) -> Sequence[Expression]:
    match node:
        case Operation():
            return node.args
        case Choice():
            return node.then, node.otherwise
        case Let():
            return node.value, node.body
    return ()


def _operations(node: Expression) -> int:
    return (isinstance(node, Operation) and node.name != "Cast") + sum(map(_operations, _parts(node)))


def _memories(node: Expression) -> set[Memory]:
    return {node.memory} if isinstance(node, Load) else set().union(*map(_memories, _parts(node)))
