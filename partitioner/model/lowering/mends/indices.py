"""Operators whose indices, counts or axes TensorRT reads in another way than ONNX Runtime."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import constant, is_always_true
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require

_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1


def _is_wide(e: Emitter, value: ir.Value | None) -> bool:
    """Whether it may hold a number that int32 cannot."""
    known = constant(value)
    narrow = known is not None and ((known >= -_INT32_MAX) & (known <= _INT32_MAX)).all()
    return e.dtype(value) == ir.DataType.INT64 and not narrow


def _clamped(e: Emitter, value: ir.Value, low: int, high: int) -> ir.Value:
    """Integer Min and Max came only with opset 12."""
    require(e.opset >= 9)
    value = e("Where", e("Less", value, e.const(low)), e.const(low), value)
    return e("Where", e("Greater", value, e.const(high)), e.const(high), value)


def one_hot(e: Emitter) -> Results:
    require(_is_wide(e, e.input(0)))
    e.mends("TensorRT cuts the indices to int32")
    indices = _clamped(e, e.input(0), -_INT32_MAX, _INT32_MAX)
    return [e.settled(e.amended([indices, *e.node.inputs[1:]])[0])]


def loop(e: Emitter) -> Results:
    count, condition, *carried = e.node.inputs
    if condition is None and not is_always_true(e.attribute("body")):
        e.mends("with no condition input, TensorRT ignores the body's; ONNX Runtime obeys it")
        condition = e.const(True, bool)
    if count is not None and (_is_wide(e, count) or e.numbers(count)[0] < 0):
        e.mends("TensorRT cuts the trip count to int32")
        count = _clamped(e, count, 0, _INT32_MAX)
    require(e.fault)
    results = e.amended([count, condition, *carried])
    e.settled(results[0])
    return results


def backward_slice(e: Emitter) -> Results:
    ends, steps = e.input(2), e.input(4)
    known_ends, known_steps = constant(ends), constant(steps)
    require(known_steps is None or (known_steps < 0).any())
    require(known_ends is None or np.isin(known_ends, [_INT32_MAX, _INT64_MAX]).any())
    if known_ends is not None and known_steps is not None:
        require((np.isin(known_ends, [_INT32_MAX, _INT64_MAX]) & (known_steps < 0)).any())
    e.mends("ONNX Runtime reads a backward Slice to the largest integer as one to the start")
    require(e.opset >= 11)
    dtype = e.numpy_type(ends)
    last = e("Equal", ends, e.const(_INT32_MAX, dtype))
    if dtype == np.int64:
        last = e("Or", last, e("Equal", ends, e.const(_INT64_MAX)))
    backward = e("And", last, e("Less", steps, e.const(0, dtype)))
    ends = e("Where", backward, e.const(-_INT32_MAX, dtype), ends)
    return [e.settled(e.amended([e.input(0), e.input(1), ends, e.optional(3), steps])[0])]


def wrapping_pad(e: Emitter) -> Results:
    require(e.attribute("mode") == "wrap")
    pads = e.input(1)
    require(pads.const_value is None or min(e.numbers(pads), default=0) < 0)
    e.mends("with a negative pad, TensorRT wraps around to what ONNX Runtime has cropped")
    x, zero, axes = e.input(0), e.const(0), e.optional(3)
    rest = [] if axes is None else [None, axes]
    crops = e("Where", e("Less", pads, zero), pads, zero)
    cropped = e("Pad", x, crops, *rest)
    return [e.settled(e("Pad", cropped, e("Sub", pads, crops), *rest, mode="wrap"))]


def squeeze(e: Emitter) -> Results:
    axes = e.optional(1)
    require(e.dims(axes) == (0,) if axes else not e.attribute("axes", [0]))
    e.mends("with an empty list of axes, ONNX Runtime squeezes them all, and TensorRT none")
    return e.amended([e.input(0)], axes=None)


def top_k(e: Emitter) -> Results:
    if not e.attribute("sorted", 1):
        e.mends("with sorted=0, ONNX Runtime leaves the results in an order of its own")
    raise NotCovered


def dropout(e: Emitter) -> Results:
    """Before opset 12, ONNX Runtime's mask is all zeros."""
    require(len(e.node.outputs) > 1 and e.node.outputs[1].name)
    require(e.optional(2) is None or not any(e.numbers(e.input(2))))
    e.mends("TensorRT's mask is x == x")
    require(e.opset >= 10)
    fill = e.const(e.opset >= 12, bool)
    return [e("Identity", e.input(0)), e("Expand", fill, e("Shape", e.input(0)))]
