"""Shape rules for operators that select, rearrange or generate elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest

from partitioner.planning.shapes.facts import Operands, shape_rule
from partitioner.planning.shapes.size import (
    Size,
    Unknowable,
    broadcast,
    ceil_divide,
    choose,
    equal,
    floor,
    floor_divide,
    hi,
    lo,
    maximum,
    minimum,
    monotone,
    opt,
    quotient,
)

Shapes = Sequence[Sequence[Size]]
_END = 2**31 - 1  # exporters write this, or more, for "to the end"


def broadcast_shapes(*shapes: Sequence[Size]) -> list[Size]:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [reduce(broadcast, column) for column in columns][::-1]


@shape_rule("Shape")
def _shape(x: Operands) -> Shapes:
    return [[len(x.shape()[x.attribute("start", 0) : x.attribute("end")])]]


@shape_rule("BlackmanWindow ConstantOfShape HammingWindow HannWindow", sized_by=(0,))
def _constant_of_shape(x: Operands) -> Shapes:
    return [x.sizes(0)]


@shape_rule("Range", sized_by=(0, 1, 2))
def _range(x: Operands) -> Shapes:
    start, limit, step = (x.sizes(index)[0] for index in range(3))
    if all(isinstance(lo(size), int) or math.isinf(lo(size)) for size in (start, limit, step)):
        span, stride = (limit - start, step) if lo(step) > 0 else (start - limit, 0 - step)
        return [[maximum(ceil_divide(span, stride), 0)]]
    if lo(step) <= 0 <= hi(step):
        raise Unknowable
    return [[monotone("range", lambda a, b, c: max(-floor((a - b) / c), 0), start, limit, step)]]


@shape_rule("Reshape", sized_by=(1,))
def _reshape(x: Operands) -> Shapes:
    old, new = x.shape(), x.sizes(1, "shape")
    for axis, size in enumerate(new):
        if size != -1 and lo(size) < 0 and hi(size) < math.inf:
            raise Unknowable
        if not x.attribute("allowzero") and axis < len(old) and lo(size) == 0:
            # A 0 copies the old size, which keeps the volume only if the tensor is empty.
            others = [own for index, own in enumerate(old) if index != axis]
            if size != old[axis] and (opt(size) == 0 or any(lo(own) == 0 for own in others)):
                new[axis] = choose(equal(size, 0), old[axis], size)
    if -1 in new:
        rest = math.prod(size for size in new if size != -1)
        found = quotient(math.prod(old), rest)
        if found is None and not isinstance(rest, int):
            raise Unknowable  # the bounds of this quotient would be far too wide to use
        new[new.index(-1)] = floor_divide(math.prod(old), rest) if found is None else found
    return [new]


@shape_rule("Flatten")
def _flatten(x: Operands) -> Shapes:
    shape, axis = x.shape(), x.attribute("axis", 1)
    return [[math.prod(shape[:axis]), math.prod(shape[axis:])]]


@shape_rule("Squeeze", sized_by=(1,))
def _squeeze(x: Operands) -> Shapes:
    shape = x.shape()
    if axes := [axis % len(shape) for axis in x.numbers(1, "axes")]:
        return [[size for axis, size in enumerate(shape) if axis not in axes]]
    if any(lo(size) <= 1 <= hi(size) and size != 1 for size in shape):
        raise Unknowable
    return [[size for size in shape if size != 1]]


@shape_rule("Unsqueeze", sized_by=(1,))
def _unsqueeze(x: Operands) -> Shapes:
    shape, axes = x.shape(), x.numbers(1, "axes")
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return [shape]


@shape_rule("Transpose")
def _transpose(x: Operands) -> Shapes:
    shape = x.shape()
    return [[shape[axis] for axis in x.attribute("perm", range(len(shape))[::-1])]]


@shape_rule("Concat")
def _concat(x: Operands) -> Shapes:
    shapes = [x.shape(index) for index in range(len(x.node.inputs))]
    joined = [
        min(column, key=lambda size: hi(size) - lo(size)) for column in zip(*shapes, strict=True)
    ]
    joined[x.attribute("axis")] = sum(shape[x.attribute("axis")] for shape in shapes)
    return [joined]


@shape_rule("Split", sized_by=(1,))
def _split(x: Operands) -> Shapes:
    shape, count = x.shape(), len(x.node.outputs)
    axis = x.attribute("axis", 0) % len(shape)
    if not (sizes := x.sizes(1, "split")):
        part = ceil_divide(shape[axis], count)
        last = shape[axis] - part * (count - 1) if x.attribute("num_outputs") else part
        sizes = [part] * (count - 1) + [minimum(maximum(last, 0), part)]
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


@shape_rule("Slice", sized_by=(1, 2, 3, 4))
def _slice(x: Operands) -> Shapes:
    shape, starts, ends = x.shape(), x.sizes(1, "starts"), x.sizes(2, "ends")
    axes = x.numbers(3, "axes") or range(len(starts))
    steps = x.numbers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if step > 0:
            span = _position(end, size, 0, size) - _position(start, size, 0, size)
        elif lo(end) >= _END:  # ONNX Runtime reads this as "to the beginning"; ONNX does not
            raise Unknowable
        else:
            span = _position(start, size, 0, size - 1) - _position(end, size, -1, size - 1)
        shape[axis] = ceil_divide(maximum(span, 0), abs(step))
    return [shape]


def _position(index: Size, size: Size, least: Size, most: Size) -> Size:
    if lo(index) >= _END:
        return most
    if hi(index) <= -_END:
        return minimum(least, most)
    if lo(index) < 0 <= hi(index):
        raise Unknowable
    return minimum(maximum(index + size if hi(index) < 0 else index, least), most)


@shape_rule("Gather")
def _gather(x: Operands) -> Shapes:
    shape = x.shape()
    axis = x.attribute("axis", 0) % len(shape)
    return [[*shape[:axis], *x.shape(1), *shape[axis + 1 :]]]


@shape_rule("GatherElements")
def _gather_elements(x: Operands) -> Shapes:
    return [x.shape(1)]


@shape_rule("GatherND")
def _gather_nd(x: Operands) -> Shapes:
    *outer, depth = x.shape(1)
    if not isinstance(depth, int):
        raise Unknowable
    return [[*outer, *x.shape()[x.attribute("batch_dims", 0) + depth :]]]


@shape_rule("Expand", sized_by=(1,))
def _expand(x: Operands) -> Shapes:
    return [broadcast_shapes(x.shape(), x.sizes(1))]


@shape_rule("Tile", sized_by=(1,))
def _tile(x: Operands) -> Shapes:
    return [[size * times for size, times in zip(x.shape(), x.sizes(1), strict=True)]]


@shape_rule("Pad", sized_by=(1, 3))
def _pad(x: Operands) -> Shapes:
    shape, pads = x.shape(), x.sizes(1, "pads")
    axes = x.numbers(3) or range(len(shape))
    for index, axis in enumerate(axes):
        shape[axis] += pads[index] + pads[index + len(axes)]
    return [shape]


@shape_rule("OneHot", sized_by=(1,))
def _one_hot(x: Operands) -> Shapes:
    shape = x.shape()
    shape.insert(x.attribute("axis", -1) % (len(shape) + 1), x.numbers(1)[0])
    return [shape]


@shape_rule("DepthToSpace SpaceToDepth")
def _blocks(x: Operands) -> Shapes:
    (batch, channels, *plane), side = x.shape(), x.attribute("blocksize")
    if x.node.op_type == "DepthToSpace":
        return [[batch, floor_divide(channels, side * side), *(size * side for size in plane)]]
    return [[batch, channels * side * side, *(floor_divide(size, side) for size in plane)]]


@shape_rule("TopK", sized_by=(1,))
def _top_k(x: Operands) -> Shapes:
    shape, axis = x.shape(), x.attribute("axis", -1)
    shape[axis] = minimum(x.sizes(1, "k")[0], shape[axis])
    return [shape]


@shape_rule("NonZero")
def _non_zero(x: Operands) -> Shapes:
    shape = x.shape()
    return [[max(len(shape), 1), x.by_data(1, math.prod(shape))]]


@shape_rule("Compress")
def _compress(x: Operands) -> Shapes:
    flat = x.attribute("axis") is None
    shape = [math.prod(x.shape())] if flat else x.shape()
    axis = x.attribute("axis", 0) % len(shape)
    shape[axis] = x.by_data(axis, shape[axis])
    return [shape]


@shape_rule("Unique")
def _unique(x: Operands) -> Shapes:
    flat = x.attribute("axis") is None
    shape = [math.prod(x.shape())] if flat else x.shape()
    axis = x.attribute("axis", 0) % len(shape)
    length, shape[axis] = shape[axis], x.by_data(axis, shape[axis])
    return [shape, [shape[axis]], [length], [shape[axis]]]


@shape_rule("NonMaxSuppression")
def _non_max_suppression(x: Operands) -> Shapes:
    batch, classes, boxes = x.shape(1)
    limit = x.node.inputs[2] if x.given(2) else None
    if limit is not None and limit.const_value is not None:
        boxes = minimum(boxes, max(x.numbers(2)[0], 0))
    return [[x.by_data(0, batch * classes * boxes), 3]]
