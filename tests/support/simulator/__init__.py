"""A simulated GPU, with its drivers and TensorRT's runtime. `machine` puts the product on it."""
