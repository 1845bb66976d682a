"""`torch.compile(model, backend="convsmith")`, which PyTorch finds by its entry point."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.nn import functional

from ._pieces import with_networks
from ._reading import is_float32
from ._rerouting import reroute


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Inference goes to networks. With gradients, convolutions go to our kernels and the rest to Inductor."""
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    if any(isinstance(each, Tensor) and each.grad_fn is not None for each in values):
        return compile_fx(module, example_inputs, config_patches={"post_grad_custom_pre_pass": _Rerouting()})
    _keep_interpolation_whole(module)
    return aot_autograd(fw_compiler=_for_inference)(module, example_inputs)


class _Rerouting(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        reroute(graph, keeps=False)

    def uuid(self) -> Any:
        """For Inductor's cache."""
        return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))


def _for_inference(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    known = TracingContext.get().fw_metadata
    weights = set(known.static_input_indices) - set(known.mutated_inp_runtime_indices)
    return make_boxed_func(with_networks(module, weights).forward)


def _keep_interpolation_whole(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        given = inspect.signature(functional.interpolate).bind(*node.args, **node.kwargs).arguments
        x, result = given["input"], node.meta.get("example_value")
        sizes = [given.get(name) for name in ("size", "scale_factor")]
        is_plain = is_float32(result) and not torch._C._functorch.is_functorch_wrapped_tensor(result)
        is_plain = is_plain and not (given.get("recompute_scale_factor") or given.get("antialias"))
        numbers = [
            each if isinstance(each, list | tuple | None) else [each] * (result.dim() - 2) for each in sizes
        ]
        if (
            is_plain
            and not isinstance(sizes[0], fx.Node)
            and all(type(n) in (int, float) for n in numbers[1] or ())
        ):
            node.target, node.kwargs = torch.ops.convsmith.interpolate.default, {}
            node.args = x, *numbers, given.get("mode", "nearest"), given.get("align_corners")
    module.recompile()
