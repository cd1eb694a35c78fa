"""Operators whose expansion by TensorRT's parser overflows, underflows or drops a step."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import constant
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_WITHOUT_AXES = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


def in_float32(e: Emitter) -> Results:
    """ONNX Runtime computes these in float32, and rounds once."""
    given = [value for value in e.node.inputs if value is not None]
    require(any(e.dtype(value) == _HALF for value in given))
    e.mends("TensorRT rounds or overflows in the middle of this operator's float16 form")
    result = e.dtype(e.node.outputs[0])
    require(result in (_FLOAT, _HALF) and len(e.node.outputs) == 1)
    inputs = [e.cast(v, _FLOAT) if v and e.dtype(v) == _HALF else v for v in e.node.inputs]
    y = e(e.node.op_type, *inputs, **e.node.attributes)
    return [y if result == _FLOAT else e.cast(y, _HALF)]


def long_half_forms(e: Emitter) -> Results:
    """Their usual forms are one step, and keep the speed of float16."""
    scaled = e.node.op_type == "Gemm" and e.attribute("alpha", 1.0) != 1
    require(scaled or (e.node.op_type == "Sum" and len(e.node.inputs) > 2))
    return in_float32(e)


def log_softmax(e: Emitter) -> Results:
    require(e.dtype(x := e.input(0)) == _FLOAT)
    e.mends("TensorRT takes the logarithm of a Softmax, which underflows to minus infinity")
    axis = e.attribute("axis", -1 if e.opset >= 13 else 1)
    axes = [axis] if e.opset >= 13 else list(range(axis % e.rank(x), e.rank(x)))
    shifted = e("Sub", x, e.settled(e.reduce("ReduceMax", x, axes)))
    return [e("Sub", shifted, e("Log", e.reduce("ReduceSum", e("Exp", shifted), axes)))]


def log_sum_exp(e: Emitter) -> Results:
    """Classic TensorRT does not subtract the maximum. TensorRT-RTX does, even an infinite one."""
    require(e.dtype(x := e.input(0)) == _FLOAT)
    e.mends("TensorRT's ReduceLogSumExp can overflow")
    largest = float(np.finfo(np.float32).max)

    def reduced(op: str, value: ir.Value, keepdims: int) -> ir.Value:
        return e.reduce(op, value, _axes(e), keepdims=keepdims)

    peak = e.clip(e.settled(reduced("ReduceMax", x, 1)), -largest, largest)
    total = reduced("ReduceSum", e("Exp", e("Sub", x, e.settled(peak))), 1)
    y = e("Add", e("Log", total), peak)
    return [y if e.attribute("keepdims", 1) else reduced("ReduceSum", y, 0)]


def without_axes(e: Emitter) -> Results:
    """With `noop_with_empty_axes`, only the reduction is skipped, not the steps around it."""
    require(e.attribute("noop_with_empty_axes") and not _axes(e))
    require(e.node.op_type != "ReduceLogSum" or e.dtype(e.input(0)) in (_FLOAT, _HALF))
    e.mends("with no axes, TensorRT also skips the steps around the reduction")
    x, op = e.input(0), e.node.op_type
    return [e("Mul", x, x) if op == "ReduceSumSquare" else e(_WITHOUT_AXES.get(op, "Identity"), x)]


def _axes(e: Emitter) -> list[int]:
    if (axes := e.optional(1)) is None or e.dims(axes) == (0,):
        return list(e.attribute("axes", ()))
    return list(e.numbers(axes))


def global_lp_pool(e: Emitter) -> Results:
    require(e.attribute("p", 2) % 2)
    e.mends("TensorRT's GlobalLpPool omits the absolute value")
    return [e.settled(e("GlobalLpPool", e("Abs", e.input(0)), **e.node.attributes))]


def mean_variance(e: Emitter) -> Results:
    require(e.dtype(x := e.input(0)) == _FLOAT)
    e.mends("TensorRT adds an epsilon to the variance, and ONNX Runtime does not")
    e.covers("axes")
    axes = [axis for axis in e.attribute("axes", (0, 2, 3)) if axis < e.rank(x)]
    centred = e("Sub", x, e.reduce("ReduceMean", x, axes))
    return [e("Div", centred, e("Sqrt", e.reduce("ReduceMean", e("Mul", centred, centred), axes)))]


def group_norm(e: Emitter) -> Results:
    if e.attribute("stash_type", _FLOAT) != _FLOAT:
        e.mends("TensorRT and ONNX Runtime round at different steps under this stash_type")
        raise NotCovered
    require(e.attribute("num_groups") == 1)
    e.mends("with one group, TensorRT normalises each channel by itself")
    shape = e.const([-1] + [1] * (e.rank(x := e.input(0)) - 2))
    scale, bias = (e("Reshape", e.input(index), shape) for index in (1, 2))
    return [e("LayerNormalization", x, scale, bias, axis=1, epsilon=e.attribute("epsilon", 1e-5))]


def stash_type(e: Emitter) -> Results:
    require(e.attribute("stash_type", _FLOAT) != _FLOAT and len(e.node.outputs) == 1)
    e.mends("ONNX Runtime normalises in float32 whatever stash_type says, and TensorRT obeys it")
    return e.amended(stash_type=_FLOAT)


def batch_norm(e: Emitter) -> Results:
    """The four parameters become a scale and a shift, worked out in float64."""
    types = [e.dtype(value) for value in e.node.inputs]
    require((e.halving or _HALF in types) and {*types} <= {_FLOAT, _HALF})
    require(len(e.node.outputs) == 1 and not e.attribute("training_mode"))
    arrays = [constant(value) for value in e.node.inputs[1:]]
    require(all(array is not None for array in arrays))
    scale, bias, mean, variance = (np.asarray(array, np.float64) for array in arrays)
    require(len({scale.shape, bias.shape, mean.shape, variance.shape}) == 1)
    dtype = e.float_type()
    with np.errstate(all="ignore"):
        scale = scale / np.sqrt(variance + e.attribute("epsilon", 1e-5))
        folded = np.array([scale, bias - mean * scale, 0 * mean, 0 * mean + 1], dtype)
    require(np.isfinite(folded).all())
    e.mends("TensorRT rounds the epsilon to float16, so a small variance gives NaN")
    y = e.amended([e.input(0), *(e.const(row, dtype) for row in folded)], epsilon=0.0)[0]
    return [e.settled(y)]


def clip(e: Emitter) -> Results:
    if e.opset < 11:
        require(e.attribute("min", -math.inf) > (high := e.attribute("max", math.inf)))
    else:
        require(e.numbers(e.input(1)) > e.numbers(e.input(2)))
    e.mends("with min above max, TensorRT's Clip gives min, and ONNX's gives max")
    return e.amended(min=high) if e.opset < 11 else e.amended([e.input(0), *[e.input(2)] * 2])


def float_mod(e: Emitter) -> Results:
    """The formula is exact only for a divisor that is a power of two."""
    require(e.dtype(e.input(0)) in (_FLOAT, _HALF))
    divisor = constant(e.input(1))
    if divisor is None or not ((abs(divisor) >= 1) & (abs(np.frexp(divisor)[0]) == 0.5)).all():
        e.mends("TensorRT computes x - d * trunc(x / d), which can be off by a whole d")
    raise NotCovered


def float_range(e: Emitter) -> Results:
    """The two counts agree if the step has few binary digits."""
    require(e.dtype(e.input(0)) in (_FLOAT, _HALF))
    step = constant(e.input(2))
    if step is None or (np.frexp(step)[0] * 256 % 1).any():
        e.mends("TensorRT counts the elements in float32, and can find one fewer than ONNX Runtime")
    raise NotCovered


def power(e: Emitter) -> Results:
    """float32 holds no odd number past 2**24. ONNX Runtime's float64 holds none past 2**53."""
    x, exponent = e.input(0), e.input(1)
    require(e.dtype(x) == _FLOAT and e.dtype(exponent) in (ir.DataType.INT32, ir.DataType.INT64))
    known = constant(exponent)
    require(known is None or (np.abs(known.astype(np.float64)) > 2**24).any())
    e.mends("TensorRT rounds an integer exponent to float32, which can change the sign")
    zero, two = (e.const(number, e.numpy_type(exponent)) for number in (0, 2))
    even = e("Equal", e("Mod", exponent, two), zero)
    if e.dtype(exponent) == ir.DataType.INT64:
        even = e("Or", even, e("Greater", e("Abs", exponent), e.const(2**53)))
    y = e("Pow", x, e.cast(exponent, _FLOAT))
    keeps_sign = e("Or", even, e("Not", e("Less", x, e.number(0))))
    return [e("Where", keeps_sign, y, e("Neg", e("Abs", y)))]
