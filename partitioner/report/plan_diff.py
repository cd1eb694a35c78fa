"""Compares two plans: which of the user's nodes have moved between devices, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from partitioner.bundle import reader
from partitioner.bundle.format import Plan, all_blocks
from partitioner.errors import BundleError
from partitioner.schema.backends import ONNX_RUNTIME
from partitioner.system.paths import PathLike, as_path
from partitioner.tensors.ranges import range_text

_CPU = ONNX_RUNTIME.device


class NodePlace(msgspec.Struct):
    """Where a node runs. A rewritten one counts as on the CPU if any part of it is."""

    device: str
    op: str
    reason: str | None = None
    detail: str | None = None

    def __str__(self) -> str:
        return f"{self.device} ({self.reason}: {self.detail})" if self.reason else self.device


class NodeMove(msgspec.Struct):
    node: str
    old: NodePlace | None  # None if that plan lacks the node
    new: NodePlace | None


class Change(msgspec.Struct):
    field: str
    old: Any
    new: Any


class PlanDiff(msgspec.Struct):
    changes: list[Change]  # in the model, the ranges, the settings and the totals
    moves: list[NodeMove]

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self), indent=1).decode()

    def lines(self) -> Iterator[str]:
        yield from (f"{change.field}: {change.old} -> {change.new}" for change in self.changes)
        for move in self.moves:
            op = next(place.op for place in (move.new, move.old) if place)
            yield f"{move.node} ({op}): {move.old or 'absent'} -> {move.new or 'absent'}"
        count = len(self.moves)
        yield f"{count} nodes have moved." if count > 1 else f"{count or 'No'} node has moved."


def load_plan(path: PathLike) -> Plan:
    """Read a bundle's plan, or the output of `plan --json`."""
    if as_path(path).is_dir():
        return reader.read_plan(path)
    try:
        return msgspec.json.decode(as_path(path).read_bytes(), type=Plan)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(
            f"{path} is not a plan ({error}); give a bundle, or the output of `plan --json`"
        ) from error


def compare_plans(old: Plan, new: Plan) -> PlanDiff:
    """Match nodes by name. One that a plan lacks has moved only if the other has it on the CPU."""
    before, after = _places(old), _places(new)
    moves = []
    for node in after | before:
        pair = before.get(node), after.get(node)
        devices = {place.device for place in pair if place}
        if len(devices) > 1 or (None in pair and _CPU in devices):
            moves.append(NodeMove(node, *pair))
    was, now = _fields(old), _fields(new)
    changes = [Change(name, was.get(name), now.get(name)) for name in was | now]
    return PlanDiff([change for change in changes if change.old != change.new], moves)


def _places(plan: Plan) -> dict[str, NodePlace]:
    places: dict[str, NodePlace] = {}
    for block in all_blocks(plan.blocks):
        for node, op in zip(block.nodes, block.ops, strict=False):
            places[plan.origins.get(node, node)] = NodePlace(block.device, op)
    for cause in plan.fallbacks:
        places[plan.origins.get(cause.node, cause.node)] = NodePlace(
            _CPU, cause.op, cause.reason, cause.detail
        )
    return places


def _fields(plan: Plan) -> dict[str, Any]:
    """Return what may explain a move, and the totals, under their names in `plan.json`."""
    fields: dict[str, Any] = {"source": plan.source, "producer": plan.producer}
    for name, part in (("toolchain", plan.toolchain), ("settings", plan.settings)):
        fields |= {f"{name}.{key}": value for key, value in msgspec.structs.asdict(part).items()}
    del fields["settings.calibration"]  # it has a number for each product
    fields |= {
        f"input_ranges.{name}": range_text(bounds) for name, bounds in plan.input_ranges.items()
    }
    return fields | {"summary.engines": plan.summary.engines, "fallbacks": len(plan.fallbacks)}
