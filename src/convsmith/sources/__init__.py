"""Descriptors and batch files, to distinct, counted problems."""
