"""A batch of images in any layout, addressed by image, channel and position."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from convsmith.core.layout import Layout
from convsmith.core.operations import Fused

from .signature import Signature
from .stages import Expr
from .strided import Pad, Passage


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

    def load(
        self,
        image: Expr,
        channel: Expr,
        position: Sequence[Expr],
        conditions: Sequence[Expr],
        dtype: str,
        pad: Pad,
    ) -> Expr:
        return pad(self.at(image, channel, position), conditions)

    def finish(self, value: Expr, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        """What is stored for the value."""
        return value


@dataclass(frozen=True)
class FusedImage(Image):
    """In a network: strided, and behind a formula."""

    passage: Passage

    @staticmethod
    def of(
        signature: Signature, name: str, fused: Fused, channels: int, sizes: Sequence[int]
    ) -> "FusedImage":
        passage = Passage(signature, name, fused, (signature.batch, channels, *sizes))
        return FusedImage(passage.memory.tensor, fused.access.layout, channels, tuple(sizes), passage)

    def index(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> tuple[Expr, ...]:
        return self.passage.memory.place((image, channel, *position))

    def load(
        self,
        image: Expr,
        channel: Expr,
        position: Sequence[Expr],
        conditions: Sequence[Expr],
        dtype: str,
        pad: Pad,
    ) -> Expr:
        return self.passage.load((image, channel, *position), conditions, dtype, pad)

    def finish(self, value: Expr, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        return self.passage.finish(value, (image, channel, *position))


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
