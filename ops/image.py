"""A batch of images in any layout, addressed by image, channel and position."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from convsmith.core.layout import Layout
from convsmith.core.operands import Operand
from convsmith.core.sizes import Dim

from .signature import Signature
from .stages import Expr, live
from .strided import FusedTensor, Pad, Strided


@dataclass(frozen=True)
class Image:
    tensor: te.Tensor
    layout: Layout
    channels: int
    sizes: tuple[Dim, ...]
    leads: tuple[Dim, ...]  # the positions of its first elements; see `Live`

    @staticmethod
    def declare(
        signature: Signature,
        name: str,
        dtype: str,
        layout: Layout,
        channels: int,
        sizes: Sequence[Dim],
        leads: Sequence[Dim] = (),
    ) -> "Image":
        tensor = signature.tensor(name, layout.shape(signature.batch, channels, sizes), dtype)
        return Image(tensor, layout, channels, tuple(sizes), tuple(leads or [0] * len(sizes)))

    def index(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> tuple[Expr, ...]:
        return self.layout.index(image, channel, self._own(position))

    def _own(self, position: Sequence[Expr]) -> list[Expr]:
        return [at - live(lead) for at, lead in zip(position, self.leads, strict=True)]

    def at(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        return self.tensor(*self.index(image, channel, position))

    def holds(self, position: Sequence[Expr], axes: Sequence[int] | None = None) -> list[Expr]:
        own = self._own(position)
        axes = range(len(own)) if axes is None else axes
        return [condition for i in axes for condition in (own[i] >= 0, own[i] < live(self.sizes[i]))]

    def has_begun(self, position: Sequence[Expr]) -> list[Expr]:
        return [at >= 0 for at, lead in zip(self._own(position), self.leads, strict=True) if lead != 0]

    def load(
        self,
        image: Expr,
        channel: Expr,
        position: Sequence[Expr],
        conditions: Sequence[Expr],
        pad: Pad,
    ) -> Expr:
        return pad(self.at(image, channel, position), conditions)

    def epilogue(self, value: Expr, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        """What is stored for the value."""
        return value

    @property
    def epilogue_inputs(self) -> Sequence[Strided]:
        return ()


@dataclass(frozen=True)
class FusedImage(Image):
    """An image in a network, which has any strides and passes through a prologue or an epilogue."""

    fused: FusedTensor

    @staticmethod
    def of(
        signature: Signature,
        name: str,
        operand: Operand,
        channels: int,
        sizes: Sequence[Dim],
        leads: Sequence[Dim],
    ) -> "FusedImage":
        fused = FusedTensor(signature, name, operand, (operand.shape[0], channels, *sizes))
        tensor = fused.memory.tensor
        return FusedImage(tensor, operand.access.layout, channels, tuple(sizes), tuple(leads), fused)

    def index(self, image: Expr, channel: Expr, position: Sequence[Expr]) -> tuple[Expr, ...]:
        return self.fused.memory.place((image, channel, *self._own(position)))

    def load(
        self,
        image: Expr,
        channel: Expr,
        position: Sequence[Expr],
        conditions: Sequence[Expr],
        pad: Pad,
    ) -> Expr:
        return self.fused.load((image, channel, *self._own(position)), conditions, pad)

    def epilogue(self, value: Expr, image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        return self.fused.epilogue(value, (image, channel, *self._own(position)))

    @property
    def epilogue_inputs(self) -> Sequence[Strided]:
        return self.fused.others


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
        lambda number, at, lane: (image.layout.index(number, image.channels + lane, at), []),
    )
    return "spare_lanes"
