"""Runs launch plans: OpenCL's through pyopencl, and CUDA's through the driver."""
