"""Types and ranks that ONNX's own inference cannot give, from onnx-shape-inference.

Its sizes are not taken: nothing holds them to ONNX Runtime's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir
import onnx_shape_inference as library

from partitioner.engines.onnx_runtime import OrtConfig, OrtError, OrtModel
from partitioner.graph.extract import extract
from partitioner.graph.model import Model
from partitioner.graph.nodes import SMALL, attribute, bodies, constant, name_of, operand, written
from partitioner.graph.weights import write_header, write_inline
from partitioner.tensors.kinds import UNKNOWN, Kind, kind_of, parse_type


def contrib_kinds(model: Model, node: ir.Node) -> list[Kind]:
    """One per output. The library has some types wrong, so ONNX Runtime has the last word."""
    proto = _copy(model, [node], {}, written(node))
    try:
        types = OrtModel(proto.SerializeToString(), OrtConfig(optimise=False, threads=1)).types
    except OrtError:
        return [UNKNOWN] * len(node.outputs)
    found = _infer(proto)
    kinds = {name: parse_type(text) for name, text in types.items()}
    kinds |= {name: own for name, own in found.items() if own.shapeless() == kinds[name]}
    return [kinds.get(name_of(value), UNKNOWN) for value in node.outputs]


def carried_kinds(model: Model, loop: ir.Node) -> list[Kind] | None:
    """Of the values that a Loop carries, if every iteration keeps the rank of each."""
    (body,) = bodies(loop)
    first = [UNKNOWN if value is None else _ranked(model.kind(value)) for value in loop.inputs[2:]]
    carried, results = body.inputs[2:], body.outputs[1 : 1 + len(first)]
    if not len(first) == len(carried) == len(results) or any(map(_rank_may_vary, body)):
        return None
    given = {value: _stated(value) for value in body.inputs[:2]}  # the count and the condition
    found = _infer(
        _copy(model, list(body), given | dict(zip(carried, first, strict=True)), results)
    )
    return first if [found.get(name_of(value)) for value in results] == first else None


def _rank_may_vary(node: ir.Node) -> bool:
    """For these the library guesses."""
    axes = attribute(node, "axes", constant(operand(node, 1))) if node.op_type == "Squeeze" else [0]
    return bool(bodies(node)) or axes is None or not len(axes)


def _copy(
    model: Model, nodes: list[ir.Node], given: Mapping[ir.Value, Kind], outputs: Sequence[ir.Value]
) -> onnx.ModelProto:
    """With inputs in place of their large constants."""
    inputs = {value: given.get(value) or model.kind(value) for value in model.inputs_of(nodes)}
    proto = extract(model, nodes, inputs, dict.fromkeys(outputs, UNKNOWN), _write_if_small)
    for tensor in [own for own in proto.graph.initializer if math.prod(own.dims) > SMALL]:
        port = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        proto.graph.input.append(port)
        proto.graph.initializer.remove(tensor)
    return proto


def _infer(proto: onnx.ModelProto) -> dict[str, Kind]:
    copy = ir.serde.deserialize_model(proto)
    try:
        library.infer_symbolic_shapes(copy, warn_on_missing=False)
    except (library.OpUsageError, library.ShapeInferenceError):
        return {}
    return {name_of(value): _stated(value) for value in copy.graph.outputs}


def _stated(value: ir.Value) -> Kind:
    return _ranked(kind_of(ir.serde.serialize_value(value).type))


def _write_if_small(tensor: ir.TensorProtocol, target: onnx.TensorProto) -> None:
    (write_inline if tensor.size <= SMALL else write_header)(tensor, target)


def _ranked(kind: Kind) -> Kind:
    return kind._replace(dims=kind.dims and (None,) * len(kind.dims))
