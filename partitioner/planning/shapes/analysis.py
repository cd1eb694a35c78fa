"""One forward pass that gives every value a symbolic shape.

Where no rule can prove a size, it comes from observed runs, with headroom, and everything derived
from it is marked as sampled. No result rests on this pass: each engine's ranges are checked on
every call, and a shape outside them runs the twin.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from partitioner.model.graph import Model, branches, is_if, name_of, walk, written
from partitioner.model.infer import kind_in
from partitioner.model.kinds import Kind
from partitioner.planning.ranges import InputRange
from partitioner.planning.shapes import compute, layout  # noqa: F401 (they register their rules)
from partitioner.planning.shapes.contents import FOLLOWED, as_contents, follow
from partitioner.planning.shapes.facts import (
    SHAPE_RULES,
    SIZE_OPERANDS,
    SMALL,
    Contents,
    Fact,
    Operands,
    Shape,
)
from partitioner.planning.shapes.observe import Observations
from partitioner.planning.shapes.size import (
    Atom,
    Expr,
    Size,
    Unknowable,
    choose,
    hi,
    lo,
    monotone,
    origins,
    symbol,
)

HEADROOM = 2  # a sampled size may grow to this many times the largest seen

_SAMPLED = symbol(Atom(0, 0, 0, sampled=True))

# What a rule may hit in a node that is invalid, as one in a branch that never runs can be.
_NO_ANSWER = (Unknowable, IndexError, ValueError, TypeError, ZeroDivisionError)


def size_operands(model: Model) -> set[ir.Value]:
    """The values whose contents, and not only whose shapes, decide the shape of another."""
    found: set[ir.Value] = set()
    for node in reversed(list(walk(model.graph))):
        inputs = node.inputs
        chosen = [inputs[i] for i in SIZE_OPERANDS.get(node.op_type, ()) if i < len(inputs)]
        if is_if(node) or (
            node.op_type in FOLLOWED
            and node.outputs[0] in found
            and node.op_type not in ("Shape", "Size")
        ):
            chosen += inputs
        found.update(value for value in chosen if value is not None)
    return found


class Analysis:
    def __init__(
        self,
        model: Model,
        ranges: Mapping[str, InputRange],
        sizing: set[ir.Value],
        seen: Observations,
    ) -> None:
        self._model, self._seen, self.sizing = model, seen, sizing
        self._facts: dict[ir.Value, Fact] = {}
        self.wanted: set[Hashable] = set()  # the values that only a run can tell about
        self._rankless: set[ir.Value] = set()  # known to vary in rank, whatever a run shows
        self.counted: set[Hashable] = set()  # those of them that lack only a typical size
        self.from_data: set[ir.Value] = set()  # size operands computed from more than shapes
        symbols: dict[Hashable, Size] = {}
        for value in model.graph.inputs:
            given, shape = ranges.get(name_of(value)), None
            if given is not None:
                shape = tuple(
                    low
                    if low == high
                    else symbols.setdefault(
                        (name or (value, axis), low, middle, high), symbol(Atom(low, middle, high))
                    )
                    for axis, (name, low, middle, high) in enumerate(
                        zip(given.names, *given.shapes, strict=True)
                    )
                )
            self._facts[value] = Fact(model.kinds[value], shape)
        self._visit(model.graph)

    def fact(self, value: ir.Value) -> Fact:
        """Of any value; one inside a Loop or Scan has only what ONNX inferred."""
        if (found := self._facts.get(value)) is None:
            kind = kind_in(self._model, value)
            found = self._facts[value] = Fact(kind, kind.static)
        return found

    def contents(self, value: ir.Value) -> Contents:
        fact = self.fact(value)
        if fact.contents is None:
            shape = _small(fact)
            if value.const_value is not None:
                fact.contents = as_contents(value.const_value.numpy().tolist()).reshape(shape)
            else:
                self.from_data.add(value)
                runs = [run.reshape(-1) for run in self._seen.contents(value) if run.shape == shape]
                found = [
                    self._sampled_number(value, [run[i].item() for run in runs])
                    for i in range(math.prod(shape))
                ]
                fact.contents = np.array(found, object).reshape(shape)
        return fact.contents

    def by_data(self, value: ir.Value, axis: int, most: Size) -> Size:
        seen = [shape[axis] for shape in self._seen.shapes(value).values()]
        self.counted.add(value)
        typical = min(seen[0] if seen else 1, hi(most))
        sampled = isinstance(most, Expr) and most.sampled
        return symbol(Atom(0, typical, hi(most), sampled, frozenset({value})))

    def sized_by_data(self, node: ir.Node) -> bool:
        """Whether the node turns a number computed from data into the size of a tensor."""
        inputs = node.inputs
        operands = (0,) if is_if(node) else SIZE_OPERANDS.get(node.op_type, ())
        return any(i < len(inputs) and inputs[i] in self.from_data for i in operands) and any(
            origins(self.fact(value).shape or ()) for value in written(node)
        )

    def is_shape_arithmetic(self, node: ir.Node) -> bool:
        """Whether the node computes a size from nothing but shapes and constants."""
        value = node.outputs[0]
        return (
            value in self.sizing
            and self.fact(value).contents is not None
            and value not in self.from_data
        )

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for value, shape in zip(node.outputs, self._shapes(node), strict=True):
                if value.name:
                    self._facts[value] = self._complete(node, value, shape)
            if (
                node.outputs[0] in self.sizing
                and node.op_type in FOLLOWED
                and self._model.is_standard(node)
            ):
                self._follow(node)
            self.wanted |= origins(
                size for value in written(node) for size in self.fact(value).shape or ()
            )

    def _shapes(self, node: ir.Node) -> Sequence[Sequence[Size] | None]:
        count = len(node.outputs)
        try:
            if is_if(node):
                return self._branches(node)
            if self._model.is_standard(node) and (rule := SHAPE_RULES.get(node.op_type)):
                shapes = list(rule(Operands(self, node)))
                return [*shapes, *[shapes[-1]] * count][:count]
        except _NO_ANSWER:
            pass
        return [None] * count

    def _branches(self, node: ir.Node) -> list[Sequence[Size] | None]:
        for body in branches(node):
            self._visit(body)
        condition = Operands(self, node).sizes(0)[0]
        shapes: list[Sequence[Size] | None] = []
        for value, *pair in zip(
            node.outputs, *(body.outputs for body in branches(node)), strict=True
        ):
            one, other = (self.fact(source).shape for source in pair)
            if lo(condition) == hi(condition):
                shapes.append(one if lo(condition) else other)
            elif one is None or other is None:
                shapes.append(None)
            elif len(one) != len(other):
                self._rankless.add(value)
                shapes.append(None)
            else:
                shapes.append([choose(condition, a, b) for a, b in zip(one, other, strict=True)])
        return shapes

    def _complete(self, node: ir.Node, value: ir.Value, shape: Sequence[Size] | None) -> Fact:
        kind = kind_in(self._model, value)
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
        fact = self._facts[node.outputs[0]]
        try:
            fact.contents = follow(Operands(self, node), fact.kind.dtype, _small(fact))
        except _NO_ANSWER:
            return  # its contents will be observed instead
        if node.op_type not in ("Shape", "Size") and not self.from_data.isdisjoint(node.inputs):
            self.from_data.add(node.outputs[0])

    def _sampled_shape(self, node: ir.Node, value: ir.Value, kind: Kind) -> Shape | None:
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
            runs, shape = self._seen.shapes(source), self.fact(source).shape or ()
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
        if self.fact(value).kind.dtype == ir.DataType.BOOL:
            return symbol(Atom(0, int(seen[0]) if seen else 1, 1, False, source))
        if not seen or not all(map(math.isfinite, seen)):
            return symbol(Atom(0, 1, math.inf, True, source))
        if min(seen) < 0:  # a flag such as Reshape's -1, rather than a size
            return symbol(Atom(min(seen), seen[0], max(seen), True, source))
        least = min(*seen, type(seen[0])(1))
        return symbol(Atom(least, seen[0], min(HEADROOM * max(seen), 2**63 - 1), True, source))


def _small(fact: Fact) -> tuple[int, ...]:
    shape = fact.fixed
    if (
        shape is None
        or None in shape
        or fact.elements > SMALL
        or fact.kind.dtype == ir.DataType.STRING
    ):
        raise Unknowable
    return shape  # type: ignore[return-value]
