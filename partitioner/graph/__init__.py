"""The model in memory, on onnx-ir: its nodes, their sizes, and writing them out again."""
