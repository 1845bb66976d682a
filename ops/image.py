"""A batch of images in any layout, addressed by image, channel and position."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from convsmith.core.layout import Layout

from .signature import Expr, Signature, Slot


@dataclass(frozen=True)
class Image:
    tensor: te.Tensor
    layout: Layout
    channels: int
    sizes: tuple[int, ...]

    @staticmethod
    def declare(
        signature: Signature,
        name: str,
        slot: Slot,
        dtype: str,
        layout: Layout,
        channels: int,
        sizes: Sequence[int],
    ) -> "Image":
        tensor = signature.operand(name, layout.shape(signature.batch, channels, sizes), dtype, slot)
        return Image(tensor, layout, channels, tuple(sizes))

    def index(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> tuple[Expr, ...]:
        return self.layout.index(image, channel, position)

    def at(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        return self.tensor(*self.index(image, channel, position))

    def holds(self, position: Sequence[Expr]) -> list[Expr]:
        pairs = zip(position, self.sizes, strict=True)
        return [condition for at, size in pairs for condition in (at >= 0, at < size)]


def zero_spare_lanes(signature: Signature, image: Image, batch: Expr) -> te.Tensor | None:
    """A stage that clears what the last block of a blocked result holds beyond the last channel."""
    spare = -image.channels % (image.layout.block or 1)
    if not spare:
        return None
    zero = te.const(0, image.tensor.dtype)
    stage = te.compute((batch, *image.sizes, spare), lambda *_: zero, "spare_lanes")
    signature.scatter(
        stage, image.tensor, lambda n, *at: (image.index(n, image.channels + at[-1], at[:-1]), [])
    )
    return stage
