"""Parses a model without its large initializers, which protobuf would copy at great cost."""

from __future__ import annotations

import math

import onnx
from google.protobuf.message import DecodeError

from partitioner.system.wire import DELIMITED, WireField, fields

GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_LARGE = 64 << 10  # bytes; a smaller tensor stays in the model
_ITEM_SIZES: dict[int, int] = {
    onnx.TensorProto.FLOAT: 4,
    onnx.TensorProto.FLOAT16: 2,
    onnx.TensorProto.BFLOAT16: 2,
    onnx.TensorProto.INT8: 1,
    onnx.TensorProto.UINT8: 1,
}

Offsets = dict[str, int]  # of each initializer's data, by its name


def parse_without_weights(data: memoryview) -> tuple[onnx.ModelProto, Offsets] | None:
    """Return the model without the data of its large initializers, and where that data lies.

    None if it has no such initializer, or if anything is amiss.
    """
    offsets: Offsets = {}
    try:
        parts = [
            _strip_graph(field, offsets) if field.number == GRAPH else field.whole
            for field in fields(data)
        ]
        proto = onnx.ModelProto.FromString(b"".join(parts))
    except (IndexError, DecodeError):
        return None
    names = {tensor.name for tensor in proto.graph.initializer}
    return (proto, offsets) if offsets and len(names) == len(proto.graph.initializer) else None


def _strip_graph(graph: WireField, offsets: Offsets) -> bytes:
    """Return the graph field without the data of large initializers, and note their `offsets`."""
    parts = []
    for field in fields(graph.contents):
        is_large = field.number == _INITIALIZER and len(field.contents) > _LARGE
        parts.append(_strip_initializer(field, graph.offset, offsets) if is_large else field.whole)
    return _delimited(GRAPH, b"".join(parts))


def _strip_initializer(
    tensor: WireField, graph_offset: int, offsets: Offsets
) -> bytes | memoryview:
    """Return the initializer field without its data, if that is a plain array."""
    parts = list(fields(tensor.contents))
    raw = [field for field in parts if field.number == _RAW_DATA]
    if len(raw) != 1:
        return tensor.whole
    stripped = b"".join(field.whole for field in parts if field.number != _RAW_DATA)
    header = onnx.TensorProto.FromString(stripped)
    if header.data_type not in _ITEM_SIZES or header.data_location or not header.name:
        return tensor.whole
    size = math.prod(header.dims) * _ITEM_SIZES[header.data_type]
    if min(header.dims, default=0) <= 0 or size != len(raw[0].contents):
        return tensor.whole
    offsets[header.name] = graph_offset + tensor.offset + raw[0].offset
    return _delimited(_INITIALIZER, stripped)


def _delimited(number: int, contents: bytes) -> bytes:
    """Encode a length-delimited field."""
    head, size = bytearray([8 * number + DELIMITED]), len(contents)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + contents
