"""Reads an ONNX file, leaving external weights on disk, and names what is wrong with a bad one."""

from __future__ import annotations

import contextlib
import copy
import math
import os
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from partitioner.errors import ModelError
from partitioner.graph.opsets import needs_conversion
from partitioner.graph.weights import EmbeddedTensor
from partitioner.model.watch import WatchedModel, opened, reopened, watched
from partitioner.model.wire import GRAPH, parse_without_weights
from partitioner.system import limits
from partitioner.system.paths import PathLike, as_path, real_path
from partitioner.system.protos import graphs_in, nodes_in, tensors_in, weight_names
from partitioner.system.wire import INLINE_BYTES, fields, mapped_bytes

Source = str | os.PathLike[str] | onnx.ModelProto
Tensors = dict[str, ir.TensorProtocol]

_LARGE_FILE = 1 << 20
_EXPORT = "export it with torch.onnx.export"
_PICKLE = f"is a pickle, such as a PyTorch checkpoint; {_EXPORT}"
_LFS_MAGIC = b"version https://git-lfs"
_LFS_POINTER = "is a Git LFS pointer, not the model; run `git lfs pull`"
_SIGNATURES = [
    (0, _LFS_MAGIC, _LFS_POINTER),
    (0, b"PK\x03\x04", f"is a zip archive, such as a PyTorch checkpoint; {_EXPORT}, or unpack it"),
    *((0, bytes([0x80, protocol]), _PICKLE) for protocol in (2, 3, 4, 5)),
    (4, b"ORTM", "is in ONNX Runtime's .ort format; use the .onnx file that it was made from"),
    (4, b"TFL3", "is a TensorFlow Lite model; convert it to ONNX"),
    (8, b'{"', "holds safetensors weights, with no graph; export the model to ONNX"),
    (0, b"\x1f\x8b", "is compressed with gzip; unpack it"),
    (0, b"ftrt", "is a TensorRT engine; use the .onnx file that it was built from"),
]


def load(source: Source) -> onnx.ModelProto:
    """Return a private copy of the model, with external weights checked and at absolute paths."""
    return _load_checked(source, None)


def load_structure(source: Source) -> onnx.ModelProto:
    """As `load`, but large initializers may lack their data. That is far quicker."""
    return ModelReader(source).load()[0]


class ModelReader:
    """Parses a large file once, though the stages may load it many times, and not its weights."""

    def __init__(self, source: Source) -> None:
        self._source = watched(source)
        self.weight_names: list[str] = []  # as the file has them, once it has been loaded

    def load(self) -> tuple[onnx.ModelProto, Tensors]:
        """Return the model as `load` does, and by name any initializers whose data it lacks."""
        stripped, tensors = self._without_weights or (None, {})
        proto = _load_checked(self._source, copy.deepcopy(stripped))
        self.weight_names = list(dict.fromkeys(weight_names(proto)))
        return proto, tensors

    @cached_property
    def _without_weights(self) -> tuple[onnx.ModelProto, Tensors] | None:
        """A large file's model and its large initializers, kept apart; None for other sources."""
        if not isinstance(self._source, WatchedModel):
            return None
        try:
            if not (path := as_path(self._source)).is_file() or path.stat().st_size < _LARGE_FILE:
                return None
            with opened(self._source) as file:
                parsed = parse_without_weights(mapped_bytes(file))
        except OSError:
            return None  # `load` says what is wrong
        if parsed is None or needs_conversion(parsed[0]):
            return None
        (proto, offsets), open_file = parsed, partial(reopened, self._source)
        return proto, {
            header.name: EmbeddedTensor(open_file, offsets[header.name], header)
            for header in proto.graph.initializer
            if header.name in offsets
        }


