"""Floating-point arithmetic on sizes, as far as whole numbers can follow it exactly.

Exporters write `ceil(length / stride)` as a cast to float32, a division, a rounding and a cast back.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from convsmith.core.sizes import Dim, NeedsNumberError, is_dynamic, require

EXACT = (
    1 << 22
)  # below it, float32's rounding can't carry a quotient of whole numbers to the next whole number


@dataclass(frozen=True)
class Ratio:
    numerator: Dim
    denominator: int = 1

    @staticmethod
    def of(value: Any) -> "Ratio":
        if isinstance(value, Ratio):
            return value
        if is_dynamic(value):
            return Ratio(value).checked()
        if not math.isfinite(value):
            raise NeedsNumberError
        return Ratio(*Fraction(value).as_integer_ratio()).checked()

    @property
    def is_exact(self) -> bool:
        """Whether float32 holds it without rounding."""
        return self.denominator.bit_count() == 1

    def checked(self) -> "Ratio":
        fault = "computes with sizes in floating point, which would round"
        fits = (require(EXACT + sign * self.numerator, fault, is_assumption=True) for sign in (1, -1))
        if self.denominator > EXACT >> 10 or not all(fits):
            raise NeedsNumberError
        return self

    def plus(self, other: "Ratio", sign: int = 1) -> "Ratio":
        if not (self.is_exact and other.is_exact) and min(self.denominator, other.denominator) > 1:
            raise NeedsNumberError
        common = math.lcm(self.denominator, other.denominator)
        first, second = (each.numerator * (common // each.denominator) for each in (self, other))
        return Ratio(first + sign * second, common).checked()

    def times(self, other: "Ratio") -> "Ratio":
        if not (self.is_exact and other.is_exact):
            raise NeedsNumberError
        return Ratio(self.numerator * other.numerator, self.denominator * other.denominator).checked()

    def over(self, other: "Ratio") -> "Ratio":
        if not (self.is_exact and other.is_exact) or is_dynamic(other.numerator) or other.numerator <= 0:
            raise NeedsNumberError
        return Ratio(self.numerator * other.denominator, self.denominator * other.numerator).checked()

    @property
    def floor(self) -> Dim:
        return self.numerator // self.denominator

    @property
    def ceiling(self) -> Dim:
        return -(-self.numerator // self.denominator)

    @property
    def truncated(self) -> Dim:
        return self.floor if self.denominator == 1 or self.numerator >= 0 else self.ceiling
