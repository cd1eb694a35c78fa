"""A session on a model with no weights, which gives ONNX Runtime's metadata and errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import onnx
import onnxruntime as ort

from partitioner.ort import compat
from partitioner.ort.session_options import quiet_session, small_model
from partitioner.tensors.metadata import ModelMetadata
from partitioner.tensors.signature import Port, Signature
from partitioner.tensors.value_types import parse_type


class Interface(msgspec.Struct, frozen=True):
    """All that ONNX Runtime's session tells about its model."""

    inputs: list[Port]
    outputs: list[Port]
    overridable: list[Port]
    metadata: ModelMetadata

    @classmethod
    def of_signature(cls, signature: Signature, metadata: ModelMetadata) -> Interface:
        return cls(signature.inputs, signature.outputs, signature.overridable, metadata)

    @classmethod
    def of_session(cls, session: Any) -> Interface:
        """A session shows no difference between a scalar and an unknown rank, so none is kept."""

        def ports(arguments: Sequence[Any]) -> list[Port]:
            return [Port(port.name, port.type, port.shape, bool(port.shape)) for port in arguments]

        meta = session.get_modelmeta()
        return cls(
            ports(session.get_inputs()),
            ports(session.get_outputs()),
            ports(session.get_overridable_initializers()),
            ModelMetadata(
                **{name: getattr(meta, name) for name in ModelMetadata.__struct_fields__}
            ),
        )

    def is_shown_by(self, session: Any) -> bool:
        """Whether the session tells the same. Its options may have fixed a named dimension."""

        def visible(interface: Interface) -> object:
            sides = interface.inputs, interface.outputs, interface.overridable
            ports = [[(port.name, port.type, port.shape) for port in side] for side in sides]
            return ports, interface.metadata

        return visible(self) == visible(Interface.of_session(session))


def stub_session(signature: Signature, meta: ModelMetadata, session_options: Any) -> Any:
    """Open a stub on one thread of the CPU, which only reports these options as its own."""
    stub = open_stub(Interface.of_signature(signature, meta), quiet_session)
    compat.set_session_options(stub, session_options or ort.SessionOptions())
    return stub


def open_stub(interface: Interface, open_model: Callable[[bytes], Any]) -> Any:
    """Open a stub model with this interface.

    Its outputs are also inputs, which nobody feeds. Its one node notices a request to terminate.
    """
    inputs, outputs, weights = interface.inputs, interface.outputs, interface.overridable
    ports = {port.name: _value_info(port) for port in (*outputs, *weights, *inputs)}
    unique = "partitioner " + max(ports, key=len)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("RandomUniform", [], [unique], shape=[1])],
        "",
        list(ports.values()),
        [*map(_value_info, outputs), onnx.helper.make_empty_tensor_value_info(unique)],
    )
    model = onnx.ModelProto.FromString(small_model(graph))
    interface.metadata.write(model)
    stub = open_model(model.SerializeToString())
    input_names, initializer_names = ([port.name for port in side] for side in (inputs, weights))
    compat.restrict_ports(stub, input_names, initializer_names, len(outputs))
    return stub


def _value_info(port: Port) -> onnx.ValueInfoProto:
    value_type = parse_type(port.type)
    if value_type.dtype:
        shape = port.shape if port.ranked else None
        return onnx.helper.make_tensor_value_info(port.name, value_type.dtype, shape)
    return onnx.helper.make_value_info(port.name, value_type.to_proto())
