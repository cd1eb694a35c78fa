"""Chooses the nodes that are safe in float16."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import Model, constant, walk, written
from partitioner.model.precision import HALF_OPERANDS, SAFE
from partitioner.planning.shapes.analysis import Analysis

_LARGEST, _SMALLEST = 65504.0, 2.0**-14
_MARGIN = 2  # other inputs will go further than the samples did
_SWELLS = frozenset({"Exp", "Pow", "ReduceProd", "ReduceSumSquare"})
_SHRINKS = frozenset(
    """Conv ConvTranspose Div Erf Gemm LayerNormalization Log LogSoftmax MatMul Reciprocal
    Sigmoid Softmax Sqrt Tanh""".split()
)
_COUNTS = frozenset({"Cast", "Ceil", "Floor", "Mod", "Round"})  # a rounding error changes a count
_ARITHMETIC = frozenset({"Add", "Clip", "Div", "Max", "Min", "Mul", "Sub"})
_POSITIONAL = _ARITHMETIC | _COUNTS | {"Neg", "Where"}
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_PERIODIC = frozenset({"Cos", "Sin", "Tan"})  # only the low digits of a large angle matter
_CARRIES = _ARITHMETIC | set(
    "Concat Einsum Expand Gather MatMul Neg Reshape Slice Squeeze Tile Transpose Unsqueeze".split()
)


def float32_reasons(
    model: Model, analysis: Analysis, peaks: Mapping[ir.Value, float]
) -> dict[ir.Node, str]:
    """Why each node must keep to float32. Other nodes that compute in it may be halved."""

    def floats(values: list[ir.Value]) -> list[ir.Value]:
        return [value for value in values if analysis.fact(value).kind.dtype == ir.DataType.FLOAT]

    nodes = list(walk(model.graph))
    exact, angles = set(analysis.sizing), set[ir.Value]()
    for node in reversed(nodes):
        if node.op_type in _PERIODIC or (node.op_type in _CARRIES and node.outputs[0] in angles):
            angles.update(value for value in node.inputs if value is not None)
        counts = node.op_type in _COUNTS and not (
            node.op_type == "Cast"
            and analysis.fact(node.outputs[0]).kind.dtype
            in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        )
        if counts or (node.op_type in _ARITHMETIC and node.outputs[0] in exact):
            exact.update(value for value in node.inputs if value is not None)

    reasons: dict[ir.Node, str] = {}
    wide: set[ir.Value] = set()  # may be far out of range, whatever the samples showed
    counted: set[ir.Value] = set()  # computed from integers and constants alone
    for node in nodes:
        inputs = floats(
            [v for v in node.inputs[: HALF_OPERANDS.get(node.op_type)] if v is not None]
        )
        outputs = floats(written(node))
        if not inputs and not outputs:
            continue
        variable = [value for value in inputs if value.const_value is None]
        positional = node.op_type in _POSITIONAL and bool(variable) and counted.issuperset(variable)
        source = node.inputs[0] if node.op_type == "Cast" else None
        if positional or (source is not None and analysis.fact(source).kind.dtype in _INTEGERS):
            counted.update(outputs)
        square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        weights = next((v for v in inputs if _out_of_range(v)), None)
        large = next(
            (v for v in (*inputs, *outputs) if not peaks.get(v, 0) * _MARGIN <= _LARGEST), None
        )
        tiny = next(
            (v for v in (*inputs, *outputs) if 0 < peaks.get(v, 0) < _SMALLEST * _MARGIN), None
        )
        inherited = not wide.isdisjoint(inputs)
        if (
            square
            or node.op_type in _SWELLS
            or ((inherited or weights is not None) and node.op_type not in _SHRINKS)
        ):
            wide.update(outputs)
        if node.domain or node.op_type not in SAFE or square:
            reasons[node] = f"{'a square' if square else node.op_type} is sensitive to precision"
        elif weights is not None:
            reasons[node] = f"the constant {weights.name!r} lies outside the range of float16"
        elif large is not None:
            reasons[node] = f"{large.name!r} reached {peaks[large]:.3g} on the samples"
        elif tiny is not None:
            reasons[node] = f"{tiny.name!r} never rose above {peaks[tiny]:.3g} on the samples"
        elif not angles.isdisjoint(outputs):
            reasons[node] = "its result is part of an angle"
        elif node.op_type == "BatchNormalization" and any(
            v.const_value is None for v in inputs[1:]
        ):
            reasons[node] = "TensorRT would round its epsilon to float16"
        elif positional:
            reasons[node] = "it computes with sizes or positions, which float16 would round"
        elif inherited:
            reasons[node] = "it reads a value that can lie outside the range of float16"
        elif not exact.isdisjoint(outputs) and node.op_type not in _SHRINKS - {"Div"}:
            reasons[node] = "its result is rounded to a whole number or a size"
    return reasons


def _out_of_range(value: ir.Value) -> bool:
    array = constant(value)
    if array is None or not array.size:
        return False
    peak = max(float(array.max()), -float(array.min()))
    return bool(np.isfinite(peak)) and (peak > _LARGEST or 0 < peak < _SMALLEST)
