"""Gives each node a backend and a group, at the top level and in each region."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from partitioner.detector import strategies
from partitioner.detector.dag import Grouping, Mask
from partitioner.detector.latency import Costs, predict, tradeoffs
from partitioner.detector.overlap import with_overlap
from partitioner.detector.stages import lower_bound, split
from partitioner.graph.looping import loop_of
from partitioner.graph.nodes import bodies, is_fused, is_if, written
from partitioner.ops.emit import half_type
from partitioner.ops.registry import inseparable_steps, spec_of
from partitioner.options import Options
from partitioner.planning.costs import CostModel
from partitioner.planning.edges import check_groups, with_edges, with_repeated_nodes
from partitioner.planning.float16 import has_float32
from partitioner.planning.layout import Group, Layout
from partitioner.planning.regions import reads_mostly_on_gpu, with_regions
from partitioner.planning.scope import LARGEST, Scope
from partitioner.planning.support import Overrides, Support
from partitioner.planning.trip_costs import amortised, with_carry_penalties
from partitioner.schema import residency
from partitioner.schema.backends import (
    HOST_IF,
    HOST_LOOP,
    ONNX_RUNTIME,
    SINGLE_NODE_BACKENDS,
    TENSORRT,
    Backend,
)
from partitioner.schema.reasons import Reason, Rejection

_CONSTANT = Rejection(Reason.CONSTANT, "it reads only constants, and the host needs its result")
_ARITHMETIC = Rejection(Reason.UNPROFITABLE, "it is shape arithmetic that only CPU nodes read")

Rejections = dict[ir.Node, Rejection]


def place(support: Support, costs: CostModel, options: Options, overrides: Overrides) -> Layout:
    """Divide the model's nodes into groups, each with its backend."""
    graph = support.facts.model.graph
    return _Placer(support, costs, options, overrides).layout(graph, graph.inputs, None)


