"""Puts operands back in main memory, where a network's other layers or a busy neighbour leave them."""

import ctypes
import functools
import platform
import tempfile
from pathlib import Path

import numpy as np

from convsmith.runtime import arrays
from convsmith.runtime.toolchain import link

CAN_EVICT = platform.machine() == "x86_64"


def evict(array: np.ndarray) -> None:
    _library().evict(ctypes.c_void_p(arrays.address(array)), ctypes.c_size_t(array.nbytes))


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        link([Path(__file__).with_name("evict.c")], path := Path(folder, "evict.so"))
        return ctypes.CDLL(str(path))
