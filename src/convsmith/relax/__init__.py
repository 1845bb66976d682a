"""convsmith's kernels inside TVM's Relax."""

from ._offload import Offload

__all__ = ["Offload"]
