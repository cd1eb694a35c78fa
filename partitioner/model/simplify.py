"""One forward pass that infers kinds, folds constants and known branches, and lowers operators.

Nodes that replace another are visited next, so each step sees the results of all earlier ones, and
each body is visited once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from partitioner.model.fold import Folder
from partitioner.model.graph import (
    Model,
    bodies,
    branches,
    constant,
    detach,
    is_if,
    is_settled,
    name_of,
    written,
)
from partitioner.model.infer import Inference, declared, either, kind_in
from partitioner.model.kinds import Kind

Replacement = tuple[Sequence[ir.Node], Sequence[ir.Value | None]]  # a value per old output
Lower = Callable[[ir.Node], Replacement | None]


class Simplifier:
    def __init__(self, model: Model, lower: Lower, literal: bool) -> None:
        self._model, self._lower = model, lower
        self._infer, self._fold = Inference(model), Folder(model, literal)

    def __call__(self, graph: ir.Graph) -> None:
        kinds = self._model.kinds
        for node in graph:
            if node.attributes and bodies(node):
                self._control_flow(graph, node)
                continue
            kinds.update(zip(node.outputs, self._infer(node), strict=True))
            if (tensors := self._fold(node)) is not None:
                self._freeze(graph, node, tensors)
            elif (replacement := self._lower(node)) is not None:
                self._replace(graph, node, *replacement)

    def _freeze(self, graph: ir.Graph, node: ir.Node, tensors: Sequence[ir.TensorProtocol]) -> None:
        names = self._model.names
        for value, tensor in zip(written(node), tensors, strict=True):
            self._model.kinds[value] = Kind(int(tensor.dtype), tuple(tensor.shape.numpy()))
            if not value.is_graph_output():
                value.const_value = tensor
                continue
            # An output still needs a node to write it. Placed before, it is not visited again.
            stored = ir.Value(name=names.claim(f"{value.name}/value"), const_value=tensor)
            name = node.name if value is node.outputs[0] else names.claim(name_of(node))
            copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
            graph.insert_before(node, ir.node("Identity", [stored], outputs=[copy], name=name))
            self._model.kinds[copy] = self._model.kinds[value]
            for index, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[index] = copy
            value.replace_all_uses_with(stored)
        detach(node)

    def _replace(
        self,
        graph: ir.Graph,
        node: ir.Node,
        nodes: Sequence[ir.Node],
        results: Sequence[ir.Value | None],
    ) -> None:
        """Each result must be written by one of `nodes`."""
        graph.insert_after(node, nodes)
        for old, new in zip(node.outputs, results, strict=False):
            if new is not None and old.name:
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        detach(node)

    def _control_flow(self, graph: ir.Graph, node: ir.Node) -> None:
        model = self._model
        if (
            is_if(node)
            and (condition := constant(node.inputs[0])) is not None
            and condition.size == 1
        ):
            taken = branches(node)[0 if condition.item() else 1]
            nodes, results = list(taken), list(taken.outputs)
            taken.outputs.clear()
            taken.remove(nodes)
            self._replace(graph, node, nodes, results)
            return
        if not is_settled(node):  # or it replaces a node whose bodies have been visited
            for body in bodies(node):
                model.kinds.update(zip(body.inputs, self._body_inputs(node, body), strict=True))
                self(body)
            if (replacement := self._lower(node)) is not None:
                self._replace(graph, node, *replacement)
                return
        kinds = [[kind_in(model, value) for value in body.outputs] for body in bodies(node)]
        found = [declared(value) for value in node.outputs]
        if is_if(node):
            found = [either(*pair) for pair in zip(*kinds, strict=False)]
        elif model.is_standard(node) and node.op_type in ("Loop", "Scan"):
            found = [kind.shapeless() for kind in kinds[0][node.op_type == "Loop" :]]
        model.kinds.update(zip(node.outputs, found, strict=False))

    def _body_inputs(self, node: ir.Node, body: ir.Graph) -> list[Kind]:
        """A carried value may change shape from one iteration to the next, whatever it declares."""
        found = [declared(value) for value in body.inputs]
        if self._model.is_standard(node) and node.op_type in ("Loop", "Scan"):
            for index, value in enumerate(node.inputs[: len(found)]):
                if value is not None and not found[index].known and len(node.inputs) == len(found):
                    found[index] = kind_in(self._model, value).shapeless()
        return found
