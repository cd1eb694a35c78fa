"""Faults of TensorRT's builder and kernels, which no parsed network shows.

Each holds for one flavour or both, from a release on. None is known to have been mended, so none
has a last release. Those of classic TensorRT rest on its users' reports.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from partitioner.engines.flavour import Toolchain
from partitioner.model.graph import attribute, producer
from partitioner.planning.shapes.analysis import Analysis
from partitioner.planning.shapes.size import hi

_LARGEST_K = 3840
_VIEWS = ("Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class _Fault(NamedTuple):
    op: str
    since: dict[str, tuple[int, ...]]  # per flavour: the first release that has it
    applies: Callable[[Analysis, ir.Node], bool]
    words: str


def release_fault(toolchain: Toolchain, analysis: Analysis, node: ir.Node) -> str | None:
    for fault in _FAULTS:
        if fault.op == node.op_type and toolchain.flavour in fault.since:
            version = tuple(map(int, re.findall(r"\d+", toolchain.version)))
            if version >= fault.since[toolchain.flavour] and fault.applies(analysis, node):
                return fault.words
    return None


def _k_may_grow(analysis: Analysis, node: ir.Node) -> bool:
    """The builder refuses a constant K that is too large. For any other it adds an assertion."""
    if len(node.inputs) < 2 or node.inputs[1] is None or node.inputs[1].const_value is not None:
        return False
    shape = analysis.fact(node.outputs[0]).shape
    return shape is None or bool(hi(shape[attribute(node, "axis", -1)]) > _LARGEST_K)


def _follows_if(analysis: Analysis, node: ir.Node) -> bool:
    source = node.inputs[0]
    if source is None or None not in (analysis.fact(source).fixed or [None]):
        return False
    while (step := producer(source, *_VIEWS)) is not None:
        source = step.inputs[0]
    return producer(source, "If") is not None


_FAULTS = [
    _Fault(
        "TopK",
        {"rtx": (1,), "classic": (8,)},
        _k_may_grow,
        f"K can exceed {_LARGEST_K}, past which an engine fails",
    ),
    _Fault(  # NVIDIA/TensorRT issue 4646
        "GridSample",
        {"classic": (8,)},
        lambda analysis, node: attribute(node, "mode") in ("linear", "cubic"),
        "classic TensorRT knows only the names of the modes before opset 20, and uses nearest",
    ),
    _Fault(  # NVIDIA/TensorRT issue 4846
        "Resize",
        {"classic": (11,)},
        _follows_if,
        "classic TensorRT 11 gives wrong numbers for a Resize of an If's result of varying size",
    ),
]
