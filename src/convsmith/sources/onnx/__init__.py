"""ONNX models: `model` simplifies one, `convolutions` lists its problems, and `graph` makes a network of it."""
