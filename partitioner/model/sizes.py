"""Where ONNX's shape inference and ONNX Runtime's kernels disagree, which the sweep finds.

A size that is dropped here is not lost: the shape analysis has rules that follow ONNX Runtime, and
runs the model where it has none.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from partitioner.model.graph import attribute, constant, operand
from partitioner.model.kinds import Dims
from partitioner.model.vocabulary import ATTRIBUTES

# The inference of some rarer operators reads an unknown size as 0, and reports a wrong static one.
_SOUND_WHEN_DYNAMIC = (ATTRIBUTES.keys() - {"Attention"}) | set(
    """ConvInteger DynamicQuantizeLinear MatMulInteger OneHotEncoder OptionalGetElement
    QLinearConv QLinearMatMul RandomNormalLike RandomUniformLike Scaler""".split()
)


def trusted(node: ir.Node, operands: Sequence[Dims | None], inferred: Dims) -> Dims | None:
    """As much of an output's inferred shape as ONNX Runtime is sure to give it."""
    op, unknown = node.op_type, (None,) * len(inferred)
    if op not in _SOUND_WHEN_DYNAMIC and any(dims is None or None in dims for dims in operands):
        return unknown
    if op == "ConvTranspose" and attribute(node, "output_shape"):
        return operands[0] and (None,) * len(operands[0])
    same = attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    if attribute(node, "ceil_mode") or (same and op != "Conv") or op == "MaxUnpool":
        return inferred[:2] + unknown[2:]
    if op in ("Resize", "Upsample"):
        return _resized(node, inferred)
    if op == "Einsum":  # ONNX takes a letter's first size, and ONNX Runtime broadcasts
        return tuple(None if size == 1 else size for size in inferred)
    if op == "PRelu":  # ONNX Runtime also broadcasts the input to the slope
        return _broadcast(inferred, operands[1])
    if op == "Slice" and operand(node, 4) is not None:
        steps = constant(operand(node, 4))
        return inferred if steps is not None and (steps > 0).all() else _sliced(node, inferred)
    if op in ("Squeeze", "Unsqueeze"):
        return inferred if _has_plain_axes(node, operands, inferred) else None
    return unknown if op == "NonZero" and operands[0] == () else inferred


def _resized(node: ir.Node, inferred: Dims) -> Dims:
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


def _broadcast(shape: Dims, other: Dims | None) -> Dims | None:
    if other is None:
        return None
    rank = max(len(shape), len(other))
    shape, other = ((1,) * (rank - len(dims)) + dims for dims in (shape, other))
    return tuple(b if a == 1 else a for a, b in zip(shape, other, strict=True))


def _sliced(node: ir.Node, inferred: Dims) -> Dims:
    """The two clamp the ends of a backward slice differently."""
    axes = constant(operand(node, 3))
    listed = range(len(inferred)) if axes is None else axes.reshape(-1) % len(inferred)
    return tuple(None if axis in listed else size for axis, size in enumerate(inferred))


def _has_plain_axes(node: ir.Node, operands: Sequence[Dims | None], inferred: Dims) -> bool:
    """ONNX Runtime takes an empty list for none, and negative axes before opset 11 allowed them."""
    listed, given = attribute(node, "axes"), constant(operand(node, 1))
    if listed is None and given is None:
        return operand(node, 1) is None
    count = len(listed) if given is None else given.size
    return (
        bool(count) and operands[0] is not None and abs(len(inferred) - len(operands[0])) == count
    )
