"""Networks of several families, with random weights. As a program, it writes them all as ONNX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

FOLDER = Path(__file__).parents[1] / "build" / "models"


class Joined(nn.Module):
    """Applies a function to its input and its parts."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def branches(*parts: nn.Module) -> nn.Module:
    return Joined(lambda x, *each: torch.cat([part(x) for part in each], 1), *parts)


def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *[nn.ReLU()] * (groups == 1))


def head(inputs: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def dense() -> nn.Module:
    """DenseNet-121."""
    layers, width = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for depth in (6, 12, 24, 16):
        for _ in range(depth):
            grown = [nn.BatchNorm2d(width), nn.ReLU(), unit(width, 128), nn.Conv2d(128, 32, 3, 1, 1)]
            layers.append(branches(nn.Identity(), nn.Sequential(*grown)))
            width += 32
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
        if depth != 16:
            layers += [nn.Conv2d(width, width := width // 2, 1), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, head(width))


def inception() -> nn.Module:
    """GoogLeNet, with 5x5 branches."""
    stages = (
        [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
        [(192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (256, 160, 320, 32, 128, 128)],
        [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
    )
    layers, width = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), unit(64, 64), unit(64, 192, 3)], 192
    for stage in stages:
        layers.append(nn.MaxPool2d(3, 2, 1))
        for one, to_three, three, to_five, five, pooled in stage:
            parts = (
                unit(width, one),
                unit(width, to_three) + unit(to_three, three, 3),
                unit(width, to_five) + unit(to_five, five, 5),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), unit(width, pooled)),
            )
            layers.append(branches(*parts))
            width = one + three + five + pooled
    return nn.Sequential(*layers, head(width))


def shuffle() -> nn.Module:
    """ShuffleNetV2 1.0."""

    def path(inputs: int, half: int, stride: int) -> nn.Module:
        return unit(inputs, half) + unit(half, half, 3, stride, half) + unit(half, half)

    def on_one_half(x: Tensor, part: nn.Module) -> Tensor:
        kept, changed = x.chunk(2, 1)
        return torch.cat([kept, part(changed)], 1)

    mix = Joined(lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2))
    layers, width = [unit(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for half, depth in ((58, 3), (116, 7), (232, 3)):
        layers += [branches(unit(width, width, 3, 2, width) + unit(width, half), path(width, half, 2)), mix]
        layers += [each for _ in range(depth) for each in (Joined(on_one_half, path(half, half, 1)), mix)]
        width = 2 * half
    return nn.Sequential(*layers, unit(width, 1024), head(1024))


def fire() -> nn.Module:
    """SqueezeNet 1.1."""
    layers, width = [unit(3, 64, 3, 2)], 64
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        layers.append(nn.MaxPool2d(3, 2, ceil_mode=True))
        for narrow in stage:
            layers += [unit(width, narrow), branches(unit(narrow, 4 * narrow), unit(narrow, 4 * narrow, 3))]
            width = 8 * narrow
    return nn.Sequential(*layers, unit(width, 1000), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def unet() -> nn.Module:
    def level(inputs: int, width: int) -> nn.Sequential:
        down = unit(inputs, width, 3) + unit(width, width, 3)
        if width == 256:
            return down
        up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        below = nn.Sequential(nn.MaxPool2d(2), level(width, 2 * width), up)
        return nn.Sequential(
            down, branches(nn.Identity(), below), unit(2 * width, width, 3), unit(width, width, 3)
        )

    return nn.Sequential(level(3, 16), nn.Conv2d(16, 2, 1))


def speech() -> nn.Module:
    """The feature encoder of wav2vec 2.0, half as wide."""
    layers = [nn.Conv1d(1, 256, 10, 5, bias=False), nn.GroupNorm(256, 256), nn.GELU()]
    for kernel in (3, 3, 3, 3, 2, 2):
        layers += [nn.Conv1d(256, 256, kernel, 2, bias=False), nn.GELU()]
    return nn.Sequential(*layers, Joined(lambda x: x.transpose(1, 2)), nn.LayerNorm(256), nn.Linear(256, 384))


def classifier(family: str, **sizes: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(family, num_labels=1000, **sizes)
    model = transformers.AutoModelForImageClassification.from_config(config)
    if family == "efficientnet":  # OpenVINO refuses its pool, whose window is larger than the image
        model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return Joined(lambda x, whole: whole(x).logits, model)


class Kind(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...] = (1, 3, 224, 224)


_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
_400MF = {"hidden_sizes": [48, 104, 208, 440], "depths": [1, 3, 6, 6], "groups_width": 8}
NETWORKS = {
    "ResNet-50": Kind(lambda: classifier("resnet")),
    "MobileNetV2": Kind(lambda: classifier("mobilenet_v2", tf_padding=False)),
    "EfficientNet-B0": Kind(lambda: classifier("efficientnet", **_B0)),
    "RegNetY-400MF": Kind(lambda: classifier("regnet", **_400MF)),
    "DenseNet-121": Kind(dense),
    "GoogLeNet": Kind(inception),
    "ShuffleNetV2": Kind(shuffle),
    "SqueezeNet": Kind(fire),
    "U-Net": Kind(unet, (1, 3, 256, 256)),
    "wav2vec": Kind(speech, (1, 1, 32000)),
}
QUANTIZED = ("ResNet-50", "MobileNetV2")


def module(name: str) -> nn.Module:
    """In eval mode. Its normalizations have seen a batch, so that no activation overflows or dies."""
    torch.manual_seed(0)
    model = NETWORKS[name].make().train()
    for each in model.modules():
        if isinstance(each, nn.Conv2d | nn.Linear):
            each.reset_parameters()
        elif isinstance(each, nn.BatchNorm2d):
            each.momentum = 1.0
            nn.init.constant_(each.weight, 0.5)
            nn.init.constant_(each.bias, 0.25)
    with torch.no_grad():
        model(torch.randn(2, *NETWORKS[name].shape[1:]))
    return model.eval()


def as_onnx(name: str, *, any_size: bool = False) -> Path:
    path, shape = FOLDER / f"{name}{'-any-size' * any_size}.onnx", NETWORKS[name].shape
    if not path.exists():
        free = [dict.fromkeys(range(2, len(shape)), torch.export.Dim.DYNAMIC)] if any_size else None
        program = torch.onnx.export(
            module(name), (torch.randn(shape),), input_names=["x"], dynamic_shapes=free, verbose=False
        )
        FOLDER.mkdir(parents=True, exist_ok=True)
        program.save(path, external_data=False)
    return path


def as_int8(name: str) -> Path:
    """As ONNX Runtime's quantizer leaves it, with a scale for each channel of the weights."""
    from onnxruntime import quantization

    images = list(np.random.default_rng(0).standard_normal((4, *NETWORKS[name].shape), "float32"))

    class Noise(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return {"x": images.pop()} if images else None

    if not (path := FOLDER / f"{name}-int8.onnx").exists():
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(as_onnx(name), path, Noise(), per_channel=True, activation_type=unsigned)
    return path


if __name__ == "__main__":
    print(*map(as_onnx, NETWORKS), *map(as_int8, QUANTIZED), sep="\n")
