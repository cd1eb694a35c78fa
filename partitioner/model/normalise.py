"""From a file as an exporter wrote it to the `Model` that planning reads."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from partitioner.errors import ModelError
from partitioner.model.functions import inline
from partitioner.model.graph import Model, Names, Reads, bodies, is_if, name_of, walk
from partitioner.model.infer import kind_in
from partitioner.model.kinds import kind_of, type_text
from partitioner.model.lowering.mends.nan import tested_values
from partitioner.model.lowering.rules import Lowering
from partitioner.model.opsets import readable, schema
from partitioner.model.protos import graphs_in, nodes_in
from partitioner.model.signature import Port, Signature
from partitioner.model.simplify import Simplifier
from partitioner.model.structure import (
    check_defined,
    name_nodes,
    name_values,
    own_outputs,
    prune,
    sort,
)


def tidy(proto: onnx.ModelProto) -> Model:
    """Sort, inline and name. Every node that the user wrote, or its inlined body, remains."""
    proto, notes = readable(proto)
    input_types = {info.name: (Port.of(info), kind_of(info.type)) for info in proto.graph.input}
    outputs = [Port.of(info) for info in proto.graph.output]
    imported = _import(proto)
    graph, node_names = imported.graph, Names()
    frozen = [name_of(value) for value in graph.inputs if value.const_value is not None]
    inputs = [value for value in graph.inputs if value.const_value is None]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    name_nodes(walk(graph), node_names)
    reads = Reads()
    sort(graph, reads)
    check_defined(graph, reads)
    if imported.functions:
        inline(imported)
        name_nodes(walk(graph), node_names := Names())

    added = own_outputs(graph, keep_inputs=True)
    for body in [body for node in walk(graph) for body in bodies(node)]:
        added += own_outputs(body)
    names = Names()
    name_values(graph, names)
    name_nodes(added, node_names)
    for node in walk(graph):  # later names come from one pool, which must avoid both sets
        if name_of(node) not in names:
            names.claim(name_of(node))

    model = Model(
        graph=graph,
        opsets={"": 13, **imported.opset_imports},
        functions={(f.domain, f.name, f.overload): f for f in proto.functions}
        if _calls(imported)
        else {},
        kinds={value: input_types[name_of(value)][1] for value in inputs},
        signature=Signature([input_types[name_of(value)][0] for value in inputs], outputs, frozen),
        names=names,
        notes=notes,
    )
    _check_nodes(model)
    return model


def simplify(
    model: Model,
    keep: Callable[[ir.Node], bool],
    *,
    dequantize: bool = False,
    halving: bool = False,
    literal: bool = False,
) -> None:
    """Fold, lower and prune in place. Nodes for which `keep` is true are not lowered.

    If `literal`, nothing is computed ahead: only Constant nodes become constants.
    """
    prune(model.graph)
    model.tested = tested_values(model.graph)
    Simplifier(model, Lowering(model, keep, dequantize=dequantize, halving=halving), literal)(
        model.graph
    )
    prune(model.graph)
    model.signature.outputs[:] = [
        _refined(port, model, value)
        for port, value in zip(model.signature.outputs, model.graph.outputs, strict=True)
    ]


def _import(proto: onnx.ModelProto) -> ir.Model:
    for node in nodes_in(proto):
        if not all(isinstance(text, str) for text in (node.name, node.op_type, *node.output)):
            raise ModelError(f"node {node.name!r} has a name that is not UTF-8; export it again")
    for scope in graphs_in(proto):
        for info in (*scope.input, *scope.output, *scope.value_info):
            if not info.type.HasField("tensor_type") and "map(" in type_text(info.type):
                info.ClearField("type")  # onnx-ir has no maps; inference finds them again
    try:
        with _quiet("onnx_ir"):
            imported = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        words = str(cause).split(" Original ")[0].strip().splitlines()[0]
        raise ModelError(f"the model is not valid ONNX: {words}; export it again") from error
    # onnx-ir invents names for unnamed nodes; ours do not depend on the order in the file.
    pending = [(proto.graph, imported.graph)]
    while pending:
        source, graph = pending.pop()
        for original, made in zip(source.node, graph, strict=True):
            made.name = original.name or None
            pending += [
                (a.g, made.attributes[a.name].value) for a in original.attribute if a.HasField("g")
            ]
    return imported


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _calls(imported: ir.Model) -> bool:
    return bool(imported.functions) and any(
        node.op_identifier() in imported.functions for node in walk(imported.graph)
    )


def _check_nodes(model: Model) -> None:
    """What later stages take for granted. ONNX Runtime checks the rest when it loads each block."""
    for port in model.signature.inputs:
        if "unknown" in port.type or "undefined" in port.type:
            raise ModelError(f"input {port.name!r} has no usable type; export the model again")
    for node in walk(model.graph):
        if not model.is_standard(node) or not (
            definition := schema(node.op_type, "", model.opsets[""])
        ):
            continue
        inputs, problem = node.inputs, ""
        if not definition.min_input <= len(inputs) <= definition.max_input or not node.outputs:
            problem = f"has {len(inputs)} inputs and {len(node.outputs)} outputs"
        elif None in inputs and any(
            value is None and formal.option == definition.FormalParameterOption.Single
            for value, formal in zip(inputs, definition.inputs, strict=False)
        ):
            problem = "omits a required input"
        elif (
            is_if(node) and [len(body.outputs) for body in bodies(node)] != [len(node.outputs)] * 2
        ):
            problem = "does not have two branches that each return its outputs"
        if problem:
            raise ModelError(
                f"node {node.name!r} {problem}, which is not a valid {node.op_type} at opset "
                f"{model.opsets['']}; export the model again"
            )


def _refined(port: Port, model: Model, value: ir.Value) -> Port:
    """An output as ONNX Runtime reports it: what is declared, completed by what is inferred."""
    kind = kind_in(model, value)
    type_ = str(kind) if kind.known else port.type
    if kind.dims is None:
        return Port(port.name, type_, port.shape, port.ranked)
    stated = port.shape if len(port.shape) == len(kind.dims) else kind.dims
    shape = [own if size is None else size for own, size in zip(stated, kind.dims, strict=True)]
    return Port(port.name, type_, shape, True)
