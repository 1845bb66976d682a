"""convsmith compiles convolutions, and networks made of them, for one machine.

The names below are the public interface. So are `convsmith.torch` and `convsmith.relax`; every other
submodule is private.
"""

import importlib

from .api.functions import conv, conv_backward_data, conv_backward_weight, conv_transpose
from .api.kernels import algorithms, compile, export, load, tune
from .api.networks import compile_network
from .core.errors import Error
from .core.problem import Problem
from .core.quant import Quant
from .runtime.kernel import Kernel
from .runtime.network import Network
from .runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Kernel",
    "Network",
    "Problem",
    "Quant",
    "algorithms",
    "compile",
    "compile_network",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "conv_transpose",
    "export",
    "get_num_threads",
    "load",
    "set_num_threads",
    "tune",
]


def __getattr__(name: str) -> object:
    """These import PyTorch or TVM, so they wait until they are asked for."""
    if name not in ("relax", "torch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"convsmith.{name}")
