"""The operands and the epilogue of a forward or backward-data convolution.

An algorithm forms the sums its own way, from `input` and `weight`, and hands them to `write`. It builds
two functions: `pack` turns weights, bias and quantization into one block of memory, which `run` reads.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from convsmith.core import quant
from convsmith.core.elements import ELEMENTS, QUANTIZED_TYPES
from convsmith.core.formula import ACTIVATIONS
from convsmith.core.operands import Fusion
from convsmith.core.problem import Problem

from .arithmetic import Arithmetic
from .formula import evaluate, round_to_int
from .geometry import Geometry, forward_axes
from .image import FusedImage, Image
from .signature import Place, Signature
from .stages import Axes, Expr, by_name, only_if, reduction, total, where
from .strided import operand_names


class Element(NamedTuple):
    """One element of the result. It is dropped unless the conditions hold."""

    image: Expr
    channel: Expr
    position: Sequence[Expr]
    conditions: Sequence[Expr]


class Convolution:
    """The operands of one convolution.

    In a network, `fusion` says where x and y lie and what they pass through, and gives the batch.
    """

    def __init__(
        self, problem: Problem, arithmetic: Arithmetic, batch: int | None = None, fusion: Fusion | None = None
    ) -> None:
        self.problem, self.arithmetic = problem, arithmetic
        self.stated = self.geometry = shape = Geometry.of(problem, fusion)
        self.pack, self.packed_bytes = Signature("w", "parameters", "packed"), 0
        channels = shape.groups * shape.outputs
        sizes, outs, leads = zip(*(axis.live for axis in forward_axes(problem)), strict=True)
        ends = [(sizes, leads), (outs, [0] * shape.rank)][:: 1 if problem.direction == "forward" else -1]
        given, made = (shape.groups * shape.inputs, *ends[0]), (channels, *ends[1])
        if fusion:
            self.run = Signature(*operand_names(fusion.x, fusion.y, "packed"), batch=fusion.x.shape[0])
            self.x: Image = FusedImage.of(self.run, "x", fusion.x, *given)
            self.y: Image = FusedImage.of(self.run, "y", fusion.y, *made)
        else:
            self.run = Signature("x", "packed", *["residual"] * problem.residual, "y", batch=batch)
            self.x = Image.declare(self.run, "x", shape.element.stored, shape.layout, *given)
            self.y = Image.declare(self.run, "y", ELEMENTS[problem.out_dtype].stored, shape.layout, *made)
        result = (problem.out_dtype, shape.layout, *made)
        self._residual = Image.declare(self.run, "residual", *result) if problem.residual else None
        self._row_bias: Callable[[Element], Expr] | None = None
        self._w = self.pack.tensor("w", problem.w_shape, ELEMENTS[problem.w_dtype].stored)
        if shape.element.is_integer:
            self._pack_quantization(channels)
        else:
            bias = self.pack.tensor("given_bias", (channels,), problem.out_dtype, "parameters")
            self._bias = self.packed(te.compute((channels,), lambda c: bias[c].astype("float32"), "bias"))

    def packed(self, stage: te.Tensor) -> te.Tensor:
        """Make `stage` a result of `pack`, and return it as an operand of `run`."""
        shape, dtype, start = [int(size) for size in stage.shape], str(stage.dtype), self.packed_bytes
        self.packed_bytes += -(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
        self.pack.output(stage, "packed", start)
        return self.run.tensor(stage.op.name, shape, dtype, "packed", start)

    def input(self, image: Expr, channel: Expr, position: Sequence[Expr], conditions: Sequence[Expr]) -> Expr:
        """An input element in the arithmetic's type; padding unless the conditions hold."""
        return self.x.load(image, channel, position, conditions, self._padded)

    def _padded(self, value: Expr, conditions: Sequence[Expr]) -> Expr:
        if not self.geometry.element.is_integer:
            return where(conditions, value.astype(self.arithmetic.x))
        if not self.arithmetic.keeps_zero_point:
            value = _decoded(value, self.problem.dtype).astype(self.arithmetic.x)
            return where(conditions, value - self._x_zero().astype(self.arithmetic.x))
        zero = (self._x_zero() + self._x_shift).astype("uint8")
        return where(conditions, _above_least(value, self.problem.dtype), zero)

    def padded(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        """Returns the input element at any position in x, or padding around it."""
        return self.input(image, channel, position, [*self.x.holds(position), channel < self.x.channels])

    def weight(self, group: Expr, output: Expr, input: Expr, taps: Sequence[Expr]) -> Expr:
        """A weight less its zero point, for `pack`; 0 beyond the last channel or tap."""
        shape, backward = self.stated, self.problem.direction == "backward_data"
        inside = [output < shape.outputs, input < shape.inputs, *map(operator.lt, taps, shape.kernel)]
        if self.problem.flip != backward:
            taps = [size - 1 - tap for tap, size in zip(taps, shape.kernel, strict=True)]
        row, column = (
            (group * shape.inputs + input, output) if backward else (group * shape.outputs + output, input)
        )
        value = self._w(row, column, *taps)
        if shape.element.is_integer:
            return where(
                inside, _decoded(value, self.problem.w_dtype).astype("int32") - self._w_zero_points[row]
            )
        return where(inside, value.astype(self.arithmetic.w))

    def skip_padding(self, along: int) -> None:
        """Lets the sums leave out the taps that meet padding along that axis.

        An input that keeps its zero point is padded with it, so each row then gets a bias that adds them.
        """
        if not self.arithmetic.keeps_zero_point:
            return
        shape, axis, (zero, bias) = self.geometry, self.geometry.axes[along], self._zero_and_bias
        others = reduction(input=shape.inputs, taps=[*shape.kernel[:along], *shape.kernel[along + 1 :]])

        def tap_total(channel: Expr, tap: Expr) -> Expr:
            taps = [*others.taps[:along], tap, *others.taps[along:]]
            return total(
                self.weight(channel // shape.outputs, channel % shape.outputs, others.input, taps), others
            )

        def of_row(row: Expr, channel: Expr) -> Expr:
            points = (row * axis.stride + tap * axis.dilation - axis.before for tap in range(axis.kernel))
            skipped = (
                where([at >= 0, at < axis.size], 0, totals[channel, tap]) for tap, at in enumerate(points)
            )
            return bias[channel] + zero * sum(skipped)

        totals = te.compute((self.y.channels, axis.kernel), tap_total, "tap_totals")
        table = self.packed(te.compute((axis.out, self.y.channels), of_row, "row_bias"))
        self._row_bias = lambda at: table[at.position[along], at.channel]

    def where_weighted(self, x: Expr, output: Expr, taps: Sequence[Expr]) -> Expr:
        """Returns `x`, or 0 where its weight only fills up the kernel, since 0 times a NaN would be a NaN."""
        return x

    def zero_nibble(self, group: Expr, output: Expr) -> Expr:
        """Returns what `pack` adds to a forward convolution's weight to make it four unsigned bits."""
        zero = (
            self._w_zero_points[group * self.stated.outputs + output] - ELEMENTS[self.problem.w_dtype].least
        )
        return where([output < self.stated.outputs], zero)

    def write(
        self,
        axes: Axes,
        accumulators: Callable[..., Expr],
        element: Callable[..., Element],
        name: str = "result",
        wanted: Callable[..., list[Expr]] = lambda *_: [],
    ) -> None:
        """Defines the stage that takes the accumulators through the epilogue into each `element`.

        `wanted` gives further conditions for the store, which may depend on other stages.
        """

        def finished(*index: Expr) -> Expr:
            at = element(*by_name(axes, index))
            value = self.y.epilogue(
                self._epilogue(accumulators(*index), at), at.image, at.channel, at.position
            )
            return only_if(wanted(*by_name(axes, index)), value)

        def place(*index: Expr) -> Place:
            *at, conditions = element(*index)
            return self.y.index(*at), [*conditions, *self.y.has_begun(at[-1])]

        self.run.store(name, axes, finished, self.y.tensor, place)

    def _epilogue(self, value: Expr, at: Element) -> Expr:
        bias = self._row_bias(at) if self._row_bias else self._bias[at.channel]
        value = value.astype(self._bias.dtype) + bias
        if self._residual:
            value = value + self._residual.at(at.image, at.channel, at.position).astype("float32")
        out = ELEMENTS[self.problem.out_dtype]
        if out.name in QUANTIZED_TYPES:
            zero, least, most = (self._scalar(name) for name in ("y_zero_point", "y_least", "y_most"))
            scaled = self._scaled(value, at.channel)
            scaled = tirx.min(
                tirx.max(scaled, (least - zero).astype("float32")), (most - zero).astype("float32")
            )
            steps = round_to_int(scaled) + zero
            return (steps & 15 if out.bits == 4 else steps).astype(out.stored)
        if out.is_integer:
            value = value.astype(out.name)
            return tirx.max(value, tirx.const(0, out.name)) if self.problem.activation else value
        if self.geometry.element.is_integer:
            value = self._scaled(value, at.channel)
        value = evaluate(ACTIVATIONS[self.problem.activation], [value]) if self.problem.activation else value
        return value.astype(self.problem.out_dtype)

    def _scaled(self, total: Expr, channel: Expr) -> Expr:
        return total.astype("float32") * self._scale[channel] + self._excess[channel]

    @property
    def _x_shift(self) -> int:
        return -self.geometry.element.least

    def _scalar(self, name: str) -> Expr:
        return self._scalars[quant.SCALARS.index(name)]

    def _x_zero(self) -> Expr:
        return self._scalar("x_zero_point")

    def _pack_quantization(self, channels: int) -> None:
        count, rows = len(quant.SCALARS), self.problem.w_shape[0]
        scalars = self.pack.tensor("given_scalars", (count,), "int32", "parameters")
        given = self.pack.tensor("given_bias", (channels,), "int32", "parameters", 4 * count)
        scale = self.pack.tensor("given_scale", (channels,), "float32", "parameters", 4 * (count + channels))
        self._w_zero_points = self.pack.tensor(
            "w_zero", (rows,), "int32", "parameters", 4 * (count + 2 * channels)
        )
        self._scalars = self.packed(te.compute((count,), lambda i: scalars[i], "scalars"))
        self._scale = self.packed(te.compute((channels,), lambda c: scale[c], "scale"))
        is_scaled, shape = self.problem.out_dtype not in ("int32", "int16"), self.geometry
        spans = (each.most - each.least for each in (shape.element, shape.weight))
        room = 2**31 - 1 - shape.terms * math.prod(spans)

        def bias(channel: Expr) -> Expr:
            """Returns the part of the bias that no sum can carry past 32 bits.

            The excess is added after the scaling.
            """
            return tirx.max(tirx.min(given[channel], room), -room) if is_scaled else given[channel]

        if is_scaled:
            excess = te.compute(
                (channels,), lambda c: (given[c] - bias(c)).astype("float32") * scale[c], "excess"
            )
            self._excess = self.packed(excess)
        if not self.arithmetic.keeps_zero_point:
            self._bias = self.packed(te.compute((channels,), lambda c: bias(c), "bias"))
            return
        # The sum of (x - zero) * w is that of x * w less zero * sum(w).
        zero = scalars[quant.SCALARS.index("x_zero_point")] + self._x_shift
        terms = reduction(input=shape.inputs, taps=shape.kernel)
        totals = te.compute(
            (channels,),
            lambda c: total(
                self.weight(c // shape.outputs, c % shape.outputs, terms.input, terms.taps), terms
            ),
            "weight_totals",
        )
        self._zero_and_bias = zero, te.compute((channels,), lambda c: bias(c) - zero * totals[c], "bias")
        self._bias = self.packed(self._zero_and_bias[1])
        if self.arithmetic.passes < 3:
            return
        (row,) = reduction(row=rows)
        kind = ELEMENTS[self.problem.w_dtype]
        offset = (self._w_zero_points[row] - kind.middle) * (kind.bits == 8)
        needed = tirx.Select(offset == 0, 1, tirx.Select(offset == -128, 3, 2))
        self.packed(te.compute((1,), lambda _: te.max(needed, row), "passes"))


def _above_least(stored: Expr, dtype: str) -> Expr:
    """An integer less the least of its type, as an unsigned byte."""
    kind, byte = ELEMENTS[dtype], stored.astype("uint8")
    byte = byte & tirx.const(15, "uint8") if kind.bits == 4 else byte
    return byte ^ tirx.const(-kind.least, "uint8") if kind.least else byte


def _decoded(stored: Expr, dtype: str) -> Expr:
    kind = ELEMENTS[dtype]
    return (
        _above_least(stored, dtype).astype("int16") + tirx.const(kind.least, "int16")
        if kind.bits == 4
        else stored
    )
