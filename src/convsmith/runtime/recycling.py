"""Memory for large results, which serves again once the caller has dropped them.

The C library keeps small blocks for reuse, but maps each large one anew. The first touch of those pages can
take longer than a light network does.
"""

import collections
import math
import weakref

import numpy as np

from . import arrays

LARGE_BYTES = 32 << 20  # glibc keeps no larger block


class Recycler:
    """It keeps the memory of the last array that was dropped."""

    def __init__(self) -> None:
        self._spare = collections.deque[np.ndarray](maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < LARGE_BYTES:
            return arrays.empty(shape, dtype)
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or not size <= len(block) <= 2 * size:
            block = arrays.empty((size,), "uint8")
        lease = np.frombuffer(block.data, "uint8")  # every view of the result keeps this alive
        weakref.finalize(lease, self._spare.append, block).atexit = False
        return np.ndarray(shape, dtype, lease)
