"""Functions from graph to graph, one a file. Only `bands`, which comes last, depends on the machine."""

from convsmith.core.graph import Graph

from .concats import share_concats
from .folding import fold_scales
from .fusion import fuse
from .hoisting import hoist_maps
from .padding import absorb_padding
from .quantization import keep_in_8_bits, spell_out_quantization

PASSES = (
    keep_in_8_bits,
    spell_out_quantization,
    absorb_padding,
    hoist_maps,
    fold_scales,
    share_concats,
    fuse,
)


def optimized(graph: Graph) -> Graph:
    for step in PASSES:
        graph = step(graph)
    return graph
