"""Reading an ONNX model, and rewriting it into the form that planning expects."""
