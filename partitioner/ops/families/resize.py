"""Resize, Upsample and GridSample.

TensorRT multiplies by the scale's reciprocal, having rounded the scale to six decimals, where ONNX
Runtime divides by the scale. That moves a result by a whole pixel wherever a position is rounded,
and further along a long axis. So a Resize becomes Gathers at ONNX Runtime's positions, unless
TensorRT's own arithmetic is exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from partitioner.engines.request import Inexact
from partitioner.graph.nodes import attribute, constant, operand, producer
from partitioner.graph.symbolic import Unknowable, floor, lo, monotone
from partitioner.ops import rewrites
from partitioner.ops.emit import FLOATS, Declined, Emitter, NewValues, require
from partitioner.ops.operands import Operands, Shapes, SizeOperands
from partitioner.ops.spec import Half, Refusal, by_values, supported
from partitioner.tensors.kinds import Dims

_FLOAT, _INT64 = DataType.FLOAT, DataType.INT64
_TIE = 1e-6  # ONNX Runtime takes a position this near to halfway as a tie
_VIEWS = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def _resized_shape(x: SizeOperands) -> Shapes:
    shape = x.shape()
    axes = x.attribute("axes") or range(len(shape))
    if x.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknowable
    if sizes := x.sizes(3):
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
        return [shape]
    if x.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unknowable
    scales = x.sizes(2 if len(x.node.inputs) > 2 else 1, "scales")
    for axis, scale in zip(axes, scales, strict=True):
        if isinstance(lo(scale), int) or (isinstance(scale, float) and scale.is_integer()):
            shape[axis] *= int(scale) if isinstance(scale, float) else scale
        else:
            shape[axis] = monotone("scale", _scaled, shape[axis], scale)
    return [shape]


def _scaled(size: float, scale: float) -> float:
    return floor(float(np.float32(size) * np.float32(scale)))


def _trust_resized(node: ir.Node, operands: Sequence[Dims | None], inferred: Dims) -> Dims:
    """ONNX multiplies in float64, and ONNX Runtime in float32: 640 times 0.7 is 447 or 448."""
    scales = attribute(node, "scales")
    if (given := constant(operand(node, 2 if len(node.inputs) > 2 else 1))) is not None:
        scales = given.reshape(-1).tolist()
    plain = (
        attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        and attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    )
    if plain and all((scale * 64).is_integer() for scale in map(float, scales or ())):
        return inferred
    return (None,) * len(inferred)


def _follows_if(x: Operands) -> str | None:
    """Reported in NVIDIA/TensorRT issue 4846."""
    source = x.node.inputs[0]
    while (step := producer(source, *_VIEWS)) is not None:
        source = step.inputs[0]
    if producer(source, "If") is not None and None in (x.fact(0).fixed or [None]):
        return (
            "classic TensorRT 11 gives wrong numbers for a Resize of an If's result of varying size"
        )
    return None


def _new_mode_names(x: Operands) -> str | None:
    """Reported in NVIDIA/TensorRT issue 4646."""
    if x.attribute("mode") in ("linear", "cubic"):
        return (
            "classic TensorRT knows only the names of the modes before opset 20, and uses nearest"
        )
    return None


@dataclass(frozen=True)
class _Axis:
    """One that may change, and what is known of it ahead."""

    number: int
    entry: int  # in the operand that holds the scales or sizes
    scale: float | None


def _as_gathers(e: Emitter) -> NewValues | None:
    mode, transformation = e.attribute("mode", "nearest"), _transformation(e)
    stretches = e.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if e.dtype(e.input(0)) not in FLOATS or not stretches:
        return None
    if e.attribute("antialias") or transformation == "tf_crop_and_resize":
        return None  # the parser refuses these
    operand, by_size = _operand(e)
    if by_size and mode != "nearest" and transformation != "tf_half_pixel_for_nn":
        return None
    axes = _axes(e, operand, by_size)
    if axes is not None and all(_is_exact(e, axis.scale) for axis in axes):
        return None
    e.mends("TensorRT would read other positions than ONNX Runtime at this scale")
    if axes is None:
        raise Declined(f"the rank of {e.input(0).name!r} is unknown")
    require(mode in ("nearest", "linear"), f"the rule does not cover the mode {mode}")
    e.needs_opset(8)
    if transformation == "tf_half_pixel_for_nn":  # it moves even an axis that keeps its size
        floors = mode == "nearest" and e.attribute("nearest_mode") == "floor"
        require(floors, "the rule covers tf_half_pixel_for_nn only with nearest_mode=floor")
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
    if (dims := e.kind(e.input(0)).dims) is None:
        if known is None or by_size or e.attribute("axes"):
            return None
        dims = (None,) * known.size
    listed = [axis % len(dims) for axis in e.attribute("axes") or range(len(dims))]
    require(known is None or known.shape == (len(listed),), "its scales do not fit its axes")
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
    scales = news = [e.make("Gather", operand, e.const(axis.entry)) for axis in axes]
    if by_size:
        scales = [
            e.make("Div", *(e.cast(n, _FLOAT) for n in pair))
            for pair in zip(news, olds, strict=True)
        ]
    else:
        products = (
            e.make("Mul", e.cast(old, _FLOAT), s) for old, s in zip(olds, scales, strict=True)
        )
        news = [e.cast(e.make("Floor", product), _INT64) for product in products]
    if not by_size and all(axis.scale is None or 1 < axis.scale < 2 for axis in axes):
        scales = _unless_same_size(e, scales, olds, news)
    for axis, old, new, scale in zip(axes, olds, news, scales, strict=True):
        index = _indices(e, axis, new)
        if not by_size and _is_repetition(e, axis):
            y = e.make(
                "Gather", y, e.make("Div", index, e.const(axis.scale or 1)), axis=axis.number
            )
            continue
        length = e.cast(old, _FLOAT)
        place = _places(e, e.cast(index, _FLOAT), length, e.cast(new, _FLOAT), scale)
        last = e.make("Sub", length, _float(e, 1))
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
    e.needs_opset(9)
    changed = e.const(False, bool)
    for old, new in zip(olds, news, strict=True):
        changed = e.make(
            "Or", changed, e.make("Or", e.make("Less", old, new), e.make("Less", new, old))
        )
    return [e.make("Where", changed, scale, _float(e, 1)) for scale in scales]


def _indices(e: Emitter, axis: _Axis, count: ir.Value) -> ir.Value:
    if e.opset >= 11:
        return e.positions(count)
    (old,) = e.static(e.input(0), np.s_[axis.number : axis.number + 1])  # there is no Range yet
    require(axis.scale is not None, "its scales are not constants")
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
        return e.make("Div", index, scale)
    if transformation == "align_corners":
        steps = e.settled(e.make("Max", e.make("Sub", new, one), one))
        return e.make("Div", e.make("Mul", index, e.make("Sub", old, one)), steps)
    place = e.make("Div", e.make("Add", index, half), scale)
    if transformation == "tf_half_pixel_for_nn":
        return place
    if transformation == "half_pixel_symmetric":
        lost = e.make("Sub", one, e.make("Div", new, e.make("Mul", scale, old)))
        place = e.make("Add", e.make("Mul", e.make("Mul", old, half), lost), place)
    place = e.make("Sub", place, half)
    if transformation == "pytorch_half_pixel":
        return e.make("Where", e.make("Greater", new, one), place, _float(e, 0))
    return place


def _rounded(e: Emitter, place: ir.Value, scale: ir.Value) -> ir.Value:
    below, above = e.make("Floor", place), e.make("Ceil", place)
    if e.opset < 11:
        if e.node.op_type == "Upsample":
            return below
        return e.make("Where", e.make("Less", scale, _float(e, 1)), above, below)
    mode, gap = e.attribute("nearest_mode", "round_prefer_floor"), e.make("Sub", place, below)
    if mode == "round_prefer_floor":
        return e.make("Where", e.make("Greater", gap, _float(e, 0.5 + _TIE)), above, below)
    if mode == "round_prefer_ceil":
        return e.make("Where", e.make("Less", gap, _float(e, 0.5 - _TIE)), below, above)
    return below if mode == "floor" else above


def _within(e: Emitter, place: ir.Value, last: ir.Value) -> ir.Value:
    return e.settled(e.make("Min", e.settled(e.make("Max", place, _float(e, 0))), last))


def _take(e: Emitter, x: ir.Value, axis: _Axis, place: ir.Value) -> ir.Value:
    return e.make("Gather", x, e.cast(place, _INT64), axis=axis.number)


def _interpolated(
    e: Emitter, x: ir.Value, axis: _Axis, place: ir.Value, last: ir.Value
) -> ir.Value:
    below = e.make("Floor", place)
    above = _within(e, e.make("Add", below, _float(e, 1)), last)
    gap = e.make("Sub", place, below)
    shape = e.const([-1] + [1] * (e.rank(e.input(0)) - 1 - axis.number))
    terms = []
    for at, weight in ((below, e.make("Sub", _float(e, 1), gap)), (above, gap)):
        taken = _take(e, x, axis, at)
        column = e.make("Reshape", e.cast(weight, e.dtype(e.input(0))), shape)
        terms.append(e.make("Mul", taken, column))
    return e.make("Add", *terms)


_resize = partial(
    supported,
    refusals=[rewrites.NO_INTEGERS],
    probe_key=by_values,
    mends=[rewrites.erratic_nan, _as_gathers],
    trust=_trust_resized,
    shape=_resized_shape,
    sized_by=(1, 2, 3),
    inexact=Inexact.SUMS | Inexact.RESAMPLES,
    sweep="resize",
)

OPS = [
    _resize(
        "Resize",
        attributes="""antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
            extrapolation_value keep_aspect_ratio_policy mode nearest_mode""",
        refusals=[Refusal(_follows_if, since={"classic": (11,)}), rewrites.NO_INTEGERS],
        half=Half.SAFE,
        half_operands=1,
    ),
    _resize("Upsample", attributes="mode scales"),
    supported(
        "GridSample",
        attributes="align_corners mode padding_mode",
        refusals=[Refusal(_new_mode_names, since={"classic": (8,)})],
        mends=[rewrites.erratic_nan],
        shape=lambda x: [[*x.shape()[:2], *x.shape(1)[1:-1]]],
        inexact=Inexact.SUMS,
        sweep="grid_sample",
    ),
]
