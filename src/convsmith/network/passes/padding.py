"""Padding goes into the convolution behind it. Any other is a concatenation around its input."""

import numpy as np

from convsmith.core.graph import Graph, Node, concat, expand, resample, sliced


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
        or np.any(pad["pairs"][:2])
    ):
        return None
    pairs = zip(conv["problem"]._axes, pad["pairs"][2:], x.shape[2:], strict=True)
    axes = [axis._replace(size=size, before=axis.before + before) for axis, (before, _), size in pairs]
    return conv.changed([x], problem=conv["problem"]._with(axes=axes))


def _as_concats(pad: Node, _: Node) -> Node | None:
    if pad.kind != "pad":
        return None
    (x, value), mode = pad.inputs, pad["mode"]
    for axis, (before, after) in reversed(list(enumerate(pad["pairs"]))):
        size = x.shape[axis]
        if mode in ("reflect", "wrap") and max(before, after) >= size:  # it goes round more than once
            x = resample(x, axis, np.pad(np.arange(size), (before, after), mode)[:, None])
            continue
        sources = {
            "constant": (range(0), range(0)),
            "edge": (range(1), range(size - 1, size)),
            "reflect": (range(before, 0, -1), range(size - 2, size - 2 - after, -1)),
            "wrap": (range(size - before, size), range(after)),
        }[mode]
        left, right = (
            expand(sliced(x, axis, kept) if kept else value, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
            for kept, count in zip(sources, (before, after), strict=True)
        )
        x = concat([left, x, right], axis)
    return x
