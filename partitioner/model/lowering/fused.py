"""The fused activations, products and normalisations that ONNX Runtime's optimiser writes."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require

_EPSILON = 1e-12


def gelu(e: Emitter) -> Results:
    """Gelu and BiasGelu."""
    e.covers(inputs=2)
    x = e.add(e.input(0), e.optional(1))
    gate = e("Add", e("Erf", e("Div", x, e.number(math.sqrt(2)))), e.number(1))
    return [e("Mul", e("Mul", x, gate), e.number(0.5))]


def fast_gelu(e: Emitter) -> Results:
    e.covers(inputs=2)
    x = e.add(e.input(0), e.optional(1))
    cubic = e("Add", x, e("Mul", e("Pow", x, e.number(3)), e.number(0.044715)))
    gate = e("Add", e("Tanh", e("Mul", cubic, e.number(math.sqrt(2 / math.pi)))), e.number(1))
    return [e("Mul", e("Mul", x, e.number(0.5)), gate)]


def quick_gelu(e: Emitter) -> Results:
    e.covers("alpha", inputs=1)
    x = e.input(0)
    return [e("Mul", x, e("Sigmoid", e("Mul", x, e.number(e.attribute("alpha", 1.702)))))]


def fused_matmul(e: Emitter) -> Results:
    e.covers("alpha transA transB transBatchA transBatchB", inputs=2)
    require(not e.attribute("transBatchA") and not e.attribute("transBatchB"))
    operands = [e.input(0), e.input(1)]
    for index, flag in enumerate(("transA", "transB")):
        if e.attribute(flag) and (rank := e.rank(operands[index])) > 1:
            perm = [*range(rank - 2), rank - 1, rank - 2]
            operands[index] = e("Transpose", operands[index], perm=perm)
    product, alpha = e("MatMul", *operands), e.attribute("alpha", 1.0)
    return [product if alpha == 1 else e("Mul", product, e.number(alpha))]


def fused_conv(e: Emitter) -> Results:
    own = "auto_pad dilations group kernel_shape pads strides"
    e.covers(f"{own} activation activation_params", inputs=4)
    attributes = {
        name: e.node.attributes[name] for name in own.split() if name in e.node.attributes
    }
    operands = [value for value in e.node.inputs[:3] if value is not None]
    y = e.add(e("Conv", *operands, **attributes), e.optional(3))
    match e.attribute("activation"), list(e.attribute("activation_params", ())):
        case None, []:
            return [y]
        case ("Relu" | "Sigmoid" | "Tanh") as op, []:
            return [e(op, y)]
        case "LeakyRelu", [alpha]:
            return [e("LeakyRelu", y, alpha=alpha)]
        case "HardSigmoid", [alpha, beta]:
            return [e("HardSigmoid", y, alpha=alpha, beta=beta)]
        case "Clip", [low, high]:
            return [e("Clip", y, e.number(low), e.number(high))]
    raise NotCovered


def skip_layer_norm(e: Emitter) -> Results:
    e.covers("epsilon", inputs=5, unread=(1, 2))
    total = e.add(e("Add", e.input(0), e.input(1)), e.optional(4))
    return [_layer_norm(e, total, e.input(2), e.optional(3)), None, None, total]


def embed_layer_norm(e: Emitter) -> Results:
    e.covers("epsilon mask_index_type", inputs=9)
    ids, segments, mask, positions = e.input(0), e.optional(1), e.optional(7), e.optional(8)
    if positions is None:
        positions = e.positions(e.size(ids, 1))
    total = e("Add", e("Gather", e.input(2), ids), e("Gather", e.input(3), positions))
    if segments is not None:
        total = e("Add", total, e("Gather", e.input(4), segments))
    ones = e("Mul", ids, e.const(0, np.int32))
    if mask is not None:
        ones = e("Cast", e("Equal", mask, e.const(1, np.int32)), to=ir.DataType.INT32)
    lengths = e.with_axes("ReduceSum", 13, ones, [1], keepdims=0)
    return [_layer_norm(e, total, e.input(5), e.input(6)), lengths, total]


def _layer_norm(e: Emitter, x: ir.Value, scale: ir.Value, bias: ir.Value | None) -> ir.Value:
    epsilon = e.attribute("epsilon", _EPSILON)
    if e.opset >= 17:
        return e("LayerNormalization", x, scale, *([bias] if bias else []), epsilon=epsilon)
    half = e.float_type() == np.float16
    x = e("Cast", x, to=ir.DataType.FLOAT) if half else x
    centred = e("Sub", x, e("ReduceMean", x, axes=[-1]))
    variance = e("ReduceMean", e("Pow", centred, e.const(2, np.float32)), axes=[-1])
    y = e("Div", centred, e("Sqrt", e("Add", variance, e.const(epsilon, np.float32))))
    return e.add(e("Mul", e("Cast", y, to=ir.DataType.FLOAT16) if half else y, scale), bias)
