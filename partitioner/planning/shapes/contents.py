"""Follows the contents of the small tensors in which models compute shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from partitioner.planning.shapes import size as sizes
from partitioner.planning.shapes.facts import Contents, Operands
from partitioner.planning.shapes.size import Size, Unknowable, floor, hi, lo, monotone

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_EXACT = 2**24  # float32 holds every integer up to here


def as_contents(values: Any) -> Contents:
    """Whole numbers become ints, so that they can take part in polynomials."""
    array = np.array(values, object)
    whole = [
        int(x) if isinstance(x, bool) or (isinstance(x, float) and x.is_integer()) else x
        for x in array.flat
    ]
    return np.array(whole, object).reshape(array.shape)


def follow(x: Operands, dtype: int, shape: tuple[int, ...]) -> Contents:
    """The contents of the node's first output, whose type and shape are given."""
    op = x.node.op_type
    if op in _MOVES:
        return as_contents(_MOVES[op](x, shape)).reshape(shape)
    function: Callable[..., Size]
    if dtype in _FLOATS and op in _REAL:
        scalar = np.float32 if dtype == ir.DataType.FLOAT else np.float64
        function = partial(_real, op, scalar)
    elif op == "Cast":
        function = partial(_cast, dtype)
    elif dtype != ir.DataType.FLOAT16 and op in _WHOLE:
        function = _WHOLE[op]
    else:
        raise Unknowable
    operands = [x.contents(index) for index in range(len(x.node.inputs))]
    return as_contents(np.frompyfunc(function, len(operands), 1)(*operands))


def _real(op: str, scalar: Any, *operands: Size) -> Size:
    """Rounding is monotone too, so the bounds are computed in the tensor's own precision."""
    if op in ("Div", "Reciprocal") and lo(operands[-1]) <= 0 <= hi(operands[-1]):
        raise Unknowable

    def compute(*numbers: float) -> float:
        with np.errstate(all="ignore"):
            result = float(_REAL[op](*map(scalar, numbers)))
        return floor(result) if op in ("Floor", "Ceil", "Round") else result

    return monotone((op, scalar), compute, *operands)


def _cast(dtype: int, size: Size) -> Size:
    whole = isinstance(lo(size), int) and isinstance(hi(size), int)
    if dtype in _FLOATS and (not whole or max(-lo(size), hi(size)) <= _EXACT):
        return size
    if dtype == ir.DataType.INT64 or (
        dtype == ir.DataType.INT32 and max(-lo(size), hi(size)) < 2**31
    ):
        return (
            size
            if whole
            else monotone("truncate", lambda n: floor(n) if n >= 0 else -floor(-n), size)
        )
    if dtype == ir.DataType.BOOL:
        return 1 - sizes.equal(size, 0)
    raise Unknowable


def _divide(top: Size, bottom: Size) -> Size:
    if lo(top) < 0:  # ONNX truncates
        raise Unknowable
    return sizes.floor_divide(top, bottom)


def _remainder(top: Size, bottom: Size) -> Size:
    exact = top - _divide(top, bottom) * bottom
    return sizes.minimum(sizes.maximum(exact, 0), bottom - 1)


def _less(one: Size, other: Size) -> Size:
    return monotone("<", lambda a, b: int(a < b), one, other)


def _slice(x: Operands, _: tuple[int, ...]) -> Any:
    data, starts = x.contents(), x.numbers(1, "starts")
    index = [slice(None)] * data.ndim
    axes, steps = x.numbers(3, "axes") or range(len(starts)), x.numbers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, x.numbers(2, "ends"), steps, strict=True):
        index[axis] = slice(start, end, step)
    return data[tuple(index)]


def _reduction(
    function: Callable[[Size, Size], Size],
) -> Callable[[Operands, tuple[int, ...]], Any]:
    def rule(x: Operands, shape: tuple[int, ...]) -> Any:
        inexact = function in (operator.add, operator.mul) and x.fact(0).kind.dtype in _FLOATS
        if math.prod(shape) != 1 or inexact or not x.contents().size:
            raise Unknowable
        return reduce(function, x.contents().flat)

    return rule


def _gather(x: Operands, _: tuple[int, ...]) -> Any:
    return np.take(
        x.contents(),
        np.array(x.numbers(1), np.int64).reshape(x.contents(1).shape),
        x.attribute("axis", 0),
    )


_MOVES: dict[str, Callable[[Operands, tuple[int, ...]], Any]] = {
    **dict.fromkeys(
        ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda x, _: x.contents()
    ),
    "Shape": lambda x, _: x.shape()[x.attribute("start", 0) : x.attribute("end")],
    "Size": lambda x, _: math.prod(x.shape()),
    "Gather": _gather,
    "Slice": _slice,
    "Concat": lambda x, _: np.concatenate(
        [x.contents(i) for i in range(len(x.node.inputs))], x.attribute("axis")
    ),
    "Transpose": lambda x, _: x.contents().transpose(x.attribute("perm")),
    "Expand": lambda x, shape: np.broadcast_to(x.contents(), shape),
    "ConstantOfShape": lambda x, shape: np.full(
        shape, 0 if (v := x.attribute("value")) is None else v.numpy().item()
    ),
    "ReduceMax": _reduction(sizes.maximum),
    "ReduceMin": _reduction(sizes.minimum),
    "ReduceProd": _reduction(operator.mul),
    "ReduceSum": _reduction(operator.add),
}
_WHOLE: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _remainder,
    "Neg": lambda a: 0 - a,
    "Min": lambda *operands: reduce(sizes.minimum, operands),
    "Max": lambda *operands: reduce(sizes.maximum, operands),
    "Equal": sizes.equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "Not": lambda a: 1 - a,
    "And": sizes.minimum,
    "Or": sizes.maximum,
    "Where": sizes.choose,
}
_REAL: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.round,
}

FOLLOWED = frozenset({*_MOVES, *_WHOLE, *_REAL, "Cast"})
