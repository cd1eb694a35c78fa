"""Rewrites of operators that TensorRT refuses or misreads into standard ones that it takes."""
