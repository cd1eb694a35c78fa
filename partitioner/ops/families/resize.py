"""Resize, Upsample and GridSample."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from partitioner.engines.request import Inexact
from partitioner.graph.nodes import attribute, constant, operand, producer
from partitioner.graph.symbolic import Unknowable, floor, lo, monotone
from partitioner.ops import rewrites
from partitioner.ops.emit import FLOATS, Declined, Emitter, NewValues, require
from partitioner.ops.guarding import Guard, all_finite
from partitioner.ops.operands import Operands, Shapes, SizeOperands
from partitioner.ops.resize_gathers import fix_positions, resized_by_gathers
from partitioner.ops.resize_matrices import resized_by_matrices
from partitioner.ops.size_guards import require_opt_sizes, require_same_size
from partitioner.ops.spec import Half, Refusal, Trait, by_values, supported
from partitioner.tensors.value_types import Dims

_VIEWS = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def _resize_shape(x: SizeOperands) -> Shapes:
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
            shape[axis] = monotone("scale", _scaled_size, shape[axis], scale)
    return [shape]


def _scaled_size(size: float, scale: float) -> float:
    return floor(float(np.float32(size) * np.float32(scale)))


def _trust_resize(node: ir.Node, operands: Sequence[Dims | None], inferred: Dims) -> Dims:
    """Trust the shape only if the scales have few binary digits.

    ONNX multiplies in float64, and ONNX Runtime in float32: 640 times 0.7 is 447 or 448.
    """
    scales = attribute(node, "scales")
    if (array := constant(operand(node, 2 if len(node.inputs) > 2 else 1))) is not None:
        scales = array.reshape(-1).tolist()
    stretches = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if stretches and not crops and all((float(scale) * 64).is_integer() for scale in scales or ()):
        return inferred
    return (None,) * len(inferred)


def _after_if_refusal(x: Operands) -> str | None:
    """Reject a Resize of an If's result of varying size (NVIDIA/TensorRT issue 4846)."""
    source = x.node.inputs[0]
    while (step := producer(source, *_VIEWS)) is not None:
        source = step.inputs[0]
    if producer(source, "If") is not None and None in (x.fact(0).fixed or [None]):
        return (
            "classic TensorRT 11 gives wrong numbers for a Resize of an If's result of varying size"
        )
    return None


def _mode_name_refusal(x: Operands) -> str | None:
    """Reject the mode names that opset 20 gave GridSample (NVIDIA/TensorRT issue 4646)."""
    if x.attribute("mode") in ("linear", "cubic"):
        return (
            "classic TensorRT knows only the names of the modes before opset 20, and uses nearest"
        )
    return None


def _lower_resize(e: Emitter) -> NewValues:
    """Lower to gathers, which serve any size, or else to matrices, which need fixed sizes."""
    require(e.dtype(e.input(0)) in FLOATS, "it does not resize float32 or float16")
    policy = e.attribute("keep_aspect_ratio_policy", "stretch")
    require(policy == "stretch", f"the rule does not cover keep_aspect_ratio_policy={policy!r}")
    crops = e.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not e.attribute("antialias") and not crops:
        with contextlib.suppress(Declined):
            return resized_by_gathers(e)
    return resized_by_matrices(e)


def _guard_resize(g: Guard) -> None:
    """Require finite data unless the mode is nearest, which only copies."""
    if g.x.attribute("mode", "nearest") != "nearest":
        all_finite(g)
    for index in filter(g.x.given, range(1, len(g.inputs))):
        g.rely_on_ranges(index)


def _guard_grid_sample(g: Guard) -> None:
    """Check data and sizes, and bound the coordinates: a vast one overflows as a position."""
    g.require_finite(0)
    g.require_between(1, -(2.0**24), 2.0**24)
    require_same_size(g, (0, 0), (1, 0))
    require_opt_sizes(g, 1, [-1])


_resize = partial(
    supported,
    refusals=[rewrites.NO_INTEGERS],
    probe_key=by_values,
    correctness_rewrites=[rewrites.refuse_tested_nan, fix_positions],
    alternative_lowering=_lower_resize,
    traits=Trait.FAILS_ON_SIZES_FROM_DATA,
    guard=_guard_resize,
    trust=_trust_resize,
    shape=_resize_shape,
    sized_by=(1, 2, 3),
    inexact=Inexact.SUMS | Inexact.RESAMPLES,
    sweep="resize",
)

OPS = [
    _resize(
        "Resize",
        attributes="""antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
            extrapolation_value keep_aspect_ratio_policy mode nearest_mode""",
        refusals=[
            Refusal(_after_if_refusal, since={"classic": (11,)}, across_profiles=True),
            rewrites.NO_INTEGERS,
        ],
        half=Half.SAFE,
        half_operands=1,
    ),
    _resize("Upsample", attributes="mode scales"),
    supported(
        "GridSample",
        attributes="align_corners mode padding_mode",
        refusals=[Refusal(_mode_name_refusal, since={"classic": (8,)})],
        correctness_rewrites=[rewrites.refuse_tested_nan],
        guard=_guard_grid_sample,
        shape=lambda x: [[*x.shape()[:2], *x.shape(1)[1:-1]]],
        inexact=Inexact.SUMS,
        sweep="grid_sample",
    ),
]
