"""From verdicts to blocks, for the top level and for the branches of each If on the host."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from partitioner.detector.dag import Grouping, Mask
from partitioner.detector.latency import Costs, predict, trades
from partitioner.detector.stages import lower_bound, split
from partitioner.detector.strategies import group
from partitioner.model.graph import RANDOM, bodies, branches, is_if
from partitioner.planning.blocks import (
    CPU,
    CUDA,
    TENSORRT,
    Block,
    audit,
    every_block,
    repeat_cheap_nodes,
    wire,
)
from partitioner.planning.marking import Marker
from partitioner.planning.options import Options
from partitioner.planning.profile import DeviceProfile
from partitioner.planning.scope import Scope
from partitioner.planning.selection import Selection
from partitioner.planning.subgraph import Subgraphs
from partitioner.planning.verdicts import Reason, Rejection
from partitioner.planning.work import Work

_CONSTANT = Rejection(Reason.CONSTANT, "it reads only constants, and the host needs its result")
_ARITHMETIC = Rejection(Reason.UNPROFITABLE, "it is shape arithmetic that only CPU nodes read")


@dataclass
class Partition:
    blocks: list[Block] = field(default_factory=list)
    fallbacks: dict[ir.Node, Rejection] = field(default_factory=dict)
    witnesses: list[ir.Node] = field(default_factory=list)  # one per engine that any plan needs
    predicted_ns: int = 0
    cpu_ns: int = 0  # predicted with nothing offloaded

    @property
    def engines(self) -> int:
        return sum(block.device == TENSORRT for block in every_block(self.blocks))


@dataclass
class Planner:
    subgraphs: Subgraphs
    selection: Selection
    marker: Marker
    work: Work
    profile: DeviceProfile
    options: Options
    has_kernel: Callable[[ir.Node], bool]
    _scopes: dict[ir.Graph, Scope] = field(default_factory=dict)

    def __call__(self, supposed: Collection[ir.Node] = ()) -> Partition:
        """`supposed` nodes count as supported, to see what that would gain."""
        graph = self.subgraphs.model.graph
        return self._plan(graph, list(graph.inputs), supposed)

    def scope(self, graph: ir.Graph) -> Scope:
        if graph not in self._scopes:
            self._scopes[graph] = Scope(
                graph, self.subgraphs, self.selection, self.work, self.profile
            )
        return self._scopes[graph]

    def _plan(
        self, graph: ir.Graph, outer: list[ir.Value], supposed: Collection[ir.Node]
    ) -> Partition:
        scope, options = self.scope(graph), self.options
        verdicts = self._verdicts(scope, supposed)
        marked = np.array([verdict is None for verdict in verdicts], bool)
        costs = dataclasses.replace(scope.costs, cpu=scope.costs.cpu.copy())
        result = Partition(cpu_ns=int(costs.cpu.sum()) + costs.cpu_block)
        opened: dict[ir.Node, list[Partition]] = {}
        kernels = np.zeros_like(marked)
        for index in np.flatnonzero(~marked).tolist():
            node, verdict = scope.nodes[index], verdicts[index]
            if verdict is not None and verdict.reason == Reason.EXCLUDED:
                continue
            kernels[index] = options.kernels and self.has_kernel(node)
            if is_if(node):
                sides = [
                    self._plan(body, self.subgraphs.inputs([node]), supposed)
                    for body in branches(node)
                ]
                if any(block.device != CPU for side in sides for block in every_block(side.blocks)):
                    opened[node] = sides
                    costs.cpu[index] = sum(side.predicted_ns for side in sides)
        if kernels.any():
            costs = dataclasses.replace(costs, resident=kernels)

        grouping = group(scope.dag, marked, options.strategy, costs, options.min_block_size)
        result.predicted_ns = predict(scope.dag, grouping, costs)
        result.witnesses = [
            scope.nodes[index] for index in lower_bound(scope.dag, grouping.offloaded)
        ]
        self._explain(scope, costs, marked, grouping.offloaded, verdicts)
        result.blocks = self._blocks(scope, grouping, kernels, opened)
        if not supposed:
            audit(result.blocks, graph, outer, self.subgraphs)
        reasons = dict(zip(scope.nodes, verdicts, strict=True))
        for block in result.blocks:
            if block.device == CPU:
                result.fallbacks.update(
                    (n, reasons[n] or _ARITHMETIC) for n in block.nodes if n not in block.copied
                )
            for side in opened.get(block.nodes[0], ()):
                block.branches.append(side.blocks)
                result.fallbacks.update(side.fallbacks)
                result.witnesses += side.witnesses
        return result

    def _verdicts(self, scope: Scope, supposed: Collection[ir.Node]) -> list[Rejection | None]:
        verdicts = [None if node in supposed else self.marker(node) for node in scope.nodes]
        if scope.constant.any():  # an engine that computed one would copy it back on every call
            edges = scope.dag.edges
            host = {int(node) for node in scope.dag.producer[scope.dag.is_output]}
            chosen = scope.constant[edges.source]
            for source, target in zip(
                edges.source[chosen][::-1].tolist(),
                edges.target[chosen][::-1].tolist(),
                strict=True,
            ):
                if verdicts[target] is not None or (scope.constant[target] and target in host):
                    host.add(source)
            for index in np.flatnonzero(scope.constant).tolist():
                if index in host and verdicts[index] is None:
                    verdicts[index] = _CONSTANT
        return verdicts

    def _explain(
        self,
        scope: Scope,
        costs: Costs,
        marked: Mask,
        offloaded: Mask,
        verdicts: list[Rejection | None],
    ) -> None:
        """Give a reason to each supported node that the strategy left on the CPU."""
        if not (declined := marked & ~offloaded).any():
            return
        options = self.options
        least = max(options.min_block_size, 2 if options.strategy == "mxnet" else 1)
        for index, trade in trades(scope.dag, offloaded, declined, costs).items():
            if options.strategy != "auto" or (trade.nodes < least and trade.saving > trade.price):
                verdicts[index] = Rejection(
                    Reason.SMALL_BLOCK, f"its engine would have fewer than {least} nodes"
                )
                continue
            subject = "it" if trade.nodes == 1 else f"its group of {trade.nodes} nodes"
            more = "" if trade.price >= trade.saving else ", and would split other blocks"
            verdicts[index] = Rejection(
                Reason.UNPROFITABLE,
                f"on the GPU {subject} would save a predicted {trade.saving / 1e3:.1f} us of "
                "compute, "
                f"and add {trade.price / 1e3:.1f} us of copies and launches{more}",
            )

    def _blocks(
        self, scope: Scope, grouping: Grouping, kernels: Mask, opened: Collection[ir.Node]
    ) -> list[Block]:
        alone = kernels | np.array([node in opened for node in scope.nodes], bool)
        if alone.any():
            grouping = split(scope.dag, grouping, alone)
        members: list[list[int]] = [[] for _ in grouping.is_engine]
        for index, number in enumerate(grouping.block.tolist()):
            members[number].append(index)
        blocks, ordinary = [], []
        for own, is_engine in zip(members, grouping.is_engine.tolist(), strict=True):
            if alone[own[0]]:
                blocks += [
                    Block(CUDA if kernels[index] else CPU, [scope.nodes[index]]) for index in own
                ]
            else:
                blocks.append(
                    Block(TENSORRT if is_engine else CPU, [scope.nodes[index] for index in own])
                )
                ordinary.append(blocks[-1])
        cheap = scope.constant | (scope.arithmetic & (self.options.strategy == "auto"))
        if cheap.any():
            position = {node: index for index, node in enumerate(scope.nodes)}

            def may_repeat(node: ir.Node, block: Block) -> bool:
                return bool(
                    cheap[position[node]]
                    and not (
                        node.op_type in RANDOM
                        or node.op_type == "Dropout"
                        or node.domain
                        or bodies(node)
                    )
                    and not any(value.name in self.selection.cuts for value in node.outputs)
                    and (
                        block.device == CPU
                        or (self.marker(node) is None and not self.selection.starts_block(node))
                    )
                )

            repeat_cheap_nodes(ordinary, self.subgraphs, may_repeat, position)
        return wire(blocks, scope.outputs, self.subgraphs)
