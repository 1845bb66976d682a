"""The algorithms: one a file, each with its refusals, knobs, default and schedule."""
