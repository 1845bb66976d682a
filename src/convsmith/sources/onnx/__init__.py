"""ONNX models.

`model` parses one, `reader` translates it into a graph, and `listing` finds its convolutions.
"""
