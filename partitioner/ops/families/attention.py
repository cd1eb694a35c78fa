"""Attention, and what surrounds it in a transformer."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from partitioner.engines.request import Inexact
from partitioner.ops import rewrites, work
from partitioner.ops.emit import Emitter, NewValues, require
from partitioner.ops.operands import Operands, same_shape
from partitioner.ops.spec import MICROSOFT, OpSpec, Refusal, Trait, supported


def _attention_work(x: Operands) -> work.Work:
    queries, second = x.typical(), x.typical(1)
    if len(queries) < 3:
        return work.per_element(x)
    projects = len(second) == 2  # otherwise the second operand holds the keys
    keys = queries[-2] if len(second) < 3 else second[-2]
    projection = 2 * math.prod(queries) * second[-1] if projects else 0
    return work.computes(x, 4 * x.result().elements * keys + projection)


def _nonpad_lengths(x: Operands) -> str | None:
    return "TensorRT would ignore the input nonpad_kv_seqlen" if x.given(6) else None


def _float32_attention(e: Emitter) -> NewValues | None:
    """TensorRT has fused kernels for float16 only."""
    if e.dtype(e.input(0)) != DataType.FLOAT:
        return None
    e.covers("is_causal kv_num_heads q_num_heads scale softcap", inputs=6, unread=(3,))
    return rewrites.function_body(e)


def _fused_attention(e: Emitter) -> NewValues:
    known = "num_heads scale unidirectional mask_filter_value qkv_hidden_sizes do_rotary"
    e.covers(known, inputs=6, unread=(1,))
    require(e.optional(4) is None, "the rule does not cover a cache of keys and values")
    require(not e.attribute("do_rotary"), "the rule does not cover do_rotary=1")
    x, weights, bias = e.input(0), e.array(e.input(1)), e.array(e.input(2))
    heads = e.attribute("num_heads")
    widths = list(e.attribute("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3)
    fits = heads and sum(widths) == weights.shape[1] and not any(own % heads for own in widths)
    require(fits, "its weights do not divide into its heads")

    def project(part: int, perm: list[int]) -> ir.Value:
        columns = slice(sum(widths[:part]), sum(widths[: part + 1]))
        y = e.make("MatMul", x, e.const(weights[:, columns], weights.dtype))
        y = e.add(y, e.const(bias[columns], bias.dtype))
        y = e.make("Reshape", y, e.const([0, 0, heads, widths[part] // heads]))
        return e.make("Transpose", y, perm=perm)

    scores = e.make("MatMul", project(0, [0, 2, 1, 3]), project(1, [0, 2, 3, 1]))
    scale = e.attribute("scale") or 1 / math.sqrt(widths[0] // heads)
    scores, lowest = e.make("Mul", scores, e.number(scale)), float(np.finfo(e.float_type()).min)
    if (mask := e.optional(3)) is not None:
        penalty = e.number(max(e.attribute("mask_filter_value", -10000.0), lowest))
        scores = e.add(scores, e.make("Where", _visible(e, x, mask), e.number(0), penalty))
    scores = e.add(scores, e.optional(5))
    if e.attribute("unidirectional"):
        index = e.positions(e.size(x, 1))
        future = e.make("Greater", index, e.unsqueeze(index, 1))
        scores = e.make("Where", future, e.number(lowest), scores)
    context = e.make("MatMul", e.make("Softmax", scores, axis=3), project(2, [0, 2, 1, 3]))
    context = e.make("Transpose", context, perm=[0, 2, 1, 3])
    return [e.make("Reshape", context, e.const([0, 0, widths[2]]))]


def _visible(e: Emitter, x: ir.Value, mask: ir.Value) -> ir.Value:
    """True where a key may be attended to, in a shape that broadcasts to the scores."""
    rank = e.rank(mask)
    require(rank <= 3, f"the rule does not cover a mask of rank {rank}")
    if rank > 1:
        return e.unsqueeze(e.make("Greater", mask, e.const(0, np.int32)), *range(1, 5 - rank))
    # One end per sequence, optionally followed by one start per sequence.
    rows = e.positions(e.size(x, 0))
    mask = e.cast(mask, DataType.INT64)
    padded = e.make("Concat", mask, e.make("Mul", mask, e.const(0)), axis=0)
    end = e.unsqueeze(e.make("Gather", padded, rows), 1, 2, 3)
    start = e.unsqueeze(e.make("Gather", padded, e.make("Add", rows, e.size(x, 0))), 1, 2, 3)
    index = e.positions(e.size(x, 1))
    return e.make("And", e.make("Less", index, end), e.make("Not", e.make("Less", index, start)))


OPS = [
    OpSpec(
        "Attention",
        attributes="is_causal kv_num_heads q_num_heads scale",
        ignored={"qk_matmul_output_mode": 0, "softcap": 0.0},
        refusals=[Refusal(_nonpad_lengths)],
        lowering=_float32_attention,
        work=_attention_work,
        inexact=Inexact.SUMS | Inexact.TF32,
        traits=Trait.PROBE_BUILDS,
        sweep="attention",
    ),
    supported(
        "RotaryEmbedding",
        attributes="interleaved num_heads rotary_embedding_dim",
        shape=same_shape,
        inexact=Inexact.SUMS,
        sweep="rotary",
    ),
    supported("TensorScatter", attributes="axis mode", shape=same_shape, sweep="tensor_scatter"),
    OpSpec("Attention", MICROSOFT, lowering=_fused_attention, work=_attention_work),
    OpSpec(
        """DecoderMaskedMultiHeadAttention GroupQueryAttention MultiHeadAttention QAttention
        SparseAttention""",
        MICROSOFT,
        work=_attention_work,
    ),
]
