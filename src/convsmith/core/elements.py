"""The element types of operands, and of the arithmetic inside kernels."""

from typing import NamedTuple


class ElementType(NamedTuple):
    name: str  # NumPy's and TVM's
    short: str  # benchdnn's
    kind: str  # "f", "i" or "u"
    bytes: int
    in_c: str

    @property
    def is_integer(self) -> bool:
        return self.kind != "f"


ELEMENTS = {
    element.name: element
    for element in (
        ElementType("float64", "f64", "f", 8, "double"),
        ElementType("float32", "f32", "f", 4, "float"),
        ElementType("float16", "f16", "f", 2, "uint16_t"),
        ElementType("uint8", "u8", "u", 1, "uint8_t"),
        ElementType("int8", "s8", "i", 1, "int8_t"),
        ElementType("int16", "s16", "i", 2, "int16_t"),
        ElementType("int32", "s32", "i", 4, "int32_t"),
    )
}
SUM_BYTES = 4  # every type is summed in float32 or int32
