"""ONNX in, something runnable out. Nothing here knows of plans."""
