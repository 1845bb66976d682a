"""Kernels or a network to a deployable folder, and back.

`convsmith.export` is also the function of that name, which the package binds after importing this.
"""
