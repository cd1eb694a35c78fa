"""Standard operators that have a function body, or that TensorRT mishandles."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from partitioner.model.graph import attribute, producer
from partitioner.model.infer import anonymous, kind_in
from partitioner.model.lowering.emit import Emitter, NotCovered, Results, require
from partitioner.model.opsets import same_meaning, schema
from partitioner.model.vocabulary import ATTRIBUTES, TYPES


def trilu(e: Emitter) -> Results:
    require("upper" not in e.node.attributes)
    e.mends("TensorRT takes a missing `upper` to be 0; ONNX says 1")
    return e.amended(upper=1)


def add_zeros(e: Emitter) -> Results:
    """`x + zeros_like(x)`. After a Conv, TensorRT takes the zeros for a bias and fails to build."""
    for x, other in (e.node.inputs, e.node.inputs[::-1]):
        fill = producer(other, "ConstantOfShape")
        shape = None if fill is None else producer(fill.inputs[0], "Shape")
        if fill is not None and shape is not None and shape.inputs[0] is x and not shape.attributes:
            value = attribute(fill, "value")
            require(value is None or not value.numpy().any())
            return [e("Identity", x)]
    raise NotCovered


def layer_norm(e: Emitter) -> Results:
    """TensorRT has the first output only."""
    require(len(e.node.outputs) > 1 and e.attribute("stash_type", 1) == ir.DataType.FLOAT)
    x, dtype = e.input(0), ir.DataType.from_numpy(e.float_type())
    axes = list(range(e.attribute("axis", -1) % e.rank(x), e.rank(x)))
    wide = e.cast(x, ir.DataType.FLOAT)
    centred = e("Sub", wide, mean := e.reduce("ReduceMean", wide, axes))
    variance = e.reduce("ReduceMean", e("Mul", centred, centred), axes)
    epsilon = e.const(e.attribute("epsilon", 1e-5), np.float32)
    inverse = e("Reciprocal", e("Sqrt", e("Add", variance, epsilon)))
    y = e("Mul", e.cast(e("Mul", centred, inverse), dtype), e.input(1))
    return [e.add(y, e.optional(2)), mean, inverse]


def attention(e: Emitter) -> Results:
    """TensorRT has fused kernels for float16 only, and drops `nonpad_kv_seqlen`."""
    require(kind_in(e.model, e.input(0)).dtype == ir.DataType.FLOAT)
    e.covers("is_causal kv_num_heads q_num_heads scale softcap", inputs=6, unread=(3,))
    return function_body(e)


def function_body(e: Emitter) -> Results:
    """Expand the operator's own definition, if TensorRT knows every operator in it."""
    definition = schema(e.node.op_type, "", e.opset)
    if definition is None:
        raise NotCovered
    require(set(e.node.attributes) <= set(definition.attributes))
    ports = [
        value for value in (*e.node.inputs, *e.node.outputs) if value is not None and value.name
    ]
    require(all(kind_in(e.model, value).dtype in TYPES for value in ports))
    body = _body(e, definition)
    version = next(entry.version for entry in body.opset_import if not entry.domain)
    values = dict(zip(body.input, e.node.inputs, strict=False))
    for step in body.node:
        require(step.op_type == "Constant" or (not step.domain and step.op_type in ATTRIBUTES))
        require(same_meaning(step.op_type, "", version, e.opset))
        require(not any(found.HasField("g") for found in step.attribute))
        attributes = {
            a.name: v for a in step.attribute if (v := _resolve(e, definition, a)) is not None
        }
        inputs = [values.get(name) for name in step.input]
        values.update(
            zip(
                step.output, e.many(step.op_type, inputs, attributes, len(step.output)), strict=True
            )
        )
    results = [values.get(name) for name in body.output[: len(e.node.outputs)]]
    require(
        all(
            new is not None or not old.name
            for old, new in zip(e.node.outputs, results, strict=True)
        )
    )
    return results


def _body(e: Emitter, definition: Any) -> onnx.FunctionProto:
    if versions := [
        v for v in definition.context_dependent_function_opset_versions if v <= e.opset
    ]:
        proto, types = anonymous(e.model, e.node)
        listed = [types.get(name, onnx.TypeProto()).SerializeToString() for name in proto.input]
        try:
            data = definition.get_context_dependent_function_with_opset_version(
                max(versions), proto.SerializeToString(), listed
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            raise NotCovered from None
    elif versions := [v for v in definition.function_opset_versions if v <= e.opset]:
        data = definition.get_function_with_opset_version(max(versions))
    else:
        raise NotCovered
    body = onnx.FunctionProto.FromString(data)
    require(body.node)
    return body


def _resolve(
    e: Emitter, definition: onnx.defs.OpSchema, found: onnx.AttributeProto
) -> ir.Attr | None:
    if not found.ref_attr_name:
        return ir.serde.deserialize_attribute(found)
    given = e.node.attributes.get(found.ref_attr_name)
    if given is None:
        default = definition.attributes[found.ref_attr_name].default_value
        if not default.type:
            return None
        given = ir.serde.deserialize_attribute(default)
    return ir.Attr(found.name, given.type, given.value)
