"""What living in PyTorch's process takes: its threads, and noticing that a tensor has changed."""

import array
import ctypes
import functools
import os
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from convsmith.runtime import threads
from convsmith.runtime.shim import own_shim

_PROCESS = os.getpid()


@functools.cache
def _openmp() -> Any:
    """`Lender` of runtime/c/team.c, or None if PyTorch was built without OpenMP."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = [getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    addresses = [ctypes.cast(each, ctypes.c_void_p) for each in functions if each]
    return (ctypes.c_void_p * 2)(*addresses) if len(addresses) == 2 else None


class _Borrowing:
    """After each of its operators, PyTorch's threads spin for milliseconds, on the cores that ours would need."""

    def __enter__(self) -> None:
        if torch.get_num_threads() >= threads.count and os.getpid() == _PROCESS:  # OpenMP hangs after fork()
            own_shim().library.convsmith_borrow_threads(_openmp())

    def __exit__(self, *exception: object) -> None:
        own_shim().library.convsmith_borrow_threads(None)


on_pytorchs_threads = _Borrowing()


def fingerprint(tensors: Sequence[Tensor | None]) -> Hashable:
    """Of their contents. Versions won't do: fused optimizers, `.data` and NumPy all write without raising one."""
    forms = tuple([None if each is None else (each.shape, each.stride()) for each in tensors])
    regions, sizes = array.array("q"), iter(_spans(forms))
    for each in tensors:
        if each is not None:
            regions.extend((each.data_ptr(), next(sizes) * each.itemsize))
    start, count = ctypes.c_void_p(regions.buffer_info()[0]), len(regions) // 2
    return forms, own_shim().library.convsmith_fingerprint(start, count, threads.count)


@functools.lru_cache(maxsize=4096)
def _spans(forms: tuple[Any, ...]) -> list[int]:
    """Elements from each tensor's first to its last."""
    known = (zip(*form, strict=True) if 0 not in form[0] else [(0, 1)] for form in forms if form)
    return [1 + sum((size - 1) * stride for size, stride in axes) for axes in known]
