"""What the analysis knows of each value, and how a rule reads it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from partitioner.model.graph import attribute, operand
from partitioner.model.kinds import Kind, numpy_type
from partitioner.planning.shapes.size import Size, Unknowable, hi, is_sampled, lo, opt

Shape = tuple[Size, ...]
Range = tuple[list[int], list[int], list[int]]  # min, opt, max
Contents = NDArray[Any]  # of sizes

SMALL = 64  # elements; the contents of larger tensors are not followed


@dataclass(slots=True)
class Fact:
    kind: Kind  # its dimensions hold for every feed, in range or not
    shape: Shape | None  # holds within the ranges of the model's inputs
    contents: Contents | None = None  # of a small tensor that decides another's size

    @property
    def elements(self) -> int:
        """At the opt shapes; 0 if unknown."""
        return 0 if self.shape is None else int(math.prod(max(opt(size), 0) for size in self.shape))

    @property
    def nbytes(self) -> int:
        return self.elements * numpy_type(self.kind.dtype).itemsize if self.kind.dtype else 0

    @property
    def fixed(self) -> tuple[int | None, ...] | None:
        """The dimensions that do not vary within the ranges."""
        return self.shape and tuple(
            lo(size) if lo(size) == hi(size) else None for size in self.shape
        )

    @property
    def shape_range(self) -> Range | None:
        return None if self.shape is None else _range(self.shape, floor=0)

    @property
    def value_range(self) -> Range | None:
        if self.contents is None or self.kind.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
            return None
        return _range(list(self.contents.flat), floor=-math.inf)

    def typical_contents(self) -> NDArray[Any]:
        """At the opt shapes."""
        assert self.contents is not None
        return np.array([opt(size) for size in self.contents.flat]).reshape(self.contents.shape)

    @property
    def sampled(self) -> bool:
        return is_sampled(
            [*(self.shape or ()), *(() if self.contents is None else self.contents.flat)]
        )


def _range(sizes: Sequence[Size], floor: float) -> Range | None:
    rows = [[max(pick(size), floor) for size in sizes] for pick in (lo, opt, hi)]
    if not all(math.isfinite(number) for row in rows for number in row):
        return None
    low, middle, high = ([int(number) for number in row] for row in rows)
    return low, middle, high


class Knowledge(Protocol):
    def fact(self, value: ir.Value) -> Fact: ...
    def contents(self, value: ir.Value) -> Contents: ...
    def by_data(self, value: ir.Value, axis: int, most: Size) -> Size: ...


class Operands:
    """A node as a rule sees it. Asking for something that is not known raises `Unknowable`."""

    def __init__(self, known: Knowledge, node: ir.Node) -> None:
        self._known, self.node = known, node

    def given(self, index: int) -> bool:
        return operand(self.node, index) is not None

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def fact(self, index: int) -> Fact:
        return self._known.fact(self._value(index))

    def shape(self, index: int = 0) -> list[Size]:
        if (shape := self.fact(index).shape) is None:
            raise Unknowable
        return list(shape)

    def contents(self, index: int = 0) -> Contents:
        return self._known.contents(self._value(index))

    def sizes(self, index: int, attribute_name: str = "") -> list[Size]:
        """An operand that older opsets held in an attribute; empty if there is neither."""
        if self.given(index):
            return list(self.contents(index).flat)
        found = self.attribute(attribute_name, ())
        return [found] if isinstance(found, int) else list(found)

    def numbers(self, index: int, attribute_name: str = "") -> list[int]:
        """Like `sizes`, for an operand that must be constant."""
        sizes = self.sizes(index, attribute_name)
        if not all(isinstance(size, int) for size in sizes):
            raise Unknowable
        return sizes

    def by_data(self, axis: int, most: Size, output: int = 0) -> Size:
        """A size that depends on data, and is at most `most`."""
        return self._known.by_data(self.node.outputs[output], axis, most)

    def _value(self, index: int) -> ir.Value:
        if (value := operand(self.node, index)) is None:
            raise Unknowable
        return value


ShapeRule = Callable[[Operands], Sequence[Sequence[Size]]]  # the last shape serves later outputs
SHAPE_RULES: dict[str, ShapeRule] = {}
SIZE_OPERANDS: dict[str, tuple[int, ...]] = {}  # the operands whose contents decide a shape


def shape_rule(ops: str, sized_by: tuple[int, ...] = ()) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        for op in ops.split():
            SHAPE_RULES[op], SIZE_OPERANDS[op] = rule, sized_by
        return rule

    return register
