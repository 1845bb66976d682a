"""A batch of images in any layout, addressed by image, channel and position."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from convsmith.core.layout import Layout

from .signature import Signature
from .stages import Expr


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
        dtype: str,
        layout: Layout,
        channels: int,
        sizes: Sequence[int],
    ) -> "Image":
        tensor = signature.tensor(name, layout.shape(signature.batch, channels, sizes), dtype)
        return Image(tensor, layout, channels, tuple(sizes))

    def index(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> tuple[Expr, ...]:
        return self.layout.index(image, channel, position)

    def at(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        return self.tensor(*self.index(image, channel, position))

    def holds(self, position: Sequence[Expr]) -> list[Expr]:
        pairs = zip(position, self.sizes, strict=True)
        return [condition for at, size in pairs for condition in (at >= 0, at < size)]


def zero_spare_lanes(signature: Signature, image: Image, batch: Expr) -> str | None:
    """A stage that clears what the last block of a blocked result holds beyond the last channel."""
    spare = -image.channels % (image.layout.block or 1)
    if not spare:
        return None
    signature.store(
        "spare_lanes",
        {"image": batch, "positions": image.sizes, "lane": spare},
        lambda *_: te.const(0, image.tensor.dtype),
        image.tensor,
        lambda number, at, lane: (image.index(number, image.channels + lane, at), []),
    )
    return "spare_lanes"
