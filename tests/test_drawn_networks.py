"""Seeded random graphs, compared with ONNX Runtime."""

import math
import random

import numpy as np
import pytest
from drawn import seeds
from onnx_models import Builder, checked

ACTIVATIONS = ["Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Gelu", "Elu", "Softplus", "Abs", "Sin"]


class Drawing:
    """Each step takes a tensor and its shape, and returns another."""

    def __init__(self, seed):
        self.net, self.random = Builder(seed, opset=21), random.Random(seed)
        self.pick, self.rank = self.random.choice, self.random.choice([1, 2, 2, 2, 3])
        sizes = [self.random.randint(3, {1: 40, 2: 14, 3: 6}[self.rank]) for _ in range(self.rank)]
        shape = [self.pick([1, 1, 2]), self.pick([1, 3, 4, 8, 12, 20]), *sizes]
        self.tensors = [(self.net.input("x", shape), shape)]

    def model(self, length):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("draw_")]
        for _ in range(length):
            x, shape = self.tensors[-1] if self.random.random() < 0.8 else self.pick(self.tensors)
            self.tensors.append(self.pick([*steps, self.draw_conv, self.draw_activation])(x, shape))
        return self.net.model(*dict.fromkeys([self.tensors[-1][0], self.pick(self.tensors[1:])[0]]))

    def window(self, shape):
        kernel = [self.random.randint(1, min(3, size)) for size in shape[2:]]
        strides = [self.pick([1, 1, 2]) for _ in kernel]
        pads = [self.random.randrange(size) for size in kernel * 2]
        spans = zip(shape[2:], kernel, strides, pads, pads[self.rank :], strict=False)
        return (
            kernel,
            {"strides": strides, "pads": pads},
            [(n + a + b - k) // s + 1 for n, k, s, a, b in spans],
        )

    def draw_conv(self, x, shape):
        kernel, options, sizes = self.window(shape)
        group = self.pick([1, 1, shape[1], math.gcd(shape[1], 4)])
        outputs = group * self.pick([1, 2] if group > 1 else [1, 5, 8, 24])
        return self.net.conv(x, shape[1], outputs, kernel, group, **options), [shape[0], outputs, *sizes]

    def draw_inverted_block(self, x, shape):
        wide, outputs, ones = self.pick([8, 20, 48]), self.pick([3, 8]), [1] * self.rank
        kernel, options, sizes = self.window(shape)
        x = self.net.Relu(self.net.conv(x, shape[1], wide, ones))
        x = self.net.HardSwish(self.net.conv(x, wide, wide, kernel, wide, **options))
        return self.net.conv(x, wide, outputs, ones), [shape[0], outputs, *sizes]

    def draw_transposed_conv(self, x, shape):
        kernel, stride, outputs = self.pick([2, 3]), self.pick([1, 2]), self.pick([2, 8])
        w = self.net.normal(shape[1], outputs, *[kernel] * self.rank) / shape[1]
        sizes = [(size - 1) * stride + kernel for size in shape[2:]]
        return self.net.ConvTranspose(x, w, strides=[stride] * self.rank), [shape[0], outputs, *sizes]

    def draw_pool(self, x, shape):
        kernel, options, sizes = self.window(shape)
        if self.pick([True, False]):
            return self.net.MaxPool(x, kernel_shape=kernel, **options), [*shape[:2], *sizes]
        options["count_include_pad"] = self.pick([0, 1])
        return self.net.AveragePool(x, kernel_shape=kernel, **options), [*shape[:2], *sizes]

    def draw_activation(self, x, shape):
        return getattr(self.net, self.pick(ACTIVATIONS))(x), shape

    def draw_arithmetic(self, x, shape):
        constant = self.net.normal(*(self.pick([1, size]) for size in shape[self.random.randrange(3) :]))
        other = self.pick([constant, *(name for name, other in self.tensors if other == shape)])
        pair = self.random.sample([x, other], 2)
        return getattr(self.net, self.pick(["Add", "Sub", "Mul", "Max"]))(*pair), shape

    def draw_excitation(self, x, shape):
        pool = self.pick([self.net.GlobalAveragePool, self.net.GlobalMaxPool])
        return self.net.Mul(x, self.net.Sigmoid(pool(x))), shape

    def draw_normalization(self, x, shape):
        net, (scale, shift, mean, spread) = self.net, self.net.normal(4, shape[1])
        return self.pick(
            [
                lambda: net.BatchNormalization(x, scale, shift, mean, spread**2 + 0.5),
                lambda: net.InstanceNormalization(x, scale, shift, epsilon=0.1),
                lambda: net.GroupNormalization(
                    x, scale, shift, num_groups=math.gcd(shape[1], 4), epsilon=0.1
                ),
                lambda: net.LayerNormalization(x, *net.normal(2, shape[-1]), epsilon=0.1),
                lambda: net.Softmax(x, axis=self.random.randrange(len(shape))),
            ]
        )(), shape

    def draw_concat(self, x, shape):
        axis = self.pick([1, 1, len(shape) - 1])
        fitting = [t for t in self.tensors if changed(t[1], axis, 0) == changed(shape, axis, 0)]
        parts = self.random.sample([(x, shape), *self.random.choices(fitting, k=2)], self.pick([2, 3]))
        size = sum(part[1][axis] for part in parts)
        return self.net.Concat(*(name for name, _ in parts), axis=axis), changed(shape, axis, size)

    def draw_slice(self, x, shape):
        axis, step = self.random.randrange(1, len(shape)), self.pick([1, 1, 2, -1])
        start, end = self.random.randrange(shape[axis]), step * 10**6
        size = len(range(shape[axis])[start:end:step])
        return self.net.Slice(x, [start], [end], [axis], [step]), changed(shape, axis, size)

    def draw_pad(self, x, shape):
        pads = [0, 0, *(self.random.randrange(min(3, size)) for size in shape[2:])]
        mode, value = self.pick(["constant", "constant", "reflect", "edge"]), self.pick([0.0, 0.0, 1.5])
        return self.net.Pad(x, pads * 2, value, mode=mode), [
            n + 2 * p for n, p in zip(shape, pads, strict=True)
        ]

    def draw_resize(self, x, shape):
        sizes = [*shape[:2], *(self.random.randint(2, min(2 * size, 30)) for size in shape[2:])]
        rule = self.pick(["asymmetric", "half_pixel", "align_corners"])
        return self.net.Resize(x, "", "", sizes, mode="linear", coordinate_transformation_mode=rule), sizes

    def draw_transpose(self, x, shape):
        order = [0, *self.random.sample(range(1, len(shape)), len(shape) - 1)]
        return self.net.Transpose(x, perm=order), [shape[axis] for axis in order]

    def draw_shuffle(self, x, shape):
        groups = math.gcd(shape[1], 4)
        x = self.net.Reshape(x, [shape[0], groups, -1, *shape[2:]])
        return self.net.Reshape(
            self.net.Transpose(x, perm=[0, 2, 1, *range(3, len(shape) + 1)]), shape
        ), shape

    def draw_product(self, x, shape):
        columns = self.pick([3, 16])
        return self.net.MatMul(x, self.net.normal(shape[-1], columns) / np.sqrt(shape[-1])), [
            *shape[:-1],
            columns,
        ]


def changed(shape, axis, size):
    return [*shape[:axis], size, *shape[axis + 1 :]]


@pytest.mark.parametrize("seed", seeds(6, 15))
def test_a_drawn_graph(seed):
    checked(Drawing(seed).model(7), target="generic" if seed % 5 == 4 else "host")
