"""Tensors as callers pass them: types, ranges, feeds, and how two results compare."""
