"""PyTorch models on convsmith's CPU kernels."""

from ._convert import convert, refresh, summary
from ._problems import problems

__all__ = ["convert", "problems", "refresh", "summary"]
