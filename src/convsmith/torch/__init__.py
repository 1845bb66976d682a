"""PyTorch models on convsmith's CPU kernels."""

from ._convert import convert, refresh, revert
from ._problems import problems
from ._summary import summary

__all__ = ["convert", "problems", "refresh", "revert", "summary"]
