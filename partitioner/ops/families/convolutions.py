"""Convolutions, and the short-time Fourier transform, which TensorRT makes into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from partitioner.engines.request import Inexact
from partitioner.graph.nodes import attribute
from partitioner.graph.symbolic import Unknowable, floor_divide
from partitioner.ops import rewrites, work
from partitioner.ops.emit import Declined, Emitter, NewValues, require
from partitioner.ops.operands import Operands, Shapes, SizeOperands
from partitioner.ops.spec import MICROSOFT, Half, OpSpec, Trait, supported
from partitioner.ops.windows import slide, trust_windows, windows
from partitioner.tensors.kinds import Dims

_CONV = "auto_pad dilations group kernel_shape pads strides"


def conv_shape(x: Operands, weights: int = 1) -> Shapes:
    channels, _, *kernel = x.shape(weights)
    return [[x.shape()[0], channels, *slide(x, kernel)]]


def conv_work(x: Operands, weights: int = 1) -> work.Work:
    return work.computes(x, 2 * x.result().elements * math.prod(x.typical(weights)[1:]))


def _transposed_shape(x: SizeOperands) -> Shapes:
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


def _trust_transposed(
    node: ir.Node, operands: Sequence[Dims | None], inferred: Dims
) -> Dims | None:
    if attribute(node, "output_shape"):
        return operands[0] and (None,) * len(operands[0])
    return trust_windows(node, operands, inferred)


def _stft_shape(x: SizeOperands) -> Shapes:
    batch, samples, *_ = x.shape()
    length = x.sizes(3)[0] if x.given(3) else x.shape(2)[0]
    bins = floor_divide(length, 2) + 1 if x.attribute("onesided", 1) else length
    return [[batch, floor_divide(samples - length, x.sizes(1)[0]) + 1, bins, 2]]


def _transposed_padding(e: Emitter) -> NewValues | None:
    """Writes out the padding that ONNX Runtime derives."""
    mode, wanted = e.attribute("auto_pad", "NOTSET"), e.attribute("output_shape")
    if not wanted and mode in ("NOTSET", ""):
        return None
    e.mends("TensorRT derives another padding from auto_pad and output_shape than ONNX Runtime")
    kernel = e.static(e.input(1), np.s_[2:])
    strides = e.attribute("strides") or [1] * len(kernel)
    dilations = e.attribute("dilations") or [1] * len(kernel)
    extra = np.array(e.attribute("output_padding") or [0] * len(kernel))
    excess = (np.array(kernel) - 1) * dilations + 1 + extra - strides  # over size * stride
    if wanted:
        excess += np.multiply(e.static(e.input(0), np.s_[2:]), strides) - wanted[-len(kernel) :]
        extra -= np.minimum(excess, 0)
        require((extra < np.maximum(strides, dilations)).all(), "its output_shape is too large")
    total = np.maximum(excess, 0) if wanted or mode != "VALID" else 0 * excess
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    pads = np.concatenate([before, total - before]).tolist()
    return e.amended(auto_pad=None, output_shape=None, pads=pads, output_padding=extra.tolist())


def _transposed_bias(e: Emitter) -> NewValues | None:
    x, weights, bias = (e.input(index) for index in range(3))
    extra = e.attribute("output_padding", ())
    if not any(extra) or (weights.const_value is not None and bias.const_value is not None):
        return None
    e.mends("TensorRT leaves a bias that is not constant out of the output_padding")
    y = e.make("ConvTranspose", x, weights, **e.node.attributes)
    return [e.add(y, e.make("Reshape", bias, e.const([-1] + [1] * len(extra))))]


def _fused_conv(e: Emitter) -> NewValues:
    e.covers(f"{_CONV} activation activation_params", inputs=4)
    attributes = {name: own for name, own in e.node.attributes.items() if name in _CONV.split()}
    y = e.add(e.make("Conv", *filter(None, e.node.inputs[:3]), **attributes), e.optional(3))
    match e.attribute("activation"), list(e.attribute("activation_params", ())):
        case None, []:
            return [y]
        case ("Relu" | "Sigmoid" | "Tanh") as op, []:
            return [e.make(op, y)]
        case "LeakyRelu", [alpha]:
            return [e.make("LeakyRelu", y, alpha=alpha)]
        case "HardSigmoid", [alpha, beta]:
            return [e.make("HardSigmoid", y, alpha=alpha, beta=beta)]
        case "Clip", [low, high]:
            return [e.clip(y, low, high)]
    raise Declined(f"the rule does not cover the activation {e.attribute('activation')!r}")


_convolution = partial(
    supported,
    half=Half.SAFE | Half.SHRINKS,
    inexact=Inexact.SUMS | Inexact.TF32,
    traits=Trait.ENDS_NAN_SEARCH,
    sweep="convolution",
)

OPS = [
    _convolution("Conv", attributes=_CONV, shape=conv_shape, work=conv_work),
    _convolution(
        "ConvTranspose",
        attributes=f"{_CONV} output_padding output_shape",
        mends=[_transposed_padding, _transposed_bias],
        trust=_trust_transposed,
        shape=_transposed_shape,
        work=lambda x: work.computes(x, 2 * math.prod([*x.typical(), *x.typical(1)[1:]])),
    ),
    supported(
        "STFT",
        attributes="onesided",
        mends=[rewrites.erratic_nan],
        shape=_stft_shape,
        sized_by=(1, 3),
        inexact=Inexact.SUMS | Inexact.TF32,
        sweep="stft",
    ),
    OpSpec("FusedConv", MICROSOFT, lowering=_fused_conv, work=conv_work),
]
