"""What a lowering rule writes its replacement with. It hides the differences between opsets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from partitioner.model.graph import Model, attribute, operand, set_origin
from partitioner.model.infer import kind_in
from partitioner.model.kinds import numpy_type

Results = Sequence[ir.Value | None]  # one per output of the old node; trailing ones may be left out


class NotCovered(Exception):
    """The rule does not cover this variant of its operator, so the node is left alone."""


class Emitter:
    def __init__(self, model: Model, node: ir.Node) -> None:
        self.model, self.node, self.opset = model, node, model.opsets[""]
        self.nodes: list[ir.Node] = []

    def __call__(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.many(op, inputs, attributes, 1)[0]

    def many(
        self, op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], count: int
    ) -> Sequence[ir.Value]:
        claim = self.model.names.claim
        name = claim(f"{self.node.name}/{op}")
        outputs = [ir.Value(name=claim(f"{name}_output")) for _ in range(count)]
        self.nodes.append(ir.node(op, inputs, attributes, outputs=outputs, name=name))
        set_origin(self.nodes[-1], self.node)
        return outputs

    def const(self, data: ArrayLike, dtype: DTypeLike = np.int64) -> ir.Value:
        name = self.model.names.claim(f"{self.node.name}/constant")
        return ir.Value(name=name, const_value=ir.tensor(np.asarray(data, dtype, order="C")))

    def input(self, index: int) -> ir.Value:
        require((value := operand(self.node, index)) is not None)
        assert value is not None
        return value

    def optional(self, index: int) -> ir.Value | None:
        return operand(self.node, index)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def covers(self, attributes: str = "", inputs: int = 99, unread: Sequence[int] = ()) -> None:
        """Give up if the node has other attributes or more inputs, or `unread` outputs are read."""
        require(set(self.node.attributes) <= set(attributes.split()))
        require(all(value is None for value in self.node.inputs[inputs:]))
        outputs = [value for index, value in enumerate(self.node.outputs) if index in unread]
        require(not any(value.uses() or value.is_graph_output() for value in outputs))

    def rank(self, value: ir.Value) -> int:
        dims = kind_in(self.model, value).dims
        if dims is None:
            raise NotCovered
        return len(dims)

    def float_type(self) -> np.dtype[Any]:
        """The floating-point type that the node computes in."""
        for value in self.node.inputs:
            dtype = 0 if value is None else kind_in(self.model, value).dtype
            if dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
                return numpy_type(dtype)
        raise NotCovered

    def number(self, value: float) -> ir.Value:
        return self.const(value, self.float_type())

    def add(self, value: ir.Value, other: ir.Value | None) -> ir.Value:
        return value if other is None else self("Add", value, other)

    def with_axes(
        self, op: str, since: int, value: ir.Value, axes: list[int], **more: Any
    ) -> ir.Value:
        """An operator whose axes became an input at opset `since`."""
        if self.opset >= since:
            return self(op, value, self.const(axes), **more)
        return self(op, value, axes=axes, **more)

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self.with_axes("Unsqueeze", 13, value, list(axes))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Gather", self("Shape", value), self.const(axis))

    def positions(self, length: ir.Value) -> ir.Value:
        return self("Range", self.const(0), length, self.const(1))


Rule = Callable[[Emitter], Results]


def require(condition: object) -> None:
    if not condition:
        raise NotCovered
