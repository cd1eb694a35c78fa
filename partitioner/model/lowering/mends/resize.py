"""Resize and Upsample as Gathers, at the positions that ONNX Runtime computes.

TensorRT multiplies by the scale's reciprocal, having rounded the scale to six decimals, where ONNX
Runtime divides by the scale. That moves a result by a whole pixel wherever a position is rounded,
and further along a long axis. Its own layer is kept where the arithmetic is exact.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import constant, producer
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_TIE = 1e-6  # ONNX Runtime takes a position this near to halfway as a tie


@dataclass(frozen=True)
class _Axis:
    """One that may change, and what is known of it ahead."""

    number: int
    entry: int  # in the operand that holds the scales or sizes
    scale: float | None


def resize(e: Emitter) -> Results:
    x, mode = e.input(0), e.attribute("mode", "nearest")
    require(e.dtype(x) in (_FLOAT, ir.DataType.FLOAT16))
    require(not e.attribute("antialias") and _transformation(e) != "tf_crop_and_resize")
    require(e.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
    operand, by_size = _operand(e)
    if by_size and mode != "nearest" and _transformation(e) != "tf_half_pixel_for_nn":
        raise NotCovered
    axes = _axes(e, operand, by_size)
    require(axes is None or not all(_is_exact(e, axis.scale) for axis in axes))
    e.mends("TensorRT would read other positions than ONNX Runtime at this scale")
    require(axes is not None and mode in ("nearest", "linear") and e.opset >= 8)
    if _transformation(e) == "tf_half_pixel_for_nn":  # it moves even an axis that keeps its size
        require(mode == "nearest" and e.attribute("nearest_mode") == "floor")
    assert axes is not None
    return [_gathered(e, axes, operand, by_size)]


def _transformation(e: Emitter) -> str:
    default = "half_pixel" if e.opset >= 11 else "asymmetric"
    return str(e.attribute("coordinate_transformation_mode", default))


def _operand(e: Emitter) -> tuple[ir.Value, bool]:
    """The scales or the sizes, and whether they are the sizes."""
    if (scales := e.attribute("scales")) is not None:
        return e.const(scales, np.float32), False
    sizes = e.optional(3)
    if sizes is not None and (sizes.const_value is None or sizes.const_value.size):
        return sizes, True
    return e.input(2 if len(e.node.inputs) > 2 else 1), False


def _axes(e: Emitter, operand: ir.Value, by_size: bool) -> list[_Axis] | None:
    """None if the rank is needed and unknown."""
    known = constant(operand)
    try:
        dims = e.dims(e.input(0))
    except NotCovered:
        if known is None or by_size or e.attribute("axes"):
            return None
        dims = (None,) * known.size
    listed = [axis % len(dims) for axis in e.attribute("axes") or range(len(dims))]
    require(known is None or known.shape == (len(listed),))
    given: list[float | None] = [None] * len(listed) if known is None else known.tolist()
    head = producer(operand, "Concat") if known is None else None
    kept = 0
    if head is not None and (first := constant(head.inputs[0])) is not None:
        given[: first.size] = first.tolist()
    elif head is not None and by_size and not e.attribute("axes"):
        kept = _leading_sizes(head.inputs[0], e.input(0))
    axes = []
    for entry, (axis, number) in enumerate(zip(listed, given, strict=False)):
        scale = number
        if by_size:
            scale = number / old if number is not None and (old := dims[axis]) else None
        if scale != 1 and entry >= kept:
            axes.append(_Axis(axis, entry, scale))
    return axes


def _leading_sizes(value: ir.Value | None, x: ir.Value) -> int:
    """`count`, if the value is `Shape(x)[:count]`, as exporters write the axes that they keep."""
    part = producer(value, "Slice")
    shape = None if part is None else producer(part.inputs[0], "Shape")
    if part is None or shape is None or shape.inputs[0] is not x or shape.attributes:
        return 0
    bounds = [None if (b := constant(bound)) is None else b.tolist() for bound in part.inputs[1:]]
    match bounds:
        case [[0], [int(count)]] | [[0], [int(count)], [0]] | [[0], [int(count)], [0], [1]]:
            return max(count, 0)
    return 0


def _is_exact(e: Emitter, scale: float | None) -> bool:
    """Whether TensorRT's own layer reads the same positions."""
    if scale is None or not (scale * 64).is_integer() or 1 < scale < 1.5:
        return False  # under 1.5, a short axis keeps its size, and ONNX Runtime only copies it
    if _transformation(e) == "tf_half_pixel_for_nn":
        return False
    if e.attribute("mode", "nearest") != "nearest":
        return True
    rounds_up = e.opset < 11 and scale < 1
    return math.frexp(scale)[0] == 0.5 and _transformation(e) != "align_corners" and not rounds_up


