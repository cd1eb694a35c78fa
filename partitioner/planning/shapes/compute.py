"""Shape rules for operators that compute."""

from __future__ import annotations

import numpy as np

from partitioner.planning.shapes.facts import Operands, shape_rule
from partitioner.planning.shapes.layout import Shapes, broadcast_shapes
from partitioner.planning.shapes.size import (
    Size,
    Unknowable,
    ceil_divide,
    floor,
    floor_divide,
    lo,
    maximum,
    minimum,
    monotone,
)


@shape_rule(
    """Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli BitwiseNot Cast CastLike Ceil Celu Clip Cos
    Cosh CumSum DequantizeLinear Dropout Elu Erf Exp EyeLike Floor Gelu GroupNormalization
    HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN LeakyRelu Log
    LogSoftmax LpNormalization MeanVarianceNormalization Mish Neg Not QuantizeLinear
    RMSNormalization RandomNormalLike RandomUniformLike Reciprocal Relu ReverseSequence
    RotaryEmbedding Round Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh
    Softmax Softplus Softsign Sqrt Swish Tan Tanh TensorScatter ThresholdedRelu Trilu"""
)
def _unchanged(x: Operands) -> Shapes:
    return [x.shape()]


@shape_rule(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor"""
)
def _elementwise(x: Operands) -> Shapes:
    return [broadcast_shapes(*(x.shape(index) for index in range(len(x.node.inputs))))]


@shape_rule("BatchNormalization")
def _batch_norm(x: Operands) -> Shapes:
    return [x.shape(), x.shape(1)]


@shape_rule("LayerNormalization")
def _layer_norm(x: Operands) -> Shapes:
    shape, axis = x.shape(), x.attribute("axis", -1)
    return [shape, [*shape[:axis], *[1] * len(shape[axis:])]]


@shape_rule("DynamicQuantizeLinear")
def _dynamic_quantize(x: Operands) -> Shapes:
    return [x.shape(), []]


@shape_rule(
    """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare""",
    sized_by=(1,),
)
def _reduce(x: Operands) -> Shapes:
    shape = x.shape()
    listed = [x.attribute("axis", 0)] if x.node.op_type.startswith("Arg") else x.numbers(1, "axes")
    if not listed and x.attribute("noop_with_empty_axes"):
        return [shape]
    axes = {axis % len(shape) for axis in listed} or range(len(shape))
    keep = x.attribute("keepdims", 1)
    return [
        [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
    ]


@shape_rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(x: Operands) -> Shapes:
    a, b = x.shape(), x.shape(3 if x.node.op_type == "QLinearMatMul" else 1)
    return [[*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]]


@shape_rule("Gemm")
def _gemm(x: Operands) -> Shapes:
    return [[x.shape()[x.attribute("transA", 0)], x.shape(1)[1 - x.attribute("transB", 0)]]]


@shape_rule("Einsum")
def _einsum(x: Operands) -> Shapes:
    terms, arrow, result = x.attribute("equation").replace(" ", "").partition("->")
    if not arrow or "." in terms:
        raise Unknowable
    sizes: dict[str, list[Size]] = {}
    for index, term in enumerate(terms.split(",")):
        for letter, size in zip(term, x.shape(index), strict=True):
            sizes[letter] = broadcast_shapes(sizes.get(letter, [1]), [size])
    return [[sizes[letter][0] for letter in result]]


def windows(x: Operands, kernel: list[Size]) -> list[tuple[Size, int, Size, int, int]]:
    """Per spatial axis: the size, the stride, the dilated kernel, and the padding at each end."""
    count = len(kernel)
    strides, dilations = (x.attribute(name) or [1] * count for name in ("strides", "dilations"))
    explicit = x.attribute("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (explicit and x.attribute("pads")) or [0] * 2 * count
    return [
        (size, strides[i], (kernel[i] - 1) * dilations[i] + 1, pads[i], pads[i + count])
        for i, size in enumerate(x.shape()[2:])
    ]


def _slide(x: Operands, kernel: list[Size]) -> list[Size]:
    sizes = []
    for size, stride, extent, before, after in windows(x, kernel):
        span = size + before + after - extent
        if x.attribute("auto_pad", "").startswith("SAME"):
            if x.node.op_type.endswith("Pool") and max(x.attribute("dilations", [1])) > 1:
                raise Unknowable
            sizes.append(ceil_divide(size, stride))
        elif x.attribute("ceil_mode"):  # a window may not start in the padding
            sizes.append(minimum(ceil_divide(span, stride) + 1, ceil_divide(size + before, stride)))
        elif x.node.op_type.endswith("Pool") and lo(span) < 0:
            sizes.append(monotone("windows", _short_windows, span, stride))
        else:
            sizes.append(maximum(floor_divide(span, stride) + 1, 1))
    return sizes


def _short_windows(span: float, stride: int) -> float:
    """ONNX Runtime pools an axis shorter than the window too, and divides towards zero."""
    return max((floor(span / stride) if span >= 0 else -floor(-span / stride)) + 1, 0)


@shape_rule("Conv ConvInteger QLinearConv")
def _conv(x: Operands) -> Shapes:
    weights = x.shape(3 if x.node.op_type == "QLinearConv" else 1)
    return [[x.shape()[0], weights[0], *_slide(x, weights[2:])]]


@shape_rule("AveragePool LpPool MaxPool")
def _pool(x: Operands) -> Shapes:
    return [[*x.shape()[:2], *_slide(x, list(x.attribute("kernel_shape")))]]


@shape_rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _global_pool(x: Operands) -> Shapes:
    shape = x.shape()
    return [[*shape[:2], *[1] * len(shape[2:])]]


@shape_rule("ConvTranspose")
def _conv_transpose(x: Operands) -> Shapes:
    weights = x.shape(1)
    if x.attribute("auto_pad", "").startswith("SAME") or x.attribute("output_shape"):
        raise Unknowable
    extras = x.attribute("output_padding") or [0] * len(weights[2:])
    sizes = [
        (size - 1) * stride + extent + extra - before - after
        for (size, stride, extent, before, after), extra in zip(
            windows(x, weights[2:]), extras, strict=True
        )
    ]
    return [[x.shape()[0], weights[1] * x.attribute("group", 1), *sizes]]


@shape_rule("Resize Upsample", sized_by=(1, 2, 3))
def _resize(x: Operands) -> Shapes:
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
    for axis, scale in zip(
        axes, x.sizes(2 if len(x.node.inputs) > 2 else 1, "scales"), strict=True
    ):
        if isinstance(lo(scale), int) or (isinstance(scale, float) and scale.is_integer()):
            shape[axis] *= int(scale) if isinstance(scale, float) else scale
        else:
            shape[axis] = monotone("scale", _scaled, shape[axis], scale)
    return [shape]


def _scaled(size: float, scale: float) -> float:
    return floor(float(np.float32(size) * np.float32(scale)))


@shape_rule("RoiAlign")
def _roi_align(x: Operands) -> Shapes:
    plane = [x.attribute(f"output_{side}", 1) for side in ("height", "width")]
    return [[x.shape(1)[0], x.shape()[1], *plane]]


@shape_rule("GridSample")
def _grid_sample(x: Operands) -> Shapes:
    return [[*x.shape()[:2], *x.shape(1)[1:-1]]]


@shape_rule("GRU LSTM RNN")
def _recurrent(x: Operands) -> Shapes:
    if x.attribute("layout"):
        raise Unknowable
    (steps, batch, _), (directions, _, hidden) = x.shape(), x.shape(2)
    return [[steps, directions, batch, hidden], [directions, batch, hidden]]


@shape_rule("STFT", sized_by=(1, 3))
def _stft(x: Operands) -> Shapes:
    batch, samples, *_ = x.shape()
    length = x.sizes(3)[0] if x.given(3) else x.shape(2)[0]
    bins = floor_divide(length, 2) + 1 if x.attribute("onesided", 1) else length
    return [[batch, floor_divide(samples - length, x.sizes(1)[0]) + 1, bins, 2]]
