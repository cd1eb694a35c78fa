"""What a lowering rule writes its replacement with. It hides the differences between opsets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from partitioner.model.graph import Model, attribute, constant, operand, set_origin, settle
from partitioner.model.infer import kind_in
from partitioner.model.kinds import Dims, numpy_type

Results = Sequence[ir.Value | None]  # one per output of the old node; trailing ones may be left out


class NotCovered(Exception):
    """The rule does not cover this variant of its operator, so the node is left alone."""


class Emitter:
    def __init__(self, model: Model, node: ir.Node, *, halving: bool = False) -> None:
        """`halving` tells that engines will be rewritten to float16."""
        self.model, self.node, self.opset, self.halving = model, node, model.opsets[""], halving
        self.nodes: list[ir.Node] = []
        self.fault = ""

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

    def mends(self, fault: str) -> None:
        """From here on, giving up keeps the node from TensorRT, with these words as the reason."""
        self.fault = fault

    def amended(
        self, inputs: Sequence[ir.Value | None] | None = None, **changes: Any
    ) -> Sequence[ir.Value]:
        """The node itself, under its own name, with changes. None removes an attribute.

        This takes the old node's attributes and bodies, so a rule cannot give up afterwards.
        """
        old, claim = self.node, self.model.names.claim
        attributes = {k: v for k, v in (dict(old.attributes) | changes).items() if v is not None}
        old.attributes.clear()
        outputs = [ir.Value(name=value.name and claim(value.name)) for value in old.outputs]
        self.nodes.append(
            ir.node(
                old.op_type,
                old.inputs if inputs is None else inputs,
                attributes,
                outputs=outputs,
                name=old.name,
                metadata_props=dict(old.metadata_props),
            )
        )
        self.model.serves.update(dict.fromkeys(self.nodes[:-1], self.nodes[-1]))
        return outputs

    def settled(self, value: ir.Value) -> ir.Value:
        """No rule will look at the node that writes this value."""
        node = value.producer()
        assert node is not None
        settle(node)
        return value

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

    def dtype(self, value: ir.Value | None) -> int:
        """Of a value of the model; those that a rule has written have no type yet."""
        return 0 if value is None else kind_in(self.model, value).dtype

    def numpy_type(self, value: ir.Value) -> np.dtype[Any]:
        require(self.dtype(value))
        return numpy_type(self.dtype(value))

    def dims(self, value: ir.Value) -> Dims:
        dims = kind_in(self.model, value).dims
        if dims is None:
            raise NotCovered
        return dims

    def rank(self, value: ir.Value) -> int:
        return len(self.dims(value))

    def static(self, dims: Sequence[int | None]) -> list[int]:
        require(None not in dims)
        return [size for size in dims if size is not None]

    def numbers(self, value: ir.Value) -> list[Any]:
        """The elements of a constant."""
        if (array := constant(value)) is None:
            raise NotCovered
        return list(array.reshape(-1).tolist())

    def float_type(self) -> np.dtype[Any]:
        """The floating-point type that the node computes in."""
        for value in self.node.inputs:
            if (dtype := self.dtype(value)) in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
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

    def reduce(self, op: str, value: ir.Value, axes: list[int], keepdims: int = 1) -> ir.Value:
        """No axes means all."""
        if not axes:
            return self(op, value, keepdims=keepdims)
        return self.with_axes(op, 13 if op == "ReduceSum" else 18, value, axes, keepdims=keepdims)

    def cast(self, value: ir.Value, to: int) -> ir.Value:
        return self("Cast", value, to=to)

    def clip(self, value: ir.Value, low: float, high: float) -> ir.Value:
        if self.opset >= 11:
            return self("Clip", value, self.number(low), self.number(high))
        return self("Clip", value, min=low, max=high)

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
