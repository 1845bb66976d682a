"""Padding goes into the convolution behind it. Any other is a concatenation around its input."""

import numpy as np

from convsmith.core.graph import Graph, Node, Run, concat, expand, resample, sliced
from convsmith.core.sizes import is_bounded, is_open


def absorb_padding(graph: Graph) -> Graph:
    return graph.rewritten(_into_convolution).rewritten(_as_concats)


def _into_convolution(conv: Node, _: Node) -> Node | None:
    if conv.kind != "conv" or conv.inputs[0].kind != "pad" or conv["problem"].direction != "forward":
        return None
    pad, zero = conv.inputs[0], conv["quant"].x_zero_point if "quant" in conv.attributes else 0
    x, value = pad.inputs
    if (
        pad["mode"] != "constant"
        or value.kind != "constant"
        or value["value"] != zero
        or any(map(any, pad["pairs"][:2]))
        or any(is_open(before) and not is_bounded(before) for before, _ in pad["pairs"])
    ):
        return None
    pairs = zip(
        (axis.unsettled() for axis in conv["problem"]._axes), pad["pairs"][2:], x.shape[2:], strict=True
    )
    axes = [
        axis._replace(size=size, before=axis.before + before).settled() for axis, (before, _), size in pairs
    ]
    return conv.changed([x], problem=conv["problem"]._with(axes=axes))


def _as_concats(pad: Node, _: Node) -> Node | None:
    if pad.kind != "pad":
        return None
    (x, value), mode = pad.inputs, pad["mode"]
    for axis, (before, after) in reversed(list(enumerate(pad["pairs"]))):
        size = x.shape[axis]
        if (
            mode in ("reflect", "wrap") and not is_open(size, before, after) and max(before, after) >= size
        ):  # it goes round more than once
            x = resample(x, axis, np.pad(np.arange(size), (before, after), mode)[:, None])
            continue
        sources = {
            "constant": (Run(0, 0), Run(0, 0)),
            "edge": (Run(0, 1), Run(size - 1, 1)),
            "reflect": (Run(before, before, -1), Run(size - 2, after, -1)),
            "wrap": (Run(size - before, before), Run(0, after)),
        }[mode]
        left, right = (
            expand(
                sliced(x, axis, kept) if kept.length else value,
                (*x.shape[:axis], count, *x.shape[axis + 1 :]),
            )
            for kept, count in zip(sources, (before, after), strict=True)
        )
        x = concat([left, x, right], axis)
    return x
