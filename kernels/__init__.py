"""The device layer, and the CUDA kernels for operators that TensorRT lacks."""
