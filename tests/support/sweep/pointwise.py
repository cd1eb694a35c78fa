"""Recipes for operators that work on one element at a time, or reduce along axes."""

import numpy as np
import onnx

from tests.support.sweep.recipes import recipe

CAST_TYPES = [1, 1, 10, 6, 7, 9, 2, 3]


@recipe
def unary(d):
    d.data(d.shape())


@recipe
def celu(d):
    d.maybe(alpha=d.pick(0.1, 2.5, -0.7))
    d.data(d.shape())


@recipe
def binary(d):
    shape = d.shape()
    d.data(d.broadcastable(shape), 0.1)
    d.data(d.broadcastable(shape), 0.4 * bool(d.feed))


@recipe
def quotient(d):
    """ONNX Runtime refuses an integer divisor of zero."""
    shape = d.shape()
    x = d.data(d.broadcastable(shape))
    d.set(fmod=d.pick(1, 1, 1, 0) if x.dtype.kind == "f" else d.pick(None, 0, 1))
    if d.chance(0.25):
        d.give(d.pick(1, 2, 4, -8, 3), 1)
    else:
        d.data(
            d.broadcastable(shape),
            0.4,
            through=lambda y: y if y.dtype.kind == "f" else y + (y == 0),
        )


@recipe
def power(d):
    shape = d.shape()
    d.data(d.broadcastable(shape), 0.1)
    if d.chance(0.3):
        d.give(d.pick(0, 1, 2, 3, -1, 0.5, -2), 0.8 * bool(d.feed))
    else:
        d.data(d.broadcastable(shape), 0.4 * bool(d.feed))


@recipe
def variadic(d):
    shape = d.shape()
    for index in range(d.pick(1, 2, 2, 3, 4)):
        d.data(d.broadcastable(shape) if d.opset > 7 else shape, 0.3 * bool(index))


@recipe
def where(d):
    shape = d.shape()
    for index in range(3):
        d.data(d.broadcastable(shape), 0.3 * bool(index))


@recipe
def prelu(d):
    """ONNX Runtime also lets the slope be the larger of the two."""
    shape = d.shape()
    d.data(d.broadcastable(shape) if d.chance(0.2) else shape)
    d.weights(d.broadcastable(shape))


@recipe
def clip(d):
    x = d.data(d.shape())
    for name in ("min", "max"):
        bound = d.values((), x.dtype, d.pick("ordinary", "ties", d.regime)).item()
        d.setting(name, d.pick(bound, bound, bound, None), 0.7)


@recipe
def cast(d):
    """ONNX leaves undefined a float that its integer cannot hold."""
    to = d.pick(*CAST_TYPES)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)

    def defined(x):
        if x.dtype.kind != "f" or dtype.kind not in "iu":
            return x
        limits, wide = np.iinfo(dtype), x.astype(np.float64)
        return np.where((wide >= limits.min) & (wide < limits.max), x, 0)

    d.data(d.shape(), through=defined)
    d.set(to=to)
    if d.op == "CastLike":
        d.give([0], dtype=dtype)


@recipe
def dropout(d):
    d.data(d.shape())
    d.outputs = d.pick(1, 2)
    if d.opset >= 12 and d.chance():
        d.give(0.5)
        d.setting("training_mode", d.pick(None, False))


@recipe
def reduction(d):
    shape = d.shape() if d.chance(0.97) else [70_000]
    d.rigid = {70_000}
    d.data(shape)
    d.setting("axes", d.pick(None, [], d.axes(len(shape)), d.axes(len(shape))), 0.95)


@recipe
def along_an_axis(d):
    shape = d.shape(1)
    d.data(shape)
    d.maybe(axis=d.axis(len(shape)), p=d.pick(1, 2))


@recipe
def cumulative(d):
    shape = d.shape(1)
    d.data(shape)
    d.setting("axis", d.pick(d.axis(len(shape)), [d.axis(len(shape))]), 0.95)


@recipe
def top_k(d):
    shape = d.shape(1)
    d.maybe(axis=d.axis(len(shape)))
    least = 3800 * d.chance(0.15)  # one layer finds at most 3,840
    shape[d.get("axis", -1)] += least * d.pick(2, 3)
    d.data(shape)
    k = d.random.randint(least, shape[d.get("axis", -1)])
    d.setting("k", k if d.has("k") else [k])
    d.outputs = 2


@recipe
def window(d):
    d.counted(d.pick(1, 2, 5, 16))
    d.maybe(output_datatype=d.pick(1, 10, 6))


@recipe
def arange(d):
    dtype = d.dtype()
    step = d.pick(1, 2, -1, -3, 0.1, 0.25, -0.3) if dtype.kind == "f" else d.pick(1, 2, -1, -3)
    start = d.values((), dtype, "extreme" if d.regime == "extreme" else "ties").item()
    if dtype.name in ("int64", "float32") and d.chance(0.7):
        d.give(d.pick(0, 0, -2, 9), 1)
        d.counted(d.random.randint(0, 20), d.pick(step, 1) if dtype.kind == "f" else None)
        d.give(step, 1)
        return
    for value in (start, start + d.pick(0, 1, 3, 6, 7, -3, -6), step):
        d.give(value, 0.5)
