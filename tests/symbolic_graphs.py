"""Seeded ONNX graphs whose batch, height and width are all symbols.

Every tensor between steps has four channels.
"""

import random
import warnings

import numpy as np
from onnx_models import Builder, assert_close, expected

import convsmith as cs

TYPICAL, FAR = (1, 4, 12, 10), 2**62


class SymbolicDrawing:
    def __init__(self, seed, steps=3):
        self.random, self.net = random.Random(seed), Builder(seed)
        x = self.net.input("x", ["N", 4, *self.pick([("H", "W"), ("?", "?"), (None, None)])])
        for name in self.random.choices([name for name in dir(self) if name.startswith("draw_")], k=steps):
            x = getattr(self, name)(self.net, x)
        self.model = self.net.model(x)
        self.shapes = [TYPICAL, (1, 4, 1, 1), (3, 4, *TYPICAL[2:])]
        self.shapes += [
            (batch, 4, self.random.randint(2, 21), self.random.randint(2, 21)) for batch in (1, 1, 2, 5)
        ]

    def pick(self, choices):
        return self.random.choice(choices)

    def size(self, x, axis):
        return self.net.Slice(self.net.Shape(x), [axis], [axis + 1])

    def draw_slice(self, net, x):
        start, end, step = self.pick(
            [(-3, FAR, 1), (1, -1, 1), (0, -2, 2), (-7, 5, 1), (-1, -FAR, -1), (-2, 0, -2)]
        )
        return net.Slice(x, [start], [end], [self.pick([2, 3])], [step])

    def draw_slice_by_size(self, net, x):
        axis = self.pick([2, 3])
        half = net.Div(self.size(x, axis), [2])
        return net.Slice(
            x, *self.pick([(half, [FAR]), ([0], net.Add(half, [1])), (net.Neg(half), [FAR])]), [axis]
        )

    def draw_pad_to_a_multiple(self, net, x):
        multiple = self.pick([2, 4, 5])
        rests = (
            net.Mod(net.Sub([multiple], net.Mod(self.size(x, axis), [multiple])), [multiple])
            for axis in (2, 3)
        )
        return net.Pad(
            x, net.Concat([0] * 6, *rests, axis=0), mode=self.pick(["constant", "edge", "reflect"])
        )

    def draw_pad_in_floats(self, net, x):
        width = net.Cast(self.size(x, 3), to=1)
        rest = net.Sub(net.Mul(net.Ceil(net.Div(width, [3.0])), [3.0]), width)
        return net.Pad(x, net.Concat([0, 0, 0, 1, 0, 0, 0], net.Cast(rest, to=7), axis=0))

    def draw_across_the_batch(self, net, x):
        return self.pick(
            [
                lambda: net.Sub(x, net.ReduceMean(x, [0])),
                lambda: net.Softmax(x, axis=0),
                lambda: net.Slice(x, [0], [2], [0]),
                lambda: net.Add(x, net.Slice(x, [-1], [-FAR], [0], [-1])),
                lambda: net.Div(x, net.Cast(self.size(x, 0), to=1)),
                lambda: net.Concat(x, net.Relu(x), axis=0),
                lambda: net.CumSum(x, np.array(0)),
                lambda: net.Transpose(x, perm=[2, 1, 0, 3]),
                lambda: net.Reshape(net.Squeeze(net.Relu(x)), net.Shape(x)),
                lambda: net.Einsum(
                    net.Einsum(x, net.Tanh(x), equation="nchw,mchw->nm"), x, equation="nm,mchw->nchw"
                ),
            ]
        )()

    def draw_convolution(self, net, x):
        return self.pick(
            [
                lambda: net.Relu(net.conv(x, 4, 4, (1, 1))),
                lambda: net.conv(x, 4, 4, group=4),
                lambda: net.conv(x, 4, 4, (3, 1), strides=[2, 1]),
                lambda: net.ConvTranspose(x, net.normal(4, 4, 1, 2), strides=[1, 2]),
            ]
        )()

    def draw_pool(self, net, x):
        options = {
            "kernel_shape": [2, 3],
            "strides": [2, self.pick([1, 2])],
            "pads": [1] * 4,
            "ceil_mode": self.pick([0, 1]),
        }
        return self.pick([net.MaxPool, net.AveragePool])(x, **options)

    def draw_resize(self, net, x):
        options = {"mode": self.pick(["nearest", "linear"])}
        options["coordinate_transformation_mode"] = self.pick(["half_pixel", "asymmetric", "align_corners"])
        if self.pick([True, False]):
            # No scale is below 1, since ONNX Runtime crashes where that leaves nothing.
            return net.Resize(x, "", [1, 1, self.pick([1, 2, 1.25]), self.pick([1.5, 2, 1.3])], **options)
        height = self.pick([self.size(x, 3), [7]])
        return net.Resize(
            x,
            "",
            "",
            net.Concat(self.size(x, 0), [4], height, net.Add(self.size(x, 3), [2]), axis=0),
            **options,
        )

    def draw_attention(self, net, x):
        tokens = net.Transpose(net.Reshape(x, [0, 4, -1]), perm=[0, 2, 1])
        weights = net.Softmax(
            net.Div(net.MatMul(tokens, net.Transpose(net.Tanh(tokens), perm=[0, 2, 1])), 2.0)
        )
        return net.Reshape(net.Transpose(net.MatMul(weights, tokens), perm=[0, 2, 1]), net.Shape(x))

    def draw_positions(self, net, x):
        places = net.Range(np.array(0), net.Squeeze(self.size(x, 3), [0]), np.array(1))
        return self.pick(
            [
                lambda: net.Add(x, net.Sin(net.Cast(places, to=1))),
                lambda: net.Where(net.Less(places, net.Div(self.size(x, 3), [2])), x, -1.0),
                lambda: net.Gather(x, net.Div(places, [2]), axis=3),
                lambda: net.Gather(x, [-1, 0, 0], axis=self.pick([2, 3])),
                lambda: net.Add(x, net.Expand([0.5], net.Shape(x))),
            ]
        )()

    def draw_statistics(self, net, x):
        return self.pick(
            [
                lambda: net.InstanceNormalization(x, *net.normal(2, 4), epsilon=0.1),
                lambda: net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x))),
                lambda: net.Softmax(x, axis=self.pick([1, 2, 3])),
                lambda: net.Sub(x, net.ReduceMax(x, [self.pick([1, 2, 3])])),
            ]
        )()

    def draw_movement(self, net, x):
        return self.pick(
            [
                lambda: net.Transpose(x, perm=[0, 1, 3, 2]),
                lambda: net.Concat(x, net.Neg(x), axis=self.pick([2, 3])),
                lambda: net.Tile(x, [1, 1, 1, 2]),
                lambda: net.Tile(net.DepthToSpace(x, blocksize=2), [1, 4, 1, 1]),
                lambda: net.Reshape(
                    net.Transpose(net.Reshape(x, [0, 2, 2, -1]), perm=[0, 2, 1, 3]), net.Shape(x)
                ),
            ]
        )()

    def outcomes(self):
        """Checks each shape that ONNX Runtime takes.

        Yields who answered it: "own", "onnxruntime" or "refused".
        """
        network = None
        for shape in self.shapes:
            x = self.net.normal(*shape).astype("float32")
            try:
                wanted = expected(self.model, {"x": x})
            except Exception:  # the model doesn't take that size
                if shape == TYPICAL:
                    return
                continue
            try:
                network = network or cs.compile_network(
                    self.model, input_shapes={"x": TYPICAL}, any_size=True
                )
                with warnings.catch_warnings(record=True, action="always") as said:
                    found = network(x)
            except cs.Error as error:
                yield f"refused {shape}: {error}"
                continue
            assert_close(found, wanted, 2e-4)
            yield "onnxruntime" if said or not network._plan.is_one_program else "own"
