"""Counts the FLOPs and the memory traffic of a node at the opt shapes."""

from __future__ import annotations

import math

import onnx_ir as ir

from partitioner.model.graph import attribute, bodies, constant, is_if, operand, written
from partitioner.planning.shapes.analysis import Analysis
from partitioner.planning.shapes.size import opt

_VIEWS = frozenset("Dropout Flatten Identity Reshape Shape Size Squeeze Unsqueeze".split())
_SELECTS = frozenset("Gather GatherElements GatherND RoiAlign Slice".split())
_MOVES = frozenset(
    """Cast Concat ConstantOfShape DepthToSpace Expand Gather GatherElements GatherND Pad
    Range Slice SpaceToDepth Split Tile Transpose""".split()
)
_WEIGHTS = {"QLinearConv": 3}  # the operand that holds the weights, if not the second
_PRODUCTS = frozenset(
    """DynamicQuantizeMatMul FusedMatMul MatMul MatMulInteger MatMulIntegerToFloat
    MatMulNBits QLinearMatMul""".split()
)


class Work:
    def __init__(self, analysis: Analysis) -> None:
        self._fact = analysis.fact
        self._nested: dict[ir.Node, tuple[int, int]] = {}

    def __call__(self, node: ir.Node) -> tuple[int, int]:
        """FLOPs and bytes. Both branches of an If count, and a Loop's body once per known trip."""
        if node.attributes and (inner := bodies(node)):
            if node not in self._nested:
                parts = [self(step) for body in inner for step in body]
                trips = constant(operand(node, 0)) if node.op_type == "Loop" else None
                times = 1 if trips is None or is_if(node) else min(max(int(trips.max()), 0), 10_000)
                self._nested[node] = (
                    times * sum(p[0] for p in parts),
                    times * sum(p[1] for p in parts),
                )
            return self._nested[node]
        if node.op_type in _VIEWS:
            return 0, 0
        made = sum(self._fact(value).nbytes for value in written(node))
        read = (
            made
            if node.op_type in _SELECTS
            else sum(self._fact(v).nbytes for v in node.inputs if v is not None)
        )
        if (
            node.op_type == "NonMaxSuppression"
        ):  # it reads every box again for each one that it keeps
            read += (
                self._fact(node.outputs[0]).elements
                // 3
                * self._fact(node.inputs[0] or node.outputs[0]).nbytes
                // 2
            )
        return self._flops(node), made + read

    def _shape(self, value: ir.Value | None) -> list[int]:
        return (
            [] if value is None else [max(opt(size), 0) for size in self._fact(value).shape or ()]
        )

    def _flops(self, node: ir.Node) -> int:
        op = node.op_type
        if op in _MOVES or not node.inputs:
            return 0
        made = self._fact(node.outputs[0]).elements
        x, weights = self._shape(node.inputs[0]), self._shape(operand(node, _WEIGHTS.get(op, 1)))
        if op in ("Conv", "ConvInteger", "FusedConv", "QLinearConv"):
            return 2 * made * math.prod(weights[1:])
        if op == "ConvTranspose":
            return 2 * math.prod(x) * math.prod(weights[1:])
        if (op in _PRODUCTS or op in ("Gemm", "FusedGemm")) and x:
            return 2 * made * x[-2 if attribute(node, "transA") and len(x) > 1 else -1]
        if op in ("GRU", "LSTM", "RNN", "DynamicQuantizeLSTM"):
            return (
                2
                * math.prod(x[:2])
                * (math.prod(weights) + math.prod(self._shape(operand(node, 2))))
            )
        if op == "Einsum":
            terms = attribute(node, "equation", "").replace(" ", "").partition("->")[0].split(",")
            sizes: dict[str, int] = {}
            for term, value in zip(terms, node.inputs, strict=False):
                shape, letters = self._shape(value), term.rpartition("...")[2]
                sizes.update(zip(letters[::-1], shape[::-1], strict=False))
                sizes["..."] = max(
                    sizes.get("...", 1), math.prod(shape[: len(shape) - len(letters)])
                )
            return len(terms) * math.prod(sizes.values())
        if op.endswith("Attention") and len(x) > 2:
            projects = len(weights) == 2  # otherwise the second operand holds the keys
            keys = x[-2] if projects or len(weights) < 3 else weights[-2]
            return 4 * made * keys + (2 * math.prod(x) * weights[-1] if projects else 0)
        if op.endswith("Pool") and (kernel := attribute(node, "kernel_shape")):
            return made * int(math.prod(kernel))
        if op == "RoiAlign":
            return made * 8 * int(attribute(node, "sampling_ratio") or 2) ** 2
        return max(made, math.prod(x) if x else 0)
