"""One forward pass that gives every value a symbolic shape.

Where no rule can prove a size, it comes from observed runs, with headroom, and everything derived
from it is marked as sampled. No result rests on this pass: each engine's ranges are checked on
every call, and a shape outside them runs the twin.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from partitioner.errors import InternalError
from partitioner.graph.fact import Contents, Fact
from partitioner.graph.model import Model
from partitioner.graph.nodes import SMALL, name_of, operand, walk, written
from partitioner.graph.symbolic import Atom, Expr, Size, Unknowable, hi, monotone, symbol
from partitioner.ops.contents import as_contents
from partitioner.ops.operands import Shapes, SizeOperands
from partitioner.ops.registry import spec_of
from partitioner.ops.spec import Trait
from partitioner.shapes.facts import Facts
from partitioner.shapes.inputs import axis_names
from partitioner.shapes.observe import Observations
from partitioner.tensors.kinds import Kind
from partitioner.tensors.ranges import Range

HEADROOM = 2  # a sampled size may grow to this many times the largest seen

_SAMPLED = symbol(Atom(0, 0, 0, sampled=True))

# What a rule may hit in a node that is invalid, as one in a branch that never runs can be.
_INVALID_NODE = (IndexError, ValueError, ZeroDivisionError)


def size_operands(model: Model) -> set[ir.Value]:
    """The values whose contents, and not only whose shapes, decide the shape of another."""
    found: set[ir.Value] = set()
    for node in reversed(list(walk(model.graph))):
        spec = spec_of(node)
        chosen = [operand(node, index) for index in spec.sized_by]
        if spec.contents and node.outputs[0] in found and Trait.READS_ONLY_SHAPE not in spec.traits:
            chosen += node.inputs
        found.update(value for value in chosen if value is not None)
    return found


class Propagation:
    """Runs when it is made. The operators' shape rules ask it their questions."""

    def __init__(
        self, model: Model, ranges: Mapping[str, Range], sizing: set[ir.Value], seen: Observations
    ) -> None:
        self._model, self._seen, self.opset = model, seen, model.opsets[""]
        self._known: dict[ir.Value, Fact] = {}
        self._from_data: set[ir.Value] = set()
        self._rankless: set[ir.Value] = set()  # known to vary in rank, whatever a run shows
        self.raised: dict[ir.Value, Exception] = {}  # per first output: what its rule raised
        self._symbols: dict[Hashable, Size] = {}
        self.facts = Facts(model, ranges, self._known, sizing, self._from_data)
        self.of = self.facts.of
        self.wanted: set[Hashable] = set()  # the values that only a run can tell about
        self.counted: set[Hashable] = set()  # those of them that lack only a typical size
        for port, value in zip(model.signature.inputs, model.graph.inputs, strict=True):
            given = ranges.get(name_of(value))
            shape = given and self._input_shape(value, given, axis_names(port))
            self._known[value] = Fact(model.kind(value), shape)
        self._visit(model.graph)

    def _input_shape(
        self, value: ir.Value, given: Range, names: list[str | None]
    ) -> tuple[Size, ...]:
        sizes: list[Size] = []
        for axis, (low, middle, high) in enumerate(zip(*given, strict=True)):
            key = (names and names[axis]) or (value, axis), low, middle, high
            varying = self._symbols.setdefault(key, symbol(Atom(low, middle, high)))
            sizes.append(low if low == high else varying)
        return tuple(sizes)

    def contents(self, value: ir.Value) -> Contents:
        """Those that no rule has followed are a constant's, or else come from the runs."""
        fact = self.of(value)
        if fact.contents is not None:
            return fact.contents
        shape = _small(fact)
        if value.const_value is not None:
            found = as_contents(value.const_value.numpy().tolist())
        else:
            self._from_data.add(value)
            runs = [run.reshape(-1) for run in self._seen.contents(value) if run.shape == shape]
            columns = ([run[index].item() for run in runs] for index in range(math.prod(shape)))
            found = np.array([self._sampled_number(value, seen) for seen in columns], object)
        self._known[value] = dataclasses.replace(fact, contents=found.reshape(shape))
        return found.reshape(shape)

    def varies_in_rank(self, value: ir.Value) -> None:
        self._rankless.add(value)

    def by_data(self, value: ir.Value, axis: int, most: Size) -> Size:
        seen = [shape[axis] for shape in self._seen.shapes(value).values()]
        self.counted.add(value)
        typical = min(seen[0] if seen else 1, hi(most))
        sampled = isinstance(most, Expr) and most.sampled
        return symbol(Atom(0, typical, hi(most), sampled, frozenset({value})))

    def blame_faulty_rules(self) -> None:
        """A rule may raise on an invalid node. If the node has run, the rule is wrong."""
        for value, error in self.raised.items():
            if 0 in self._seen.shapes(value) and (node := value.producer()):
                words = f"the shape rule of {node.op_type} raised {error!r} at node {node.name!r}"
                raise InternalError(words) from error

    def _suspect(self, node: ir.Node, error: Exception) -> None:
        self.raised[node.outputs[0]] = error
        self.wanted.add(node.outputs[0])

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in spec_of(node).regions(node):
                self._visit(body)
            for value, shape in zip(node.outputs, self._shapes(node), strict=True):
                if value.name:
                    self._known[value] = self._complete(node, value, shape)
            if node.outputs[0] in self.facts.sizing:
                self._follow(node)
            self.wanted |= self.facts.size_sources(written(node))

    def _shapes(self, node: ir.Node) -> Shapes:
        count, rule = len(node.outputs), spec_of(node).shape
        if rule is None or node.op_identifier() in self._model.functions:
            return [None] * count
        try:
            shapes = rule(SizeOperands(self, node))
        except Unknowable:
            return [None] * count
        except _INVALID_NODE as error:
            self._suspect(node, error)
            return [None] * count
        return [*shapes, *[shapes[-1]] * count][:count]

    def _complete(self, node: ir.Node, value: ir.Value, shape: Sequence[Size] | None) -> Fact:
        kind = self._model.kind(value)
        if not kind.known:
            self.wanted.add(value)
            kind = self._seen.kinds.get(value, kind)
        if kind.container or value in self._rankless:
            return Fact(kind, None)
        if shape is None and kind.dims is None and not self._rankless.isdisjoint(node.inputs):
            self._rankless.add(value)
            return Fact(kind, None)
        if shape is not None and kind.dims is not None:
            agree = len(shape) == len(kind.dims)
            shape = (
                [s if d is None else d for s, d in zip(shape, kind.dims, strict=True)]
                if agree
                else None
            )
        if shape is None and (shape := kind.static) is None:
            self.wanted.add(value)
            return Fact(kind, self._sampled_shape(node, value, kind))
        return Fact(kind, tuple(shape))

    def _follow(self, node: ir.Node) -> None:
        """Work out the contents of the node's result. Where that fails, they are observed."""
        spec, value = spec_of(node), node.outputs[0]
        if spec.contents is None or not self._model.is_standard(node):
            return
        fact = self._known[value]
        try:
            shape = _small(fact)
            found = spec.contents(SizeOperands(self, node), Kind(fact.kind.dtype, shape))
            self._known[value] = dataclasses.replace(
                fact, contents=as_contents(found).reshape(shape)
            )
        except Unknowable:
            return
        except _INVALID_NODE as error:
            self._suspect(node, error)
            return
        if Trait.READS_ONLY_SHAPE not in spec.traits and not self._from_data.isdisjoint(
            node.inputs
        ):
            self._from_data.add(value)

    def _sampled_shape(self, node: ir.Node, value: ir.Value, kind: Kind) -> tuple[Size, ...] | None:
        runs = self._seen.shapes(value)
        ranks = {len(shape) for shape in runs.values()}
        if len(ranks) != 1:
            if kind.dims is None:
                return None
            unbounded = Atom(0, 1, math.inf, True, frozenset({value}))
            return tuple(symbol(unbounded) if size is None else size for size in kind.dims)
        sizes, rank = [], ranks.pop()
        for axis in range(rank):
            series = {run: shape[axis] for run, shape in runs.items()}
            if kind.dims is not None and len(kind.dims) == rank and kind.dims[axis] is not None:
                sizes.append(kind.dims[axis])
            else:
                sizes.append(self._sampled_size(node, value, series))
        return tuple(sizes)

    def _sampled_size(self, node: ir.Node, value: ir.Value, series: dict[int, int]) -> Size:
        seen = list(series.values())
        if len(set(seen)) == 1:
            return symbol(Atom(seen[0], seen[0], seen[0], True))
        for source in (source for source in node.inputs if source is not None):
            runs, shape = self._seen.shapes(source), self.of(source).shape or ()
            for axis, size in enumerate(shape):
                alike = (
                    len(runs.get(run, ())) == len(shape) and runs[run][axis] == n
                    for run, n in series.items()
                )
                if all(alike):
                    return monotone("sampled", lambda own, _: own, size, _SAMPLED)
        return symbol(Atom(0, seen[0], HEADROOM * max(seen), True, frozenset({value})))

    def _sampled_number(self, value: ir.Value, seen: list[Any]) -> Size:
        source = frozenset({value})
        if self.of(value).kind.dtype == ir.DataType.BOOL:
            return symbol(Atom(0, int(seen[0]) if seen else 1, 1, False, source))
        if not seen or not all(map(math.isfinite, seen)):
            return symbol(Atom(0, 1, math.inf, True, source))
        if min(seen) < 0:  # a flag such as Reshape's -1, rather than a size
            return symbol(Atom(min(seen), seen[0], max(seen), True, source))
        least = min(*seen, type(seen[0])(1))
        return symbol(Atom(least, seen[0], min(HEADROOM * max(seen), 2**63 - 1), True, source))


def _small(fact: Fact) -> tuple[int, ...]:
    """The fixed shape of a tensor whose contents can be followed."""
    shape = Kind(dims=fact.fixed).static
    if shape is None or fact.elements > SMALL or fact.kind.dtype == ir.DataType.STRING:
        raise Unknowable
    return shape
