"""A piece of a compiled graph as a network, which holds its weights and so must notice when they change."""

import copy
import functools
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from convsmith.api.networks import machine_for
from convsmith.core.errors import ArgumentError, Error
from convsmith.graph.views import inverse
from convsmith.network.choices import Choices
from convsmith.network.recipe import in_memory
from convsmith.runtime.network import Network

from ._host import Watch, form_of, on_pytorchs_threads
from ._kernels import Options
from ._reading import read
from ._rerouting import reroute
from ._tracing import memory_order, value_of

FREE_PLANS = 3
PATIENCE = 2.0  # after those plans, weights must last for that many seconds of calls to be planned for


@dataclass
class _Weights:
    fingerprint: int
    network: Network | None = None
    seconds: float = 0.0  # that calls have taken without it


class Frozen:
    def __init__(self, piece: fx.Graph, constants: set[fx.Node], options: Options) -> None:
        self._piece, self._constants, self._options, self._plans = piece, constants, options, 0
        given = list(enumerate(piece.find_nodes(op="placeholder")))
        self._weights = [place for place, node in given if node in constants]
        self._watch = Watch([form_of(value_of(node)) for _, node in given if node in constants])
        self._inputs = {
            n.name: (i, memory_order(value_of(n)) if isinstance(value_of(n), Tensor) else None)
            for i, n in given
        }
        self._outputs = [inverse(memory_order(value_of(node))) for node in piece.output_node().args[0]]
        self._known: Any = WeakIdKeyDictionary()  # modules of one class share a graph, each with its weights
        self._is_refused = False

    def run(self, *args: Any) -> list[Tensor]:
        if self._is_refused:
            return list(self._layer_by_layer(*args))
        weights = [args[place] for place in self._weights]
        with on_pytorchs_threads:
            fingerprint = self._watch.fingerprint(weights)
        known = self._known.get(owner := weights[0] if weights else self)
        if known is None or known.fingerprint != fingerprint:
            known = self._known[owner] = _Weights(fingerprint)
        if not known.network and (self._plans < FREE_PLANS or known.seconds > PATIENCE):
            known.network = self._planned(args)
        if known.network and (results := self._whole(known.network, args)):
            return results
        start, results = time.perf_counter(), list(self._layer_by_layer(*args))
        known.seconds += time.perf_counter() - start
        return results

    def _whole(self, network: Network, args: Any) -> list[Tensor] | None:
        inputs = [
            torch.empty(max(args[place], 0), dtype=torch.uint8)
            if order is None
            else args[place].detach().permute(order).contiguous()
            for place, order in map(self._inputs.__getitem__, network._names)
        ]
        try:
            with on_pytorchs_threads:
                outputs = network(*inputs)
        except ArgumentError:  # a size or a batch that this network can't follow
            return None
        return [
            torch.as_tensor(each).permute(order) for each, order in zip(outputs, self._outputs, strict=True)
        ]

    def _planned(self, args: Any) -> Network | None:
        values = dict(zip(self._piece.find_nodes(op="placeholder"), args, strict=True))
        values = {node: value for node, value in values.items() if node in self._constants}
        for node in self._piece.nodes:
            if node in self._constants and node not in values:
                given, named = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*given, **named)
        self._plans += 1
        try:
            choices = Choices(machine_for("host"), self._options.records_path, self._options.fast_math)
            return in_memory(functools.partial(read, self._piece, values), choices)
        except Error as error:
            warnings.warn(
                f"part of the graph runs layer by layer, and not as a network: {error}", stacklevel=2
            )
            self._is_refused = True
            return None

    @functools.cached_property
    def _layer_by_layer(self) -> Any:
        piece = copy.deepcopy(self._piece)
        reroute(piece, self._options, keeps=True)
        return fx.GraphModule(torch.nn.Module(), piece).forward
