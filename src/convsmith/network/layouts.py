"""Gives each tensor a view, and so turns a graph into steps.

Images are channels-last. A transpose, slice or broadcast is a view of its input, and so is a reshape where
strides allow. A step writes straight into the network's output, or into its slice of a concatenation, even
through transposes and reshapes. Only where none of that works is there a step that copies.
"""

import itertools

from convsmith.core.formula import COPY
from convsmith.core.graph import VIEWS, Graph, Node, Run, inverse

from .steps import Step, mapping, step_for
from .views import Buffer, View

Order = list[int]


def lay_out(graph: Graph, has_cold_weights: bool) -> list[Step]:
    return _Layout(graph, has_cold_weights).steps


class _Layout:
    def __init__(self, graph: Graph, has_cold_weights: bool) -> None:
        self.steps, self._graph, self._has_cold_weights = list[Step](), graph, has_cold_weights
        ends = [*graph.inputs, *graph.outputs.values()]
        ports = [View.dense(node.shape, node.dtype, port=number) for number, node in enumerate(ends)]
        outputs = list(zip(ends, ports, strict=True))[len(graph.inputs) :]
        self._views = dict(zip(graph.inputs, ports, strict=False))
        self._homes = dict(reversed(outputs))  # where a tensor is due, whether or not it is made there
        self._feeds_windows: set[Node] = set()
        for node in reversed(graph.nodes):
            passes_on = node in self._feeds_windows and node.kind in ("map", "slice", "concat", "resample")
            if passes_on or node.kind in ("conv", "pool"):
                self._feeds_windows.update(each for each in node.inputs if each.rank == node.rank)
        for node in graph.nodes:
            if node.inputs or node.kind == "foreign":
                self._views[node] = self._place(node)
        for node, port in outputs:
            self._copy(self._view(node), port, node)

    def _place(self, node: Node) -> View:
        if node.kind in VIEWS:
            return self._viewed(node, self._view(node.inputs[0]))
        order = self._usual_order(node)
        if node.kind == "concat":
            whole = self._home(node, order)
            for part, place in zip(node.inputs, _parts(node, whole), strict=True):
                self._copy(self._view(part, whole.order), place, node)
            return whole
        result = self._home(node, order)
        if not _can_write(node, result):
            result = View.dense(node.shape, node.dtype, order)
        inputs = [
            self._view(each, result.order if node.kind in ("map", "conv") else None) for each in node.inputs
        ]
        if node.kind == "foreign":
            inputs = [
                v if v.is_row_major else self._copy(v, View.dense(v.shape, v.dtype), node) for v in inputs
            ]
        self.steps.append(step_for(node, inputs, result, self._has_cold_weights))
        return result

    def _viewed(self, node: Node, x: View) -> View:
        if node.kind == "transpose":
            return x.transposed(node["order"])
        if node.kind == "slice":
            return x.sliced(node["axis"], node["kept"])
        if view := x.expanded(node.shape) if node.kind == "expand" else x.reshaped(node.shape):
            return view
        view, before = self._reshaped_home(node)
        self._copy(x, before, node)
        return view

    def _view(self, node: Node, order: Order | None = None) -> View:
        """A constant is laid out for its user."""
        if node.kind == "size":
            return View(Buffer(8, size=node["value"]), node.dtype, (), ())
        return View.holding(node["value"], order) if node.kind == "constant" else self._views[node]

    def _copy(self, source: View, destination: View, node: Node) -> View:
        if source != destination:
            self.steps.append(mapping(COPY, [source], destination, node.origins or (("Identity", ""),)))
        return destination

    def _usual_order(self, node: Node) -> Order:
        if (
            node.rank > 2
            and (node.kind in ("conv", "pool") or node in self._feeds_windows)
            and node.kind != "foreign"
        ):
            return [0, *range(2, node.rank), 1]
        known = [self._views[each] for each in node.inputs if each in self._views and each.rank == node.rank]
        if node.kind in ("foreign", "reshape") or not known:
            return list(range(node.rank))
        return max(known, key=lambda view: sum(map(bool, view.strides))).order

    def _home(self, node: Node, order: Order) -> View:
        return self._homes.setdefault(
            node, self._due(node, order) or View.dense(node.shape, node.dtype, order)
        )

    def _due(self, node: Node, order: Order) -> View | None:
        """Where a later node needs the tensor to lie, to spare a copy."""
        if node in self._homes:
            return self._homes[node]
        # Along a chain of concatenations, the last one's place must be known first; a loop spares the stack.
        chain = [node]
        while (user := self._concat_of(chain[-1])) and user not in self._homes:
            chain.append(user)
        for each in reversed(chain[1:]):
            usual = self._usual_order(each) if each in self._feeds_windows else order
            self._homes[each] = self._due_for(each, usual) or View.dense(each.shape, each.dtype, usual)
        return self._due_for(node, order)

    def _due_for(self, node: Node, order: Order) -> View | None:
        if user := self._concat_of(node):
            return _parts(user, self._homes[user])[user.inputs.index(node)]
        for user in self._graph.users[node]:
            if user.kind == "transpose":
                due = self._due(user, [user["order"].index(axis) for axis in order])
                due = due and due.transposed(inverse(user["order"]))
            elif user.kind == "reshape" and (
                free := View.dense(node.shape, node.dtype, order).reshaped(user.shape)
            ):
                due = self._due(user, free.order)
                due = due and due.reshaped(node.shape)
            else:
                is_bound = user.kind == "reshape" and self._graph.is_private(node)
                due = self._reshaped_home(user)[1] if is_bound else None
            if due:
                return due
        return None

    def _concat_of(self, node: Node) -> Node | None:
        return next((user for user in self._graph.users[node] if user.kind == "concat"), None)

    def _reshaped_home(self, reshape: Node) -> tuple[View, View]:
        """For a reshape that is no view of its input's usual layout: a place, in both their shapes."""
        shape, home = reshape.inputs[0].shape, self._home(reshape, self._usual_order(reshape))
        if not (before := home.reshaped(shape)):
            home = View.dense(reshape.shape, reshape.dtype)
            before = home.reshaped(shape)
        assert before
        return home, before


def _parts(concat: Node, whole: View) -> list[View]:
    axis = concat["axis"]
    starts = itertools.accumulate((part.shape[axis] for part in concat.inputs), initial=0)
    return [
        whole.sliced(axis, Run(start, part.shape[axis])).expanded(part.shape)
        for start, part in zip(starts, concat.inputs, strict=False)
    ]


def _can_write(node: Node, view: View) -> bool:
    """At full speed, that is."""
    if node.kind == "foreign":
        return view.is_row_major
    if node.kind not in ("conv", "pool"):
        return True
    return view.strides[1] <= 1 or (node.kind == "conv" and view.access.layout.channels_first)
