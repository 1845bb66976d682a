"""Scheduled TIR to OpenCL or CUDA source, and a launch plan.

`statements` walks a nest and places barriers, `expressions` unrolls and vectorizes while it folds the
conditions that it can decide, and a dialect, `opencl` or `cuda`, spells the result.
"""
