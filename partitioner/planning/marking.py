"""A verdict for each node: the user's exclusions first, then our rules, then TensorRT's parser."""

from __future__ import annotations

import onnx_ir as ir

from partitioner.model.graph import bodies, is_if
from partitioner.planning.probe import Prober
from partitioner.planning.rules import Rules, range_problem, rank_problem, type_problem
from partitioner.planning.selection import Selection
from partitioner.planning.subgraph import Subgraphs
from partitioner.planning.verdicts import Reason, Rejection


class Marker:
    def __init__(
        self, subgraphs: Subgraphs, selection: Selection, rules: Rules, probe: Prober
    ) -> None:
        self._subgraphs, self._selection, self._rules, self._probe = (
            subgraphs,
            selection,
            rules,
            probe,
        )
        self._verdicts: dict[ir.Node, Rejection | None] = {}
        self._by_rule: dict[ir.Node, Rejection | None] = {}

    def __call__(self, node: ir.Node) -> Rejection | None:
        """None if the node may go into an engine."""
        served = self._subgraphs.model.serves.get(node)
        if served is not None and served.graph is not None and (verdict := self(served)):
            return Rejection(verdict.reason, f"it serves {served.name!r}: {verdict.detail}")
        if node not in self._verdicts:
            verdict = self._own_verdict(node, shapes_known=True)
            if verdict is None and (words := self._probe(node)):
                verdict = Rejection(Reason.CONTROL_FLOW if bodies(node) else Reason.OPERATOR, words)
            self._verdicts[node] = verdict
        return self._verdicts[node]

    def reject(self, node: ir.Node, rejection: Rejection) -> None:
        self._verdicts[node] = rejection

    def _own_verdict(self, node: ir.Node, shapes_known: bool) -> Rejection | None:
        if flag := self._selection.exclusion(node):
            return Rejection(Reason.EXCLUDED, flag)
        if not (node.attributes and bodies(node)):
            return self._rules(node, shapes_known=shapes_known)
        if node not in self._by_rule:  # remembered, so that each body is examined once
            own = self._rules(node, shapes_known=shapes_known)
            self._by_rule[node] = own or self._inside(node, shapes_known)
        return self._by_rule[node]

    def _inside(self, node: ir.Node, shapes_known: bool) -> Rejection | None:
        for inner in (inner for body in bodies(node) for inner in body):
            if verdict := self._own_verdict(inner, shapes_known and is_if(node)):
                if verdict.reason == Reason.CONTROL_FLOW:
                    return verdict
                cause = (
                    f"{inner.name!r} ({inner.op_type}) inside it cannot go to TensorRT: "
                    f"{verdict.detail}"
                )
                return Rejection(Reason.CONTROL_FLOW, cause)
            if any(value.name in self._selection.cuts for value in inner.outputs):
                return Rejection(
                    Reason.CONTROL_FLOW, f"--cut-at names an output of {inner.name!r} inside it"
                )
        for value in self._subgraphs.inputs([node]) if shapes_known else ():
            rules = self._rules
            if (
                words := type_problem(rules, node, value)
                or rank_problem(rules, value)
                or range_problem(rules, value)
            ):
                return Rejection(Reason.CONTROL_FLOW, words)
        return None