def _gathered(e: Emitter, axes: list[_Axis], operand: ir.Value, by_size: bool) -> ir.Value:
    x = y = e.input(0)
    olds = [e.size(x, axis.number) for axis in axes]
    scales = news = [e("Gather", operand, e.const(axis.entry)) for axis in axes]
    if by_size:
        scales = [
            e("Div", *(e.cast(n, _FLOAT) for n in pair)) for pair in zip(news, olds, strict=True)
        ]
    else:
        products = (e("Mul", e.cast(old, _FLOAT), s) for old, s in zip(olds, scales, strict=True))
        news = [e.cast(e("Floor", product), _INT64) for product in products]
    if not by_size and all(axis.scale is None or 1 < axis.scale < 2 for axis in axes):
        scales = _unless_same_size(e, scales, olds, news)
    for axis, old, new, scale in zip(axes, olds, news, scales, strict=True):
        index = _indices(e, axis, new)
        if not by_size and _is_repetition(e, axis):
            y = e("Gather", y, e("Div", index, e.const(axis.scale or 1)), axis=axis.number)
            continue
        length = e.cast(old, _FLOAT)
        place = _places(e, e.cast(index, _FLOAT), length, e.cast(new, _FLOAT), scale)
        last = e("Sub", length, _float(e, 1))
        if e.attribute("mode", "nearest") == "nearest":
            y = _take(e, y, axis, _within(e, _rounded(e, place, scale), last))
        else:
            y = _interpolated(e, y, axis, _within(e, place, last), last)
    return y


def _float(e: Emitter, number: float) -> ir.Value:
    return e.const(number, np.float32)


def _unless_same_size(
    e: Emitter, scales: list[ir.Value], olds: list[ir.Value], news: list[ir.Value]
) -> list[ir.Value]:
    """ONNX Runtime copies a tensor whose shape does not change."""
    require(e.opset >= 9)
    changed = e.const(False, bool)
    for old, new in zip(olds, news, strict=True):
        changed = e("Or", changed, e("Or", e("Less", old, new), e("Less", new, old)))
    return [e("Where", changed, scale, _float(e, 1)) for scale in scales]


def _indices(e: Emitter, axis: _Axis, count: ir.Value) -> ir.Value:
    if e.opset >= 11:
        return e.positions(count)
    (old,) = e.static([e.dims(e.input(0))[axis.number]])  # there is no Range yet
    require(axis.scale is not None)
    return e.const(np.arange(int(np.float32(old) * np.float32(axis.scale or 1))))


def _is_repetition(e: Emitter, axis: _Axis) -> bool:
    """Then whole numbers serve, which no builder can round."""
    floors = e.opset < 11 or e.attribute("nearest_mode") == "floor"
    nearest = e.attribute("mode", "nearest") == "nearest" and _transformation(e) == "asymmetric"
    return nearest and floors and axis.scale is not None and axis.scale.is_integer()


def _places(e: Emitter, index: ir.Value, old: ir.Value, new: ir.Value, scale: ir.Value) -> ir.Value:
    """Where each element of the result lies in the input, in ONNX Runtime's order of steps."""
    half, one, transformation = _float(e, 0.5), _float(e, 1), _transformation(e)
    if transformation == "asymmetric":
        return e("Div", index, scale)
    if transformation == "align_corners":
        steps = e.settled(e("Max", e("Sub", new, one), one))
        return e("Div", e("Mul", index, e("Sub", old, one)), steps)
    place = e("Div", e("Add", index, half), scale)
    if transformation == "tf_half_pixel_for_nn":
        return place
    if transformation == "half_pixel_symmetric":
        lost = e("Sub", one, e("Div", new, e("Mul", scale, old)))
        place = e("Add", e("Mul", e("Mul", old, half), lost), place)
    place = e("Sub", place, half)
    if transformation == "pytorch_half_pixel":
        return e("Where", e("Greater", new, one), place, _float(e, 0))
    return place


def _rounded(e: Emitter, place: ir.Value, scale: ir.Value) -> ir.Value:
    below, above = e("Floor", place), e("Ceil", place)
    if e.opset < 11:
        if e.node.op_type == "Upsample":
            return below
        return e("Where", e("Less", scale, _float(e, 1)), above, below)
    mode, gap = e.attribute("nearest_mode", "round_prefer_floor"), e("Sub", place, below)
    if mode == "round_prefer_floor":
        return e("Where", e("Greater", gap, _float(e, 0.5 + _TIE)), above, below)
    if mode == "round_prefer_ceil":
        return e("Where", e("Less", gap, _float(e, 0.5 - _TIE)), below, above)
    return below if mode == "floor" else above


def _within(e: Emitter, place: ir.Value, last: ir.Value) -> ir.Value:
    return e.settled(e("Min", e.settled(e("Max", place, _float(e, 0))), last))


def _take(e: Emitter, x: ir.Value, axis: _Axis, place: ir.Value) -> ir.Value:
    return e("Gather", x, e.cast(place, _INT64), axis=axis.number)


def _interpolated(
    e: Emitter, x: ir.Value, axis: _Axis, place: ir.Value, last: ir.Value
) -> ir.Value:
    below = e("Floor", place)
    above = _within(e, e("Add", below, _float(e, 1)), last)
    gap, shape = (
        e("Sub", place, below),
        e.const([-1] + [1] * (e.rank(e.input(0)) - 1 - axis.number)),
    )
    terms = [
        e("Mul", _take(e, x, axis, at), e("Reshape", e.cast(weight, e.dtype(e.input(0))), shape))
        for at, weight in ((below, e("Sub", _float(e, 1), gap)), (above, gap))
    ]
    return e("Add", *terms)
