"""Operators that take indices from a tensor, or give them."""

from convsmith.core.errors import ArgumentError
from convsmith.graph import gather, scatter
from convsmith.graph.elementwise import apply, cast, iota
from convsmith.graph.reduce import place_of
from convsmith.graph.structure import Tensor
from convsmith.graph.top_k import top_k
from convsmith.graph.views import reshape, squeeze

from .call import Call, translates
from .statistics import as_rows


@translates("Gather")
def _gather(call: Call) -> Tensor:
    x, axis = call[0], call.axis(0)
    return gather.take(x, gather.in_range(call[1], x.shape[axis], call.faults), axis)


@translates("GatherElements")
def _gather_elements(call: Call) -> Tensor:
    if call[0].rank != call[1].rank:
        raise ArgumentError(
            f"its indices of shape {call[1].shape} don't fit a tensor of shape {call[0].shape}"
        )
    return gather.gather_elements(call[0], call[1], call.axis(0), call.faults)


@translates("GatherND")
def _gather_nd(call: Call) -> Tensor:
    return gather.gather_nd(call[0], call[1], call.option("batch_dims", 0), call.faults)


@translates("Scatter", "ScatterElements")
def _scatter_elements(call: Call) -> Tensor:
    return scatter.scatter_elements(call[0], call[1], call[2], call.axis(0), _reduction(call), call.faults)


@translates("ScatterND")
def _scatter_nd(call: Call) -> Tensor:
    return scatter.scatter_nd(call[0], call[1], call[2], _reduction(call), call.faults)


def _reduction(call: Call) -> str | None:
    return {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}[
        call.option("reduction", "none")
    ]


@translates("ArgMax", "ArgMin")
def _place_of(call: Call) -> Tensor:
    axis, how = call.axis(0), call.operator.removeprefix("Arg").lower()
    places = place_of(how, call[0], axis, takes_last=bool(call.option("select_last_index")))  # type: ignore[arg-type]
    return places if call.option("keepdims", 1) else squeeze(places, [axis])


@translates("Hardmax")
def _hardmax(call: Call) -> Tensor:
    x, axis = as_rows(call)
    is_first_largest = apply("equal", place_of("max", x, axis), iota(x.shape[axis], "int64", axis, x.rank))
    return reshape(cast(is_first_largest, x.dtype), call[0].shape)


@translates("TopK")
def _top_k(call: Call) -> list[Tensor]:
    call.ignores("sorted")  # any order is right for one that need not be sorted
    return top_k(
        call[0], call.numbers(1, "k")[0], call.axis(-1), takes_largest=bool(call.option("largest", 1))
    )
