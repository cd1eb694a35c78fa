"""Turns dynamically quantised operators back into float ones, with dequantised weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from partitioner.model.graph import attribute, constant, operand, producer
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require


def rescaled_product(e: Emitter) -> Results:
    """Mul(Cast(MatMulInteger or ConvInteger), Mul(input scale, weight scale)), met at the Mul."""
    operands = [e.input(0), e.input(1)]
    cast, scales = operands if producer(operands[0], "Cast") else operands[::-1]
    product = _producer(_producer(cast, "Cast").inputs[0], "MatMulInteger", "ConvInteger")
    x, x_scale = _unquantised(product.inputs[0], operand(product, 2))
    factors = list(_producer(scales, "Mul").inputs)
    require(x_scale in factors)
    factors.remove(x_scale)
    if product.op_type == "ConvInteger":
        weights = _weights(product.inputs[1], factors[0], operand(product, 3), axis=0)
        return [e("Conv", x, e.const(weights, weights.dtype), **product.attributes)]
    return [e("MatMul", x, _right_operand(e, product.inputs[1], factors[0], operand(product, 3)))]


def dynamic_quantize_matmul(e: Emitter) -> Results:
    weights = _right_operand(e, e.input(1), e.input(2), e.optional(3))
    return [e.add(e("MatMul", e.input(0), weights), e.optional(4))]


def matmul_integer_to_float(e: Emitter) -> Results:
    x, x_scale = _unquantised(e.input(0), e.optional(4))
    require(x_scale is e.input(2))
    weights = _right_operand(e, e.input(1), e.input(3), e.optional(5))
    return [e.add(e("MatMul", x, weights), e.optional(6))]


def dynamic_quantize_lstm(e: Emitter) -> Results:
    matrices = []
    for index, scale in ((1, 8), (2, 10)):  # stored as [direction, input, 4 * hidden]
        stored, factor, zero = (_constant(e.input(i)) for i in (index, scale, scale + 1))
        factor, zero = (part.reshape(len(stored), 1, -1) for part in (factor, zero))
        weights = (stored.astype(np.float32) - zero) * factor
        matrices.append(e.const(weights.transpose(0, 2, 1), np.float32))
    inputs = [e.input(0), *matrices, *e.node.inputs[3:8]]
    return e.many("LSTM", inputs, dict(e.node.attributes), len(e.node.outputs))


def dequantize_linear(e: Emitter) -> Results:
    """Of a Gather from a quantised table, or of weights that TensorRT cannot dequantise itself."""
    e.covers("axis")
    x, scale, zero = e.input(0), e.input(1), e.optional(2)
    if x.const_value is not None:
        require(
            x.const_value.dtype != ir.DataType.INT8 or (zero is not None and _constant(zero).any())
        )
        weights = _weights(x, scale, zero, e.attribute("axis", 1))
        return [e("Identity", e.const(weights, weights.dtype))]
    gather = _producer(x, "Gather")
    require(_constant(scale).size == 1)
    table = _weights(gather.inputs[0], scale, zero, axis=0)
    return [
        e(
            "Gather",
            e.const(table, table.dtype),
            gather.inputs[1],
            axis=attribute(gather, "axis", 0),
        )
    ]


def _right_operand(
    e: Emitter, quantised: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None
) -> ir.Value:
    if producer(quantised, "DynamicQuantizeLinear"):
        value, own_scale = _unquantised(quantised, zero)
        require(own_scale is scale)
        return value
    weights = _weights(quantised, scale, zero, axis=-1)
    return e.const(weights, weights.dtype)


def _unquantised(quantised: ir.Value | None, zero: ir.Value | None) -> tuple[ir.Value, ir.Value]:
    """The float input of a DynamicQuantizeLinear, and the scale that it computes."""
    node = _producer(quantised, "DynamicQuantizeLinear")
    source = node.inputs[0]
    if source is None or quantised is not node.outputs[0] or zero is not node.outputs[2]:
        raise NotCovered
    return source, node.outputs[1]


def _weights(
    quantised: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None, axis: int
) -> NDArray[Any]:
    stored, factor = _constant(quantised), _constant(scale)
    offset = np.zeros(()) if zero is None else _constant(zero)
    require(stored.dtype.kind in "iu" and factor.dtype.kind == "f")
    parts = []
    for part in (offset, factor):
        shape = [1] * stored.ndim
        if part.size > 1:
            require(part.size == stored.shape[axis] == max(part.shape))
            shape[axis] = -1
        parts.append(part.reshape(shape).astype(np.float32))
    return np.asarray((stored.astype(np.float32) - parts[0]) * parts[1], factor.dtype)


def _producer(value: ir.Value | None, *ops: str) -> ir.Node:
    if (node := producer(value, *ops)) is None:
        raise NotCovered
    return node


def _constant(value: ir.Value | None) -> NDArray[Any]:
    if (array := constant(value)) is None:
        raise NotCovered
    return array
