"""Grouping on integer graphs. Nothing here knows of ONNX or TensorRT."""
