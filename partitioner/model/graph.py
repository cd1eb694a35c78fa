"""The normalised model, and the questions that every stage asks of its nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from partitioner.model.kinds import Kind
from partitioner.model.signature import Signature

RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
_ORIGIN_NAME, _ORIGIN_OP = "partitioner.origin.name", "partitioner.origin.op"
_SETTLED = "partitioner.settled"


@dataclass
class Model:
    """Every graph is sorted and has no dead node. Names are unique across all scopes.

    A constant is a value with a `const_value`; it belongs to no scope, and no node writes it.
    Each output of a body is written by a node of that body.
    """

    graph: ir.Graph
    opsets: dict[str, int]
    functions: dict[ir.OperatorIdentifier, onnx.FunctionProto]  # those that could not be inlined
    kinds: dict[ir.Value, Kind]  # true for every input that the signature admits
    signature: Signature
    names: Names
    notes: list[str] = field(default_factory=list)
    tested: set[str] = field(default_factory=set)  # values that reach a test for NaN or infinity
    mistranslated: dict[ir.Node, str] = field(default_factory=dict)  # no rule could mend these
    serves: dict[ir.Node, ir.Node] = field(default_factory=dict)  # nodes added to mend another
    dequantised: bool = False  # whether `--dequantize` has changed anything

    @property
    def tests_for_nan(self) -> bool:
        return bool(self.tested)

    def is_standard(self, node: ir.Node) -> bool:
        return node.domain == "" and not (self.functions and node.op_identifier() in self.functions)


class Names:
    """Hands out names that are not taken."""

    def __init__(self) -> None:
        self._taken: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 1
        return name


class Reads:
    """The values that a node reads, its bodies' captures included. Each body is analysed once."""

    def __init__(self) -> None:
        self._captures: dict[ir.Node, list[ir.Value]] = {}

    def __call__(self, node: ir.Node) -> list[ir.Value]:
        values = [value for value in node.inputs if value is not None]
        if node.attributes and (inner := bodies(node)):
            if node not in self._captures:
                self._captures[node] = [value for body in inner for value in self.captures(body)]
            values += self._captures[node]
        return list(dict.fromkeys(values)) if len(values) > 1 else values

    def captures(self, body: ir.Graph) -> list[ir.Value]:
        local = {*body.inputs, *(value for node in body for value in node.outputs)}
        read = [*(value for node in body for value in self(node)), *body.outputs]
        return [value for value in dict.fromkeys(read) if value not in local]


def bodies(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            found += attribute.value
    return found


def branches(node: ir.Node) -> tuple[ir.Graph, ir.Graph]:
    """The `then` and `else` bodies of an If."""
    return node.attributes["then_branch"].value, node.attributes["else_branch"].value


def is_if(node: ir.Node) -> bool:
    return node.op_type == "If" and node.domain == ""


def walk(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, each followed by those in its bodies."""
    pending = [iter(nodes)]
    while pending:
        for node in pending[-1]:
            yield node
            if node.attributes and (inner := bodies(node)):
                pending += [iter(body) for body in reversed(inner)]
                break
        else:
            pending.pop()


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def written(node: ir.Node) -> list[ir.Value]:
    """The outputs that are not omitted."""
    return [value for value in node.outputs if value.name]


def operand(node: ir.Node, index: int) -> ir.Value | None:
    inputs = node.inputs
    return inputs[index] if index < len(inputs) else None


def producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that writes the value, if it is one of these standard operators."""
    node = None if value is None or value.const_value is not None else value.producer()
    return node if node is not None and node.domain == "" and node.op_type in ops else None


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def origin(node: ir.Node) -> tuple[str, str] | None:
    """The name and operator of the user's node that this one was inlined or lowered from."""
    notes = node.metadata_props
    return (notes[_ORIGIN_NAME], notes[_ORIGIN_OP]) if _ORIGIN_NAME in notes else None


def set_origin(node: ir.Node, source: ir.Node) -> None:
    name, op = origin(source) or (name_of(source), source.op_type)
    node.metadata_props.update({_ORIGIN_NAME: name, _ORIGIN_OP: op})


def settle(node: ir.Node) -> None:
    """Mark a node that a rule wrote, and that no rule may rewrite again."""
    node.metadata_props[_SETTLED] = ""


def is_settled(node: ir.Node) -> bool:
    return _SETTLED in node.metadata_props


def is_always_true(body: ir.Graph) -> bool:
    """Whether a Loop's body never ends the loop."""
    source: ir.Value | None = body.outputs[0]
    while (step := producer(source, "Identity")) is not None:
        source = step.inputs[0]
    array = constant(source)
    return source is body.inputs[1] or (array is not None and bool(array.all()))


def detach(node: ir.Node) -> None:
    """Remove a node, so that it no longer counts as a reader of anything."""
    for inner in walk([node]):
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)
    if node.graph is not None:
        node.graph.remove(node)