def _load_checked(source: Source, already_read: onnx.ModelProto | None) -> onnx.ModelProto:
    """Validate the model, resolve its external weights and make its sparse tensors dense."""
    if isinstance(source, onnx.ModelProto):
        label, folders = "the model", [Path.cwd()]
        _check_nesting(source, label)
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    elif isinstance(source, str | os.PathLike):
        path = as_path(source)
        # A model hub's cache links both the model and its weights into one folder of blobs.
        label, folders = str(path), [real_path(path.parent), real_path(path).parent]
        proto = _read(source) if already_read is None else already_read
    else:
        raise ModelError(f"the model is a {type(source).__name__}; pass a path or a ModelProto")
    if not proto.graph.output:
        raise ModelError(f"{label} has no graph with outputs; it is truncated, or is not a model")
    if not proto.opset_import:
        raise ModelError(f"{label} names no opset; it may be truncated, so copy or export it again")
    limits.check_nodes(sum(1 for _ in nodes_in(proto)))
    for tensor in tensors_in(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            weights = _resolve_weights(tensor, folders)
            if isinstance(source, WatchedModel):
                source.note_weights(weights)
        elif tensor.HasField("raw_data"):
            _check_length(tensor)
    _densify(proto)
    for graph in graphs_in(proto):
        _check_repeated_initializers(graph)
    return proto


def _check_length(tensor: onnx.TensorProto) -> None:
    """Raise for a weight that is cut short. A smaller tensor is checked when it is written."""
    with contextlib.suppress(ValueError, TypeError):  # its type has no size
        size = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
        if size > max(length := len(tensor.raw_data), INLINE_BYTES):
            raise ModelError(
                f"the tensor {tensor.name!r} holds {length} bytes, and its shape needs {size}; "
                "export the model again"
            )


def _check_repeated_initializers(graph: onnx.GraphProto) -> None:
    """Raise if two initializers of one name differ: runtimes disagree on which of them counts."""
    first: dict[str, int] = {}
    for index, tensor in enumerate(graph.initializer):
        earlier = first.setdefault(tensor.name, index)
        if earlier != index and graph.initializer[earlier] != tensor:
            raise ModelError(
                f"the model has two different initializers named {tensor.name!r}; remove one"
            )


def _read(source: PathLike) -> onnx.ModelProto:
    path = as_path(source)
    try:
        with opened(source) as file:
            data = file.read()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; name an .onnx file") from error
    if not data:
        raise ModelError(f"{path} is empty; copy or export the model again")
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{path} {_diagnose(data)}") from error
    if not proto.HasField("graph"):
        raise ModelError(f"{path} {_diagnose(data)}")
    return proto


def _diagnose(data: bytes) -> str:
    """Say why these bytes are not a readable model, and what to do."""
    if data[0] != 0x08:  # every writer puts ir_version first
        for offset, magic, message in _SIGNATURES:
            if data.startswith(magic, offset):
                return message
        return "is not an ONNX model; name a binary .onnx file"
    try:
        if _wire_depth(memoryview(data)) > limits.NESTING:
            return limits.TOO_DEEP
    except IndexError:
        return "is truncated: it ends in the middle of a field; copy or download it again"
    return "is damaged, or is not an ONNX model; copy or export it again"


def _wire_depth(model: memoryview) -> int:
    """Return how deep bodies nest, from the wire format, since protobuf refuses past its limit."""
    route = (1, 5, 6)  # graph.node, node.attribute, attribute.g
    level, depth = _field_contents(model, GRAPH), -1
    while level and depth <= limits.NESTING:
        depth += 1
        for number in route:
            level = [field for message in level for field in _field_contents(message, number)]
    return depth


def _field_contents(message: memoryview, number: int) -> list[memoryview]:
    return [field.contents for field in fields(message) if field.number == number]


def _check_nesting(proto: onnx.ModelProto, label: str) -> None:
    level = [proto.graph]
    for _ in range(limits.NESTING + 1):
        level = [a.g for g in level for node in g.node for a in node.attribute if a.HasField("g")]
    if level:
        raise ModelError(f"{label} {limits.TOO_DEEP}")


def _resolve_weights(tensor: onnx.TensorProto, folders: list[Path]) -> Path:
    """Check an external tensor's file, store its absolute path in the tensor, and return that."""
    entries = {entry.key: entry for entry in tensor.external_data}
    location = entries["location"].value if "location" in entries else ""
    subject = f"the weights of {tensor.name!r} are in {location!r}"
    if not location or "\0" in location:
        raise ModelError(f"{subject}, which is not a file name; export the model again")
    relative = location.replace("\\", "/")
    path = Path(os.path.realpath(folders[0] / relative))
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(f"{subject}, outside the model's folder; save the model beside them")
    if not path.is_file():
        raise ModelError(f"{subject}, which is missing from {folders[0]}; copy that file there")
    try:
        offset = int(entries["offset"].value) if "offset" in entries else 0
        size = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
    except (ValueError, TypeError) as error:
        raise ModelError(f"{subject}, with a bad offset or type; export it again") from error
    if not 0 <= offset <= path.stat().st_size - size:
        with path.open("rb") as file:
            pointer = file.read(len(_LFS_MAGIC)) == _LFS_MAGIC
        problem = _LFS_POINTER if pointer else "is truncated; copy or download it again"
        raise ModelError(f"{subject}, which {problem}")
    del tensor.external_data[:]
    for key, value in (("location", path), ("offset", offset), ("length", size)):
        tensor.external_data.add(key=key, value=str(value))
    return path


def _densify(proto: onnx.ModelProto) -> None:
    """Make sparse tensors dense: onnx-ir drops them, and TensorRT does not read them."""
    for graph in graphs_in(proto):
        graph.initializer.extend(_dense(sparse) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for node in nodes_in(proto):
        has_value = node.op_type == "Constant" and node.attribute
        if has_value and node.attribute[0].name == "sparse_value":
            dense = _dense(node.attribute[0].sparse_tensor)
            node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", dense))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    try:
        values = ir.serde.deserialize_tensor(sparse.values).numpy()
        indices = ir.serde.deserialize_tensor(sparse.indices).numpy()
        if math.prod(sparse.dims) * values.itemsize > limits.SYNTHESISED_BYTES:
            raise ModelError(
                f"the sparse tensor {name!r} of shape {list(sparse.dims)} is over the limit of "
                f"{limits.SYNTHESISED_BYTES >> 30} GiB when dense; store it as external weights"
            )
        dense = np.full(tuple(sparse.dims), b"" if values.dtype.kind in "OS" else 0, values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError, TypeError) as error:
        message = f"the sparse tensor {name!r} is malformed ({error}); export it again"
        raise ModelError(message) from error
    return onnx.numpy_helper.from_array(dense, name)
