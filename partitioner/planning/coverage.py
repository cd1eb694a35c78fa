"""Which nodes our own CUDA kernels can take."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from partitioner.model.graph import attribute, constant, operand
from partitioner.planning.subgraph import Subgraphs

_TYPE = ir.DataType
_NONZERO_TYPES = (_TYPE.BOOL, _TYPE.UINT8, _TYPE.FLOAT, _TYPE.INT32, _TYPE.INT64)


def kernel_settings(subgraphs: Subgraphs, node: ir.Node) -> dict[str, Any] | None:
    """The node's attributes and constant operands as its kernel takes them; None if none can."""
    tensors = {"NonZero": 1, "NonMaxSuppression": 2, "RoiAlign": 3}.get(node.op_type)
    if tensors is None or not subgraphs.model.is_standard(node):
        return None
    inputs = subgraphs.inputs([node])
    facts = [subgraphs.analysis.fact(value) for value in (*inputs, *node.outputs)]
    batches = constant(operand(node, 2)) if node.op_type == "RoiAlign" else None
    if inputs != list(node.inputs[: tensors - (batches is not None)]) or any(
        fact.shape_range is None for fact in facts
    ):
        return None
    if node.op_type == "NonZero":
        covered = facts[0].kind.dtype in _NONZERO_TYPES and 1 <= len(facts[0].shape or ()) <= 8
        return {} if covered else None
    if facts[0].kind.dtype != _TYPE.FLOAT:
        return None
    if node.op_type == "NonMaxSuppression":
        limit, overlap, score = (constant(operand(node, index)) for index in (2, 3, 4))
        if any(array is not None and array.size != 1 for array in (limit, overlap, score)):
            return None
        if overlap is not None and not 0 <= overlap.item() <= 1:
            return None
        floor = None if score is None else float(score.item())
        if floor is not None and not abs(floor) < float("inf"):
            return None
        return {
            "limit": 0 if limit is None else min(max(int(limit.item()), 0), 2**31 - 1),
            "overlap": 0.0 if overlap is None else float(overlap.item()),
            "floor": floor,
            "centred": bool(attribute(node, "center_point_box", 0)),
        }
    mode = "half_pixel" if subgraphs.model.opsets[""] >= 16 else "output_half_pixel"
    return {
        "batches": None if batches is None else batches.tolist(),
        "height": attribute(node, "output_height", 1),
        "width": attribute(node, "output_width", 1),
        "sampling": attribute(node, "sampling_ratio", 0),
        "scale": attribute(node, "spatial_scale", 1.0),
        "half_pixel": attribute(node, "coordinate_transformation_mode", mode) == "half_pixel",
        "maximum": attribute(node, "mode", "avg").lower() == "max",
    }
