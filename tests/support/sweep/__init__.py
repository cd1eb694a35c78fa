"""Generated single-operator models, on ONNX Runtime and through TensorRT's parsed networks."""