@dataclass(frozen=True)
class _Placer:
    support: Support
    costs: CostModel
    options: Options
    overrides: Overrides

    def layout(self, graph: ir.Graph, outer: Sequence[ir.Value], owner: ir.Node | None) -> Layout:
        """Lay out one graph. `outer` exist before it runs, and `owner` is a body's parent node."""
        facts = self.support.facts
        scope, base = self.costs.priced(graph)
        rejections = self._rejections(scope)
        movable = [node for node, r in rejections.items() if r.reason != Reason.EXCLUDED]
        singles = {n: backend for n in movable if (backend := self._backend_for(n, rejections))}
        on_gpu = {node for node, backend in singles.items() if backend.on_gpu}
        costs = replace(
            base, cpu=base.cpu.copy(), gpu=base.gpu.copy(), resident=_mask(scope, on_gpu)
        )
        divided = self._divide_control_flow(scope, movable, costs, rejections)

        marked = ~_mask(scope, rejections)
        grouping, weighted = self._choose_grouping(scope, marked, costs, owner)
        rejections |= self._explain_declined(scope, weighted, marked, grouping.offloaded)
        groups = self._make_groups(scope, grouping, singles, divided)
        groups = with_edges(groups, scope.outputs, facts.model)
        groups = [self._complete_group(group, divided) for group in groups]
        check_groups(groups, graph, outer, facts)

        fallbacks: Rejections = {}
        witnesses = [scope.nodes[index] for index in lower_bound(scope.dag, grouping.offloaded)]
        for group in groups:
            if not group.backend.on_gpu:
                fallbacks |= {node: rejections.get(node, _ARITHMETIC) for node in group.owned_nodes}
            for region in divided.get(group.nodes[0], ()):
                fallbacks |= region.fallbacks
                witnesses += region.witnesses

        # The detector had to estimate the copies. Now that the groups exist, they can be counted.
        copies_ns = self.costs.copies_ns(residency.copies(groups, scope.outputs))
        for index in np.flatnonzero(_mask(scope, divided)):
            node = scope.nodes[index]
            costs.cpu[index] = costs.gpu[index] = self._regions_ns(node, divided[node])
        blocks_ns = predict(scope.dag, grouping, replace(costs, copy=0 * costs.copy))
        cpu_ns = int(base.cpu.sum()) + base.cpu_block
        return Layout(groups, self.overrides, fallbacks, witnesses, blocks_ns, copies_ns, cpu_ns)

    def _divide_control_flow(
        self, scope: Scope, movable: Sequence[ir.Node], costs: Costs, rejections: Rejections
    ) -> dict[ir.Node, list[Layout]]:
        """Lay out the bodies of the nodes that the host is to run, and amend those nodes' `costs`.

        To its neighbours, such a node is on the side where its bodies read the most bytes.
        """
        facts, divided = self.support.facts, {}
        position = {node: index for index, node in enumerate(scope.nodes)}
        for node in (n for n in movable if bodies(n) and n not in facts.model.stretches):
            inputs = facts.model.inputs_of([node])
            regions = spec_of(node).regions(node)
            inner = [self.layout(body, [*inputs, *body.inputs], node) for body in regions]
            uses_gpu = any(group.backend.on_gpu for layout in inner for group in layout.ids)
            alone = Group(_control_backend(node), [node], inputs=inputs, outputs=written(node))
            alone = with_regions(alone, inner, facts) if uses_gpu else alone
            copies_ns = self.costs.copies_ns(residency.copies([alone], alone.outputs))
            ns = min(self._regions_ns(node, inner) + copies_ns, LARGEST) if uses_gpu else LARGEST
            is_forced = is_if(node) or self.options.strategy != "auto"
            if uses_gpu and (is_forced or ns < costs.cpu[position[node]]):
                divided[node], index = inner, position[node]
                costs.cpu[index] = costs.gpu[index] = ns
                assert costs.resident is not None
                costs.resident[index] = reads_mostly_on_gpu(alone, facts)
            elif uses_gpu or any(layout.has_unprofitable for layout in inner):
                message = f"{rejections[node].detail}; dividing it is predicted to be slower"
                rejections[node] = Rejection(rejections[node].reason, message, slower_if_split=True)
        return divided

    def _regions_ns(self, node: ir.Node, inner: Sequence[Layout]) -> int:
        """Return the time of a node's regions, less copies. Each loop trip costs a CPU block."""
        step = 0.0 if is_if(node) else 1e3 * self.costs.profile.cpu_block_us
        pairs = zip(inner, self.support.facts.frequencies(node), strict=True)
        return int(min(sum((layout.blocks_ns + step) * times for layout, times in pairs), LARGEST))

    def _choose_grouping(
        self, scope: Scope, marked: Mask, costs: Costs, owner: ir.Node | None
    ) -> tuple[Grouping, Costs]:
        """Run the detector. Return its grouping, and the costs that chose it."""
        options, weight = self.options, self.overrides.edge_weight
        costs = self.costs.with_max_shapes(scope, costs)

        def group(prices: Costs) -> tuple[Grouping, Costs]:
            copy = (weight * prices.copy).astype(np.int64)
            prices = replace(prices, copy=copy, engine=int(weight * prices.engine))
            strategy, least = options.strategy, options.min_block_size
            merged = scope.contraction
            merged_prices = merged.costs(prices)
            grouping = strategies.group(
                merged.dag, merged.merge(marked), strategy, merged_prices, least
            )
            if strategy == "auto":
                grouping = with_overlap(merged.dag, grouping, merged_prices)
            return merged.expand(grouping), prices

        if owner is None or (loop := loop_of(owner)) is None or options.strategy != "auto":
            return group(costs)
        (trips,) = self.support.facts.frequencies(owner)
        first = group(shared := amortised(scope, costs, loop, trips))
        on_gpu = costs.on_gpu(first[0].offloaded)
        penalised = with_carry_penalties(scope, shared, costs, loop, on_gpu)
        return first if penalised is None else group(penalised)

    def _rejections(self, scope: Scope) -> Rejections:
        """Return the nodes that cannot go into an engine, each with its reason."""
        nodes, overrides = scope.nodes, self.overrides
        rejected = {node: r for node in nodes if (r := self.support.rejection(node, overrides))}
        # An engine that computed a constant for the host would copy it back on every call.
        edges, constant = scope.dag.edges, scope.constant
        for_host = set(scope.dag.producer[scope.dag.is_output].tolist())
        from_constants = np.flatnonzero(constant[edges.source])[::-1]
        sources, targets = edges.source[from_constants], edges.target[from_constants]
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            reader = nodes[target]
            backend = self._backend_for(reader, rejected) if reader in rejected else TENSORRT
            if not (backend or ONNX_RUNTIME).on_gpu or (constant[target] and target in for_host):
                for_host.add(source)
        constants = (nodes[i] for i in np.flatnonzero(constant).tolist() if i in for_host)
        return self._spread_to_steps(dict.fromkeys(constants, _CONSTANT) | rejected)

    def _spread_to_steps(self, rejections: Rejections) -> Rejections:
        """Extend a step's rejection to all the steps of a rewrite that must share a block."""
        others: Rejections = {}
        for node, rejection in rejections.items():
            if node not in others:
                steps = inseparable_steps(self.support.facts.model, node)
                others |= dict.fromkeys(steps, replace(rejection, is_inherited=True))
        return others | rejections

    def _backend_for(self, node: ir.Node, rejections: Rejections) -> Backend | None:
        """Return the first enabled backend that runs a node which TensorRT does not take."""
        is_step = inseparable_steps(self.support.facts.model, node)
        if is_step or rejections[node].reason == Reason.EXCLUDED:
            return None
        for backend in SINGLE_NODE_BACKENDS:
            is_enabled = backend.is_enabled(self.options)
            if is_enabled and self.support.settings(backend, node) is not None:
                return backend
        return None

    def _explain_declined(
        self, scope: Scope, costs: Costs, marked: Mask, offloaded: Mask
    ) -> Rejections:
        """Return a reason for each supported node that the strategy has left on the CPU."""
        if not (declined := marked & ~offloaded).any():
            return {}
        options, rejections = self.options, {}
        least = max(options.min_block_size, 2 if options.strategy == "mxnet" else 1)
        for index, trade in tradeoffs(scope.dag, offloaded, declined, costs).items():
            if options.strategy != "auto" or (trade.nodes < least and trade.saving > trade.price):
                message = f"its engine would have fewer than {least} nodes"
                rejections[scope.nodes[index]] = Rejection(Reason.SMALL_BLOCK, message)
                continue
            subject = "it" if trade.nodes == 1 else "the group of nodes around it"
            splits = "" if trade.price >= trade.saving else ", and would split other blocks"
            verb, amount = "save" if trade.saving >= 0 else "lose", abs(trade.saving) / 1e3
            rejections[scope.nodes[index]] = Rejection(
                Reason.UNPROFITABLE,
                f"on the GPU {subject} would {verb} a predicted {amount:.1f} us of "
                f"compute, and add {trade.price / 1e3:.1f} us of copies and launches{splits}",
            )
        return rejections

    def _make_groups(
        self,
        scope: Scope,
        grouping: Grouping,
        singles: Mapping[ir.Node, Backend],
        divided: Container[ir.Node],
    ) -> list[Group]:
        """Make the groups. Each of the `singles`, and each node with regions, gets its own."""
        if (alone := _mask(scope, singles) | _mask(scope, divided)).any():
            merged = scope.contraction
            grouping = Grouping(merged.merge(grouping.block), grouping.is_engine)
            grouping = merged.expand(split(merged.dag, grouping, merged.merge(alone)))
        members: list[list[ir.Node]] = [[] for _ in grouping.is_engine]
        for node, number in zip(scope.nodes, grouping.block.tolist(), strict=True):
            members[number].append(node)
        model, position = self.support.facts.model, {node: i for i, node in enumerate(scope.nodes)}
        repeatable, groups = self._repeatable(scope), []
        repeatable_in_engines = set(filter(self._may_join_any_engine, repeatable))
        for nodes, is_engine in zip(members, grouping.is_engine.tolist(), strict=True):
            if alone[position[nodes[0]]]:
                groups += [Group(singles.get(n) or _control_backend(n), [n]) for n in nodes]
            else:
                group = Group(TENSORRT if is_engine else ONNX_RUNTIME, nodes)
                cheap = repeatable_in_engines if is_engine else repeatable
                groups.append(with_repeated_nodes(group, model, cheap, position.__getitem__))
        return groups

    def _repeatable(self, scope: Scope) -> set[ir.Node]:
        """Return the nodes that are cheap to repeat: constants, and `auto`'s shape arithmetic."""
        cheap = scope.constant | (scope.arithmetic & (self.options.strategy == "auto"))
        cuts = self.support.facts.model.selection.cuts
        return {
            node
            for node in (scope.nodes[index] for index in np.flatnonzero(cheap))
            if not (spec_of(node).random or bodies(node))
            and (not node.domain or is_fused(node))
            and cuts.isdisjoint(value.name for value in node.outputs)
        }

    def _may_join_any_engine(self, node: ir.Node) -> bool:
        """Whether the node may be repeated in an engine: it is supported, and starts no block."""
        starts = self.support.facts.model.selection.starts_block(node)
        return not starts and self.support.rejection(node, self.overrides) is None

    def _complete_group(self, group: Group, divided: Mapping[ir.Node, Sequence[Layout]]) -> Group:
        """Add what the group's backend needs: settings, regions, float16 nodes or originals."""
        first, support = group.nodes[0], self.support
        if group.backend.runs_single_nodes:
            return replace(group, kernel=support.settings(group.backend, first))
        if group.backend.has_regions:
            return with_regions(group, divided[first], support.facts)
        if group.backend.has_engine and half_type(self.options):
            free = set(group.nodes) - support.float32.keys() - self.overrides.float32.keys()
            return replace(group, float16_nodes={n for n in free if has_float32(n, support.facts)})
        if group.backend.on_gpu:
            return group
        needed = [*group.outputs, *support.facts.model.inputs_of(list(group.copied))]
        return replace(group, originals=support.facts.model.originals(group.owned_nodes, needed))


def _control_backend(node: ir.Node) -> Backend:
    return HOST_IF if is_if(node) else HOST_LOOP


def _mask(scope: Scope, nodes: Container[ir.Node]) -> Mask:
    return np.array([node in nodes for node in scope.nodes], bool)
