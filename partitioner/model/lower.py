"""Applies the rules in an operator's entry to a node."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from partitioner.graph.model import Decline
from partitioner.graph.nodes import bodies, detach, is_settled, walk
from partitioner.ops.emit import Circumstances, Declined, Emitter, NewValues, Rule
from partitioner.ops.registry import in_tensorrt, spec_of
from partitioner.ops.rewrites import function_body
from partitioner.ops.spec import MICROSOFT

_MICROSOFT_OPSET = 11  # the rules use Range, and Clip with inputs


class Lowerer:
    def __init__(self, around: Circumstances, *, dequantize: bool) -> None:
        self._around, self._model, self._dequantize = around, around.model, dequantize
        self.declines: dict[ir.Node, Decline] = {}
        self.serves: dict[ir.Node, ir.Node] = {}
        self.dequantised = False

    def lower(self, node: ir.Node) -> tuple[Sequence[ir.Node], NewValues] | None:
        """The nodes that replace this one, and their results. None if it stays."""
        rules = self._rules(node)
        if not rules or self._is_left_alone(node):
            return None
        for rule in rules:
            emitter, results = Emitter(self._around, node), None
            try:
                results = rule(emitter)
            except Declined as declined:
                self.declines[node] = Decline(str(declined), emitter.fault)
            if results is not None:
                self.dequantised |= rule is spec_of(node).dequantizing
                if (successor := emitter.successor) is not None:
                    helpers = emitter.nodes[: emitter.nodes.index(successor)]
                    self.serves.update(dict.fromkeys(helpers, successor))
                return emitter.nodes, results
            for unused in emitter.nodes:
                detach(unused, with_bodies=False)
            if emitter.fault:
                break
        return None

    def _rules(self, node: ir.Node) -> list[Rule]:
        spec = spec_of(node)
        by_definition = function_body if not node.domain and spec.attributes is None else None
        dequantizing = spec.dequantizing if self._dequantize else None
        return [
            rule for rule in (*spec.mends, spec.lowering or by_definition, dequantizing) if rule
        ]

    def _is_left_alone(self, node: ir.Node) -> bool:
        model = self._model
        if is_settled(node) or node.op_identifier() in model.functions:
            return True
        if node.domain == MICROSOFT and model.opsets[""] < _MICROSOFT_OPSET:
            return True
        inside = (inner for body in bodies(node) for inner in walk(body))
        return bool(model.selection.exclusion(node)) or any(map(self._keeps_its_owner_out, inside))

    def _keeps_its_owner_out(self, inner: ir.Node) -> bool:
        """A Loop that stays on the CPU anyway needs no mending."""
        lacking = not inner.domain and not in_tensorrt(inner.op_type)
        return lacking or bool(self._model.selection.exclusion(inner))
