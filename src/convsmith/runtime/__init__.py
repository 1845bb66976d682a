"""Loads and calls built kernels. Needs only NumPy."""
