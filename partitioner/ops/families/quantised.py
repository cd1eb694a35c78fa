"""Quantised operators, and how `--dequantize` turns them back into float ones."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from partitioner.engines.request import Inexact
from partitioner.graph.nodes import attribute, constant, operand, producer
from partitioner.ops import rewrites
from partitioner.ops.emit import Declined, Emitter, NewValues, require
from partitioner.ops.families.convolutions import conv_shape, conv_work
from partitioner.ops.families.products import matmul_shape, matmul_work
from partitioner.ops.families.recurrent import recurrent_work
from partitioner.ops.operands import same_shape
from partitioner.ops.spec import MICROSOFT, OpSpec, Trait, supported, trust_fully
from partitioner.ops.windows import trust_windows


def _by_signs(node: ir.Node, operand: ir.Value) -> Hashable:
    """The parser wants a scale to be positive, and a zero point to be zero."""
    if node.op_type == "DequantizeLinear" and operand is node.inputs[0]:
        return "weights"
    array = np.asarray(constant(operand), np.float32)
    return bool((array > 0).all()), bool(array.any())


def rescaled_product(e: Emitter) -> NewValues | None:
    """Mul(Cast(MatMulInteger or ConvInteger), Mul(input scale, weight scale)), met at the Mul."""
    operands = [e.input(0), e.input(1)]
    converted, both = operands if producer(operands[0], "Cast") else operands[::-1]
    cast, scales = producer(converted, "Cast"), producer(both, "Mul")
    product = cast and producer(cast.inputs[0], "MatMulInteger", "ConvInteger")
    if product is None or scales is None:
        return None
    x, x_scale = _unquantised(product.inputs[0], operand(product, 2))
    factors = list(scales.inputs)
    require(x_scale in factors, "it does not scale by its input's own scale")
    factors.remove(x_scale)
    quantised = product.inputs[1], factors[0], operand(product, 3)
    if product.op_type == "ConvInteger":
        return [e.make("Conv", x, _weights(e, *quantised, axis=0), **product.attributes)]
    return [e.make("MatMul", x, _right_operand(e, *quantised))]


def _dynamic_matmul(e: Emitter) -> NewValues:
    weights = _right_operand(e, e.input(1), e.input(2), e.optional(3))
    return [e.add(e.make("MatMul", e.input(0), weights), e.optional(4))]


def _integer_matmul_to_float(e: Emitter) -> NewValues:
    x, x_scale = _unquantised(e.input(0), e.optional(4))
    require(x_scale is e.input(2), "it does not scale by its input's own scale")
    weights = _right_operand(e, e.input(1), e.input(3), e.optional(5))
    return [e.add(e.make("MatMul", x, weights), e.optional(6))]


def _dynamic_lstm(e: Emitter) -> NewValues:
    matrices = []
    for index, scale in ((1, 8), (2, 10)):  # stored as [direction, input, 4 * hidden]
        stored, factor, zero = (e.array(e.input(i)) for i in (index, scale, scale + 1))
        factor, zero = (part.reshape(len(stored), 1, -1) for part in (factor, zero))
        weights = (stored.astype(np.float32) - zero) * factor
        matrices.append(e.const(weights.transpose(0, 2, 1), np.float32))
    inputs = [e.input(0), *matrices, *e.node.inputs[3:8]]
    return e.make_many("LSTM", inputs, dict(e.node.attributes), len(e.node.outputs))


def _dequantize_weights(e: Emitter) -> NewValues | None:
    """A Gather from a quantised table, or weights that TensorRT cannot dequantise itself."""
    e.covers("axis")
    x, scale, zero = e.input(0), e.input(1), e.optional(2)
    if x.const_value is not None:
        if x.const_value.dtype == DataType.INT8 and (zero is None or not e.array(zero).any()):
            return None
        return [e.make("Identity", _weights(e, x, scale, zero, e.attribute("axis", 1)))]
    if (gather := producer(x, "Gather")) is None or e.array(scale).size != 1:
        return None
    table = _weights(e, gather.inputs[0], scale, zero, axis=0)
    return [e.make("Gather", table, gather.inputs[1], axis=attribute(gather, "axis", 0))]


def _right_operand(
    e: Emitter, quantised: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None
) -> ir.Value:
    if not producer(quantised, "DynamicQuantizeLinear"):
        return _weights(e, quantised, scale, zero, axis=-1)
    value, own_scale = _unquantised(quantised, zero)
    require(own_scale is scale, "it does not scale by its input's own scale")
    return value


def _unquantised(quantised: ir.Value | None, zero: ir.Value | None) -> tuple[ir.Value, ir.Value]:
    """The float input of a DynamicQuantizeLinear, and the scale that it computes."""
    node = producer(quantised, "DynamicQuantizeLinear")
    source = None if node is None else node.inputs[0]
    if node is None or source is None or (quantised, zero) != tuple(node.outputs[::2]):
        raise Declined("its input does not come straight from a DynamicQuantizeLinear")
    return source, node.outputs[1]


def _weights(
    e: Emitter, quantised: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None, axis: int
) -> ir.Value:
    stored, factor = e.array(quantised), e.array(scale)
    offset = np.zeros(()) if zero is None else e.array(zero)
    require(stored.dtype.kind in "iu" and factor.dtype.kind == "f", "its weights are not integers")
    parts = []
    for part in (offset, factor):
        shape = [1] * stored.ndim
        if part.size > 1:
            along = part.size == stored.shape[axis] == max(part.shape)
            require(along, "its scales do not lie along one axis")
            shape[axis] = -1
        parts.append(part.reshape(shape).astype(np.float32))
    return e.const((stored.astype(np.float32) - parts[0]) * parts[1], factor.dtype)


_linear = partial(
    supported,
    probe_key=_by_signs,
    shape=same_shape,
    traits=Trait.TAKES_INT8 | Trait.NEVER_FOLDED | Trait.PROBE_BUILDS,
    sweep="quantisation",
)
_matmul = partial(OpSpec, trust=trust_fully, work=matmul_work)
_conv = partial(OpSpec, trust=trust_windows)
_dynamic = partial(OpSpec, traits=Trait.DYNAMICALLY_QUANTISED)

OPS = [
    _linear(
        "QuantizeLinear",
        attributes="axis block_size output_dtype saturate",
        ignored={"precision": 0},
        mends=[rewrites.erratic_nan],
        inexact=Inexact.QUANTISES,
    ),
    _linear(
        "DequantizeLinear",
        attributes="axis block_size output_dtype",
        also_takes=lambda value, dtype: dtype == DataType.INT4 and value.const_value is not None,
        dequantizing=_dequantize_weights,
    ),
    _matmul("MatMulInteger", shape=matmul_shape),
    _matmul("QLinearMatMul", shape=partial(matmul_shape, right=3)),
    _conv("ConvInteger", shape=conv_shape, work=conv_work),
    _conv("QLinearConv", shape=partial(conv_shape, weights=3), work=partial(conv_work, weights=3)),
    _dynamic("DynamicQuantizeLinear", trust=trust_fully, shape=lambda x: [x.shape(), []]),
    _dynamic("DynamicQuantizeLSTM", MICROSOFT, dequantizing=_dynamic_lstm, work=recurrent_work),
    _dynamic("DynamicQuantizeMatMul", MICROSOFT, dequantizing=_dynamic_matmul, work=matmul_work),
    OpSpec(
        "MatMulIntegerToFloat", MICROSOFT, dequantizing=_integer_matmul_to_float, work=matmul_work
    ),
    OpSpec("MatMulNBits", MICROSOFT, work=matmul_work),
    OpSpec("QLinearConv", MICROSOFT, work=partial(conv_work, weights=3)),
]
