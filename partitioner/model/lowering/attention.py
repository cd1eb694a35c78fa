"""com.microsoft Attention, without a key and value cache."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import constant
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require


def attention(e: Emitter) -> Results:
    known = "num_heads scale unidirectional mask_filter_value qkv_hidden_sizes do_rotary"
    e.covers(known, inputs=6, unread=(1,))
    require(e.optional(4) is None and not e.attribute("do_rotary"))
    x, weights, bias = e.input(0), constant(e.input(1)), constant(e.optional(2))
    heads = e.attribute("num_heads")
    if weights is None or bias is None or not heads:
        raise NotCovered
    widths = list(e.attribute("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3)
    require(sum(widths) == weights.shape[1] and not any(width % heads for width in widths))

    def project(part: int, perm: list[int]) -> ir.Value:
        columns = slice(sum(widths[:part]), sum(widths[: part + 1]))
        y = e("MatMul", x, e.const(weights[:, columns], weights.dtype))
        y = e("Add", y, e.const(bias[columns], bias.dtype))
        return e(
            "Transpose", e("Reshape", y, e.const([0, 0, heads, widths[part] // heads])), perm=perm
        )

    scores = e("MatMul", project(0, [0, 2, 1, 3]), project(1, [0, 2, 3, 1]))
    scores = e("Mul", scores, e.number(e.attribute("scale") or 1 / math.sqrt(widths[0] // heads)))
    if (mask := e.optional(3)) is not None:
        penalty = e.number(
            max(e.attribute("mask_filter_value", -10000.0), np.finfo(e.float_type()).min)
        )
        scores = e("Add", scores, e("Where", _visible(e, x, mask), e.number(0), penalty))
    scores = e.add(scores, e.optional(5))
    if e.attribute("unidirectional"):
        index = e.positions(e.size(x, 1))
        future = e("Greater", index, e.unsqueeze(index, 1))
        scores = e("Where", future, e.number(float(np.finfo(e.float_type()).min)), scores)
    context = e("MatMul", e("Softmax", scores, axis=3), project(2, [0, 2, 1, 3]))
    return [e("Reshape", e("Transpose", context, perm=[0, 2, 1, 3]), e.const([0, 0, widths[2]]))]


def _visible(e: Emitter, x: ir.Value, mask: ir.Value) -> ir.Value:
    """True where a key may be attended to, in a shape that broadcasts to the scores."""
    rank = e.rank(mask)
    require(rank <= 3)
    if rank > 1:
        return e.unsqueeze(e("Greater", mask, e.const(0, np.int32)), *range(1, 5 - rank))
    # One end per sequence, optionally followed by one start per sequence.
    rows = e.positions(e.size(x, 0))
    mask = e("Cast", mask, to=ir.DataType.INT64)
    padded = e("Concat", mask, e("Mul", mask, e.const(0)), axis=0)
    end = e.unsqueeze(e("Gather", padded, rows), 1, 2, 3)
    start = e.unsqueeze(e("Gather", padded, e("Add", rows, e.size(x, 0))), 1, 2, 3)
    index = e.positions(e.size(x, 1))
    return e("And", e("Less", index, end), e("Not", e("Less", index, start)))
