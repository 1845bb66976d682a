"""Puts operands back in main memory, where a network's other layers or a busy neighbour leave them."""

import ctypes
import platform

import numpy as np

from ..runtime import arrays
from ..runtime.shim import own_shim

CAN_EVICT = platform.machine() == "x86_64"


def evict(array: np.ndarray) -> None:
    own_shim().library.convsmith_evict(ctypes.c_void_p(arrays.address(array)), ctypes.c_size_t(array.nbytes))
