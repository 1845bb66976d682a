"""ONNX models: `model` simplifies one, `convolutions` lists its problems, and `graph` translates it."""
