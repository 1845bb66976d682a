"""`LSTM`, `GRU` and `RNN`."""

import functools
from collections.abc import Callable, Sequence

from convsmith.core.errors import UnsupportedError
from convsmith.graph.activations import relu
from convsmith.graph.concat import stack
from convsmith.graph.elementwise import apply, cast, iota, less, where
from convsmith.graph.matmul import matmul
from convsmith.graph.operation import Run
from convsmith.graph.recurrence import Cell, recurrence
from convsmith.graph.structure import Tensor, constant
from convsmith.graph.views import along, expand, flipped, move_axis, reshape, sliced, split, squeeze

from .call import Call, translates

Tensors = Sequence[Tensor]
Functions = Sequence[Callable[[Tensor], Tensor]]

_FUNCTIONS = {
    "sigmoid": functools.partial(apply, "sigmoid"),
    "tanh": functools.partial(apply, "tanh"),
    "relu": relu,
}
_USUAL_FUNCTIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


@translates(*_USUAL_FUNCTIONS)
def _recurrent(call: Call) -> list[Tensor]:
    call.ignores("hidden_size")
    directions = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        call.option("direction", "forward")
    ]
    usual = _USUAL_FUNCTIONS[call.operator]
    names = [name.lower() for name in call.option("activations", usual * len(directions))]
    if not _FUNCTIONS.keys() >= set(names):
        raise UnsupportedError(f"its activations are {', '.join(names)}")
    functions = [
        [_FUNCTIONS[name] for name in names[i * len(usual) :][: len(usual)]] for i in range(len(directions))
    ]
    y, *last = zip(
        *map(functools.partial(_one_direction, call), range(2), directions, functions), strict=False
    )
    return [stack(y, 1), *(stack(each, 0) for each in last)]


def _one_direction(call: Call, direction: int, is_reversed: bool, functions: Functions) -> list[Tensor]:
    """Returns the hidden state at every time, and then each state's last value."""

    def own(place: int, *shape: int) -> Tensor:
        given = call.given(place)
        return (
            squeeze(sliced(given, 0, Run(direction, 1)), [0])
            if given
            else expand(constant(0, "float32"), shape)
        )

    def in_turn(each: Tensor) -> Tensor:
        return flipped(each, 0) if is_reversed else each

    x, units = call.real(), int(call[2].shape[2])
    (times, batch, _), gates = x.shape, int(call[2].shape[1]) // units
    x_bias, h_bias = split(own(3, 2 * gates * units), 0, [gates * units] * 2)
    weights, states = reshape(own(2), (gates, units, units)), [own(5, 1, units)]
    others, resets_late = list[Tensor](), call.operator == "GRU" and call.option("linear_before_reset")
    if resets_late:  # the last gate's own bias is reset too
        others = [sliced(h_bias, 0, Run(2 * units, units))]
        h_bias = where(less(iota(3 * units), 2 * units), h_bias, 0)
    others = [
        *map(in_turn, split(matmul(x, move_axis(own(1), 0, 1)) + (x_bias + h_bias), 2, [units] * gates)),
        *others,
    ]
    if call.operator == "LSTM":
        states.append(own(6, 1, units))
        others += split(own(7), 0, [units] * 3) if call.given(7) else []
        cells = [Cell(0, weights, functools.partial(_lstm, functions, bool(call.given(7))))]
    elif call.operator == "RNN":
        cells = [Cell(0, weights, lambda products, _, given: {0: functions[0](products[0] + given[0])})]
    elif resets_late:
        cells = [Cell(0, weights, functools.partial(_gru, functions))]
    else:
        states += [states[0]] * 2
        gating, candidate = split(weights, 0, [2, 1])
        cells = [
            Cell(0, gating, functools.partial(_gru_gates, functions)),
            Cell(2, candidate, functools.partial(_gru_state, functions)),
        ]
    lengths = call.given(4) and along(call[4], 1, 3)
    if lengths:
        others.append(cast(in_turn(less(iota(times, "int32", 0, 3), lengths)), "float32"))
        cells = [cell._replace(update=functools.partial(_while_it_lasts, cell.update)) for cell in cells]
    history = recurrence(cells, states, others)[: 1 + (call.operator == "LSTM")]
    y, last = history[0], [sliced(each, 0, Run(times - 1, 1)) for each in history]
    if lengths:
        y, last = where(less(0, others[-1]), y, 0), [where(less(0, lengths), each, 0) for each in last]
    return [in_turn(y), *(reshape(each, (batch, units)) for each in last)]


def _lstm(
    functions: Functions, has_peepholes: bool, products: Tensors, states: Tensors, given: Tensors
) -> dict[int, Tensor]:
    gate, squash, activate = functions
    i, o, f, c = (product + each for product, each in zip(products, given, strict=False))
    if has_peepholes:
        i, f = i + given[4] * states[1], f + given[6] * states[1]
    cell = gate(f) * states[1] + gate(i) * squash(c)
    return {0: gate(o + given[5] * cell if has_peepholes else o) * activate(cell), 1: cell}


def _gru(functions: Functions, products: Tensors, states: Tensors, given: Tensors) -> dict[int, Tensor]:
    kept, reset = (functions[0](products[i] + given[i]) for i in range(2))
    return {0: (1 - kept) * functions[1](given[2] + reset * (products[2] + given[3])) + kept * states[0]}


def _gru_gates(functions: Functions, products: Tensors, states: Tensors, given: Tensors) -> dict[int, Tensor]:
    """The second state is the update gate, and the third the hidden state after its reset."""
    kept, reset = (functions[0](products[i] + given[i]) for i in range(2))
    return {1: kept, 2: reset * states[0]}


def _gru_state(functions: Functions, products: Tensors, states: Tensors, given: Tensors) -> dict[int, Tensor]:
    return {0: (1 - states[1]) * functions[1](given[2] + products[0]) + states[1] * states[0]}


def _while_it_lasts(
    update: Callable[..., dict[int, Tensor]], products: Tensors, states: Tensors, given: Tensors
) -> dict[int, Tensor]:
    """Past a sequence's end, where the last of the given tensors is 0, its states stay."""
    return {
        place: where(less(0, given[-1]), new, states[place])
        for place, new in update(products, states, given).items()
    }
