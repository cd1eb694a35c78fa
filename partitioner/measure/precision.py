"""The user's model in the bundle's precision, for the baselines on the GPU."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
import onnx
import onnx.version_converter
import onnx_ir as ir
from google.protobuf.message import EncodeError

from partitioner.bundle.format import Plan, all_blocks
from partitioner.engines.onnx_runtime import OrtConfig, OrtModel
from partitioner.engines.ort_providers import in_float16
from partitioner.errors import ModelError, PartitionerError
from partitioner.graph.extract import extract
from partitioner.graph.opsets import at_readable_opset
from partitioner.model.int8 import quantised_model
from partitioner.model.load import Source, load
from partitioner.model.normalise import import_model, normalise
from partitioner.model.reference import reference_model
from partitioner.options import Options
from partitioner.system.protos import (
    TYPE_ATTRIBUTES,
    element_types,
    graphs_in,
    nodes_in,
    standard_opset,
    tensor_type_of,
    tensors_in,
)

_FLOAT16, _BFLOAT16 = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
_BFLOAT16_OPSET = 22  # from which most operators take it


class Converted(NamedTuple):
    """A model and the precision that it really has."""

    model: Source
    precision: str
    problem: str = ""  # why it is not the bundle's


def in_precision(source: Source, plan: Plan, custom_ops: tuple[str, ...]) -> Converted:
    """Convert the model to the plan's precision. If that fails, return it as it is, with why."""
    wanted, options = plan.settings.precision, Options(custom_op_libraries=custom_ops)
    if wanted == "fp32":
        return Converted(source, wanted)
    try:
        if wanted in ("fp16", "bf16"):
            model = _to_sixteen_bits(source, plan, options)
        else:
            normalised = normalise(source, options, OrtModel)
            model = quantised_model(source, normalised, plan.settings.calibration)
        reference_model(model, OrtConfig(custom_ops, optimise=False), OrtModel)
    except (PartitionerError, EncodeError) as error:
        return Converted(source, "fp32", f"the model does not convert to {wanted}: {error}")
    if wanted == "int8+fp16":
        return Converted(model, "int8", "ONNX Runtime's converter leaves a Q/DQ model in float32")
    return Converted(model, wanted)


def _to_sixteen_bits(source: Source, plan: Plan, options: Options) -> onnx.ModelProto:
    """Convert all but the bundle's float32 nodes. The names are the plan's."""
    model, original = import_model(source, options), at_readable_opset(load(source))[0].graph
    proto = extract(model, model.graph, {}, {})
    inputs = {port.name for port in plan.signature.inputs}
    proto.graph.input.extend(port for port in original.input if port.name in inputs)
    proto.graph.output.extend(original.output)
    kept = {name for block in all_blocks(plan.blocks) for name in block.float32_nodes}
    convert = _in_bfloat16 if plan.settings.precision == "bf16" else in_float16
    return convert(proto, kept | {plan.origins.get(name, name) for name in kept})


def _in_bfloat16(model: onnx.ModelProto, float32_nodes: Collection[str]) -> onnx.ModelProto:
    """Convert to float16 and change that type, since ONNX Runtime has no converter to bfloat16."""
    if _FLOAT16 in element_types(model):
        raise ModelError("it computes in float16 already")
    rounded = {}  # from float32, since float16 lacks their range
    for number, tensor in enumerate(tensors_in(model)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.doc_string = str(number)
            rounded[str(number)] = onnx.numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16)
    model = in_float16(model, float32_nodes)
    for tensor in (tensor for tensor in tensors_in(model) if tensor.data_type == _FLOAT16):
        tensor.CopyFrom(onnx.numpy_helper.from_array(rounded[tensor.doc_string], tensor.name))
    for graph in graphs_in(model):
        for info in (*graph.input, *graph.output, *graph.value_info):
            if (tensor_type := tensor_type_of(info.type)).elem_type == _FLOAT16:
                tensor_type.elem_type = _BFLOAT16
    for attribute in (attribute for node in nodes_in(model) for attribute in node.attribute):
        if attribute.name in TYPE_ATTRIBUTES and attribute.i == _FLOAT16:
            attribute.i = _BFLOAT16
    if standard_opset(model) >= _BFLOAT16_OPSET:
        return model
    (in_order := ir.from_proto(model)).graph.sort()
    try:
        return onnx.version_converter.convert_version(ir.to_proto(in_order), _BFLOAT16_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelError(f"it does not convert to opset {_BFLOAT16_OPSET}") from error
