"""The check of an engine's inputs against its ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from partitioner.engines.request import Range


def outside(
    feed: Mapping[str, Any], shapes: Mapping[str, Range], values: Mapping[str, Range]
) -> str | None:
    """Which input lies outside its range, if any does. Only those in `values` need hold data."""
    for name, span in shapes.items():
        if not _within(feed[name].shape, span):
            return f"{name!r} has shape {list(feed[name].shape)}, outside {span[0]} to {span[2]}"
    for name, span in values.items():
        if not _within(found := feed[name].reshape(-1).tolist(), span):
            return f"{name!r} has the values {found}, outside {span[0]} to {span[2]}"
    return None


def _within(sizes: Sequence[int], span: Range) -> bool:
    low, _, high = span
    return len(sizes) == len(low) and all(
        a <= n <= b for a, n, b in zip(low, sizes, high, strict=True)
    )
