"""Keeps ONNX Runtime's treatment of NaN, in a model that tests for NaN or infinity."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import bodies, name_of, walk
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})

PROPAGATING = ("Clip", "Max", "Min")
"""ONNX Runtime gives NaN for a NaN operand, and an engine may give another operand."""

ERRATIC = """ArgMax ArgMin GRU GlobalMaxPool GridSample Hardmax LRN LSTM MaxPool QuantizeLinear
    RNN ReduceLogSumExp ReduceMax ReduceMin Resize STFT Sign TopK Upsample""".split()
"""What ONNX Runtime makes of NaN or infinity depends on where it lies, or on the type."""


def tested_values(graph: ir.Graph) -> set[str]:
    """The values that the model tests, and those that reach a test with no product between."""
    tested: set[ir.Value | None] = set()
    nodes, before = list(walk(graph))[::-1], -1
    while len(tested) > before:  # a loop carries values backwards too
        before = len(tested)
        for node in nodes:
            inner = bodies(node)
            made = [*node.outputs, *(value for body in inner for value in body.inputs)]
            if _is_test(node) or (node.op_type not in _PRODUCTS and not tested.isdisjoint(made)):
                tested.update(node.inputs, *(body.outputs for body in inner))
        if not tested:
            break
    return {name_of(value) for value in tested if value is not None}


def _is_test(node: ir.Node) -> bool:
    if node.op_type not in _COMPARISONS or len(node.inputs) != 2:
        return node.op_type in ("IsNaN", "IsInf")
    return node.inputs[0] is node.inputs[1] or any(map(_is_infinite, node.inputs))


def _is_infinite(value: ir.Value | None) -> bool:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype not in _FLOATS:
        return False
    return bool(np.isinf(tensor.numpy()).all())


def propagate(e: Emitter) -> Results:
    require(e.model.tests_for_nan and e.dtype(e.input(0)) in _FLOATS)
    sources = e.node.inputs[:1] if e.node.op_type == "Clip" else e.node.inputs
    require(len(e.node.inputs) > 1 or e.node.op_type == "Clip")
    e.mends("the model tests for NaN or infinity, and TensorRT would turn NaN into a number here")
    require(e.opset >= 9)
    y = e.settled(e(e.node.op_type, *e.node.inputs, **e.node.attributes))
    for x in sources:
        y = e("Where", e("IsNaN", x), x, y)
    return [y]


def refuse(e: Emitter) -> Results:
    reaches_test = any(value.name in e.model.tested for value in e.node.outputs)
    if reaches_test and e.dtype(e.input(0)) in _FLOATS:
        e.mends("the model tests its result for NaN or infinity, which TensorRT treats differently")
    raise NotCovered
