"""The NMS layer. Only classic TensorRT builds it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from partitioner.engines.network.graph import Array, Layer


def _nms(
    layer: Layer,
    boxes: Array,
    scores: Array,
    most: Array,
    overlap: Array | None = None,
    floor: Array | None = None,
) -> tuple[Array, int]:
    """`scores` is [batch, boxes, classes]. The rows chosen are (batch, class, box).

    Within an item of the batch they are in order of score, whatever their class.
    """
    chosen = []
    for item, own in enumerate(scores):
        order = np.argsort(-own, axis=None, kind="stable")[: layer["topk_box_limit"]]
        kept: dict[int, list[Array]] = {}
        for box, kind in zip(*np.unravel_index(order, own.shape), strict=True):
            if not own[box, kind] > (0 if floor is None else floor.item()):
                break
            per_class = boxes[item, box].reshape(-1, 4)
            corners = _corners(layer, per_class[kind % len(per_class)])
            others = kept.setdefault(int(kind), [])
            limit = 0 if overlap is None else overlap.item()
            if len(others) < most.item() and not any(_iou(corners, o) > limit for o in others):
                others.append(corners)
                chosen.append((item, kind, box))
    return np.array(chosen, np.int64).reshape(-1, 3), len(chosen)


def _corners(layer: Layer, box: Array) -> Array:
    if layer["bounding_box_format"] == "CENTER_SIZES":
        return np.array([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2])
    return np.sort(box.reshape(2, 2), 0)


def _iou(one: Array, other: Array) -> float:
    shared = np.maximum(np.minimum(one[1], other[1]) - np.maximum(one[0], other[0]), 0).prod()
    union = (one[1] - one[0]).prod() + (other[1] - other[0]).prod() - shared
    return float(shared / union) if shared else 0.0


LAYERS: dict[str, Callable[..., Any]] = {"NMS": _nms}
