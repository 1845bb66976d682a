"""Descriptors, batch files, logs and models, to distinct, counted problems."""
