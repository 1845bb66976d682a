"""The types in which products are formed and summed."""

from dataclasses import dataclass

from tvm import tirx

from convsmith.core.elements import ELEMENTS

from .stages import Expr


@dataclass(frozen=True)
class Arithmetic:
    x: str
    w: str
    accumulators: str
    depth: int = 1  # products that one instruction adds to a lane
    has_small_pairs: bool = False  # see `small_pairs`
    is_symmetric: bool = False  # whether the weights are known to be, when the kernel is built

    @property
    def x_bytes(self) -> int:
        return ELEMENTS[self.x].bytes

    @property
    def keeps_zero_point(self) -> bool:
        """Whether the input keeps its zero point, which the bias then makes up for."""
        return self.x == "uint8"

    @property
    def passes(self) -> int:
        """A weight less its zero point can reach 255, which takes up to three int8 summands."""
        return 2 if self.has_small_pairs else 3 if self.w == "int8" and not self.is_symmetric else 1

    @property
    def packs_nibbles(self) -> bool:
        """Weights then lie two to a byte, and each eight products of a lane take two instructions."""
        return self.w == "uint4"

    def product(self, x: Expr, w: Expr) -> Expr:
        if self == WIDENED:
            w = w.astype("int16")
        return x.astype(self.accumulators) * w.astype(self.accumulators)

    def stored_weight(self, weight: Expr, summand: Expr = 0) -> Expr:
        """What is packed for `weight`, which is floating-point or int32."""
        if self == WIDENED:  # an empty upper half lets a dot product of 16-bit pairs do the multiplication
            return weight & 0xFFFF
        if self.passes > 1:
            parts = []
            for _ in range(self.passes):
                parts.append(tirx.min(tirx.max(weight, -128), 127))
                weight = weight - parts[-1]
            weight = tirx.Select(summand < 1, parts[0], tirx.Select(summand < 2, parts[1], parts[2]))
        return weight.astype(self.w)


FLOAT = Arithmetic("float32", "float32", "float32")
FLOAT_IN_DOUBLE = Arithmetic("float32", "float32", "float64")
BYTE_QUADS = Arithmetic("uint8", "int8", "int32", 4)
SYMMETRIC_QUADS = Arithmetic("uint8", "int8", "int32", 4, is_symmetric=True)
SMALL_PAIRS = Arithmetic("uint8", "int8", "int32", 4, has_small_pairs=True)
BYTE_PAIRS = Arithmetic("uint8", "int16", "int32", 2)
SHORTS = Arithmetic("int16", "int16", "int32")
SHORT_PAIRS = Arithmetic("int16", "int16", "int32", 2)
WIDENED = Arithmetic("int32", "int32", "int32")
BFLOAT_PAIRS = Arithmetic("bfloat16", "bfloat16", "float32", 2)
WRAPPING = Arithmetic("int16", "int16", "int16")  # for a result that is wanted modulo 2^16


def halves(dtype: str) -> Arithmetic:
    return Arithmetic(dtype, dtype, "float32")


def nibbles(depth: int) -> Arithmetic:
    return Arithmetic("uint8", "uint4", "int32", depth)
