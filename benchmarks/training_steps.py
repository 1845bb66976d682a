"""The networks whose steps the cost model is trained on. Together they hold every kind that has knobs."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import networks
import torch
from torch import Tensor, nn
from torch.nn import functional

Case = tuple[Callable[..., Tensor], Sequence[Sequence[int]]]  # a function, and its inputs' shapes


class Cases(nn.Module):
    """Applies each function to inputs of its own."""

    def __init__(self, cases: Sequence[Case]) -> None:
        super().__init__()
        self.cases, self.parts = cases, nn.ModuleList(f for f, _ in cases if isinstance(f, nn.Module))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        rest = iter(inputs)
        return [function(*(next(rest) for _ in shapes)) for function, shapes in self.cases]


def attention(heads: int, queries: int, keys: int, depth: int) -> Case:
    shapes = [(1, heads, length, depth) for length in (queries, keys, keys)]
    return functional.scaled_dot_product_attention, shapes


def product(batch: int, rows: int, columns: int, terms: int) -> Case:
    return torch.matmul, [(batch, rows, terms), (batch, terms, columns)]


def recurrent(kind: type[nn.RNNBase], batch: int, units: int) -> Case:
    return networks.Joined(lambda x, layer: layer(x)[0], kind(16, units)), [(32, batch, 16)]


def light(channels: int, size: int) -> list[Case]:
    """Steps that do little with each element."""
    functions = (
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda x: functional.avg_pool2d(x, 2),
        lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: x.mean((2, 3)),
        lambda x: x.amax(1),
        functional.gelu,
    )
    return [(each, [(1, channels, size, size)]) for each in functions]


CASES = {
    "attention": [
        attention(*sizes)
        for sizes in (
            (6, 197, 197, 64),
            (4, 512, 512, 32),
            (1, 4096, 64, 32),
            (48, 49, 49, 32),
            (8, 77, 300, 80),
        )
    ],
    "products": [
        product(*sizes)
        for sizes in (
            (1, 384, 384, 384),
            (8, 100, 100, 64),
            (1, 2000, 40, 256),
            (2, 30, 900, 500),
            (64, 49, 32, 49),
        )
    ],
    "recurrences": [recurrent(*each) for each in ((nn.LSTM, 1, 48), (nn.LSTM, 1, 256), (nn.GRU, 4, 128))],
    "small steps": [*light(32, 12), *light(96, 14)],
    "large steps": [*light(64, 56), *light(512, 20)],
}


def as_onnx(name: str) -> Path:
    path = networks.FOLDER / "training" / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    inputs = tuple(torch.randn(*shape) for _, shapes in CASES[name] for shape in shapes)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Cases(CASES[name]).eval(), inputs, path, opset_version=17, dynamo=False)
    return path


def models() -> list[Path]:
    """The last has convolutions as a network runs them, with epilogues and cold weights."""
    return [*map(as_onnx, CASES), networks.as_onnx("ResNet-50")]
