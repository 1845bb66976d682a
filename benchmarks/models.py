"""Whole models: ResNet-50 inference, and a training step of two stages, beside PyTorch and ONNX Runtime.

It needs `pip install transformers`, and fetches microsoft/resnet-50 from Hugging Face.
"""

import argparse
import copy
import functools
import tempfile
import time
from collections.abc import Callable

import onnxruntime
import torch
import transformers
from torch import nn

import convsmith as cs
import convsmith.torch
from convsmith.tuning.timing import burst, in_turns, wall_clock

LAST = torch.channels_last


class ResNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(2 * width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)),
            *(
                nn.Conv2d(width, width, 3, padding=1, groups=32, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(True),
            ),
            *(nn.Conv2d(width, 2 * width, 1, bias=False), nn.BatchNorm2d(2 * width)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(x).relu_()


class ConvNeXtBlock(nn.Module):
    """Of ConvNeXt-T's first stage. Its pointwise layers are Linear, as in the original."""

    def __init__(self) -> None:
        super().__init__()
        self.depthwise, self.scale = (
            nn.Conv2d(96, 96, 7, padding=3, groups=96),
            nn.Parameter(torch.full((96,), 0.1)),
        )
        self.mix = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 384), nn.GELU(), nn.Linear(384, 96))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + (self.mix(self.depthwise(x).movedim(1, -1)) * self.scale).movedim(-1, 1)


def race(title: str, runs: dict[str, Callable[[], object]], rounds: int) -> None:
    def settled(run: Callable[[], object]) -> float:
        time.sleep(0.1)  # for the last one's idle threads to stop spinning
        return burst(wall_clock(run), 0.1)

    times = in_turns([functools.partial(settled, run) for run in runs.values()], rounds)
    print(title)
    for name, seconds in zip(runs, times, strict=True):
        print(f"  {name:28} {seconds * 1e3:8.2f} ms {times[0] / seconds:5.2f}x", flush=True)


@torch.no_grad()
def inference(seconds: float, compiled: bool) -> None:
    model = transformers.ResNetForImageClassification.from_pretrained(
        "microsoft/resnet-50", return_dict=False
    )
    model, x = model.eval().to(memory_format=LAST), torch.randn(1, 3, 224, 224).to(memory_format=LAST)
    ours = convsmith.torch.convert(copy.deepcopy(model), fold=True)
    if seconds:
        cs.tune(convsmith.torch.problems(ours, x), seconds=seconds)
        convsmith.torch.refresh(ours)
    sides = {
        "PyTorch eager": model,
        "convsmith": convsmith.torch.convert(copy.deepcopy(model)),
        "convsmith, fold=True": ours,
    }
    sides |= {"torch.compile, freezing": torch.compile(model, options={"freezing": True})} if compiled else {}
    runs: dict[str, Callable[[], object]] = {name: functools.partial(side, x) for name, side in sides.items()}
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        torch.onnx.export(model, (x,), file.name, input_names=["x"], dynamo=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cs.get_num_threads()
        runs["ONNX Runtime"] = functools.partial(
            onnxruntime.InferenceSession(file.name, options).run, None, {"x": x.contiguous().numpy()}
        )
    race(f"ResNet-50, batch 1; logits differ by {(ours(x)[0] - model(x)[0]).abs().max():.1e}", runs, 11)


def training(title: str, model: nn.Module, x: torch.Tensor, compiled: bool) -> None:
    model, x = model.to(memory_format=LAST), x.to(memory_format=LAST).requires_grad_()
    ours, dy = convsmith.torch.convert(copy.deepcopy(model)), torch.randn_like(x)

    def step(side: nn.Module) -> None:
        x.grad = None
        side.zero_grad()
        side(x.to(next(side.parameters()).dtype)).backward(dy)

    sides = {"PyTorch eager": model, "convsmith": ours}
    sides |= {"torch.compile": torch.compile(copy.deepcopy(model))} if compiled else {}
    for side in sides.values():
        step(side)
    step(exact := copy.deepcopy(model).double())
    errors = [
        max(
            float((a.grad - b.grad).norm() / b.grad.norm())
            for a, b in zip(side.parameters(), exact.parameters(), strict=True)
        )
        for side in (ours, model)
    ]
    title += f", batch {len(x)}; gradients are off float64's by {errors[0]:.1e}, eager's by {errors[1]:.1e}"
    race(
        title,
        {name: functools.partial(step, s) for name, s in sides.items()},
        5,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=0, help="to tune ResNet-50 for, into the usual records"
    )
    parser.add_argument("--no-compile", dest="compiled", action="store_false", help="leave torch.compile out")
    args = parser.parse_args()
    inference(args.seconds, args.compiled)
    for stage, (blocks, width, size) in enumerate([(3, 128, 56), (4, 256, 28)], 1):
        model = nn.Sequential(*(ResNeXtBlock(width) for _ in range(blocks)))
        training(f"ResNeXt-50 stage {stage}", model, torch.randn(8, 2 * width, size, size), args.compiled)
    model = nn.Sequential(*(ConvNeXtBlock() for _ in range(3)))
    training("ConvNeXt-T stage 1", model, torch.randn(8, 96, 56, 56), args.compiled)
