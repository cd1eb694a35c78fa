"""Large constants, stored once each in a file named for its contents.

Probes, fallback models and CPU models all refer to these files, so none of them holds a copy, and
the bytes of a model that refers to them depend on every weight.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from partitioner.errors import ModelError
from partitioner.graph.nodes import SMALL
from partitioner.system.protos import WEIGHTS
from partitioner.system.wire import INLINE_BYTES

_CHUNK = 2 << 20
_THREADS = 4
_ONNX_LAYOUT_TYPES = "<f4", "<f2", "<V2", "|i1", "|u1"  # NumPy and ONNX lay these out alike


class EmbeddedTensor(ir.LazyTensor):
    """A weight inside a model's file. It is read on each use, so that it never stays resident."""

    def __init__(
        self,
        open_file: Callable[[], AbstractContextManager[BinaryIO]],
        offset: int,
        header: onnx.TensorProto,
    ) -> None:
        dtype, dims = ir.DataType(header.data_type), list(header.dims)

        def read() -> ir.TensorProtocol:
            with open_file() as file:
                array = np.fromfile(file, dtype.numpy(), math.prod(dims), offset=offset)
            return ir.Tensor(array.reshape(dims), dtype)

        super().__init__(read, dtype, ir.Shape(dims), name=header.name)
        self.open_file, self.offset = open_file, offset


def open_weight(tensor: ir.ExternalTensor | EmbeddedTensor) -> AbstractContextManager[BinaryIO]:
    """Open the file that holds a weight at its `offset`."""
    return tensor.open_file() if isinstance(tensor, EmbeddedTensor) else open(tensor.path, "rb")


class WeightStore:
    """A folder of weight files. Models that refer to the store are read relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Each file's name, and its tensor, which is held so that its `id` is not reused.
        self._names: dict[Hashable, tuple[ir.TensorProtocol, str]] = {}
        (folder / WEIGHTS).mkdir(parents=True, exist_ok=True)

    def write(self, tensor: ir.TensorProtocol, target: onnx.TensorProto) -> None:
        """Serialise the tensor into `target`: inline if it is small, or else as external data."""
        if is_inline(tensor):
            write_inline(tensor, target)
            return
        if (key := _storage_key(tensor)) not in self._names:
            self._names[key] = tensor, self._store(tensor)
        write_header(tensor, target)
        target.data_location = onnx.TensorProto.EXTERNAL
        target.external_data.add(key="location", value=f"{WEIGHTS}/{self._names[key][1]}")
        target.external_data.add(key="length", value=str(tensor.nbytes))

    def prepare(self, tensors: Iterable[ir.TensorProtocol]) -> None:
        """Store these in parallel, so that `write` need not store them one after another."""
        large = {_storage_key(tensor): tensor for tensor in tensors if not is_inline(tensor)}
        new = [tensor for key, tensor in large.items() if key not in self._names]
        new.sort(key=lambda tensor: -tensor.nbytes)
        with ThreadPoolExecutor(_THREADS) as threads:
            for tensor, name in zip(new, threads.map(self._store, new), strict=True):
                self._names[_storage_key(tensor)] = tensor, name

    def _store(self, tensor: ir.TensorProtocol) -> str:
        """Write the tensor to a file named for its SHA-256, and return that name."""
        digest, partial = hashlib.sha256(), self.folder / WEIGHTS / f"partial{id(tensor)}"
        with partial.open("wb") as file, ThreadPoolExecutor(1) as thread:
            for chunk in _chunks(tensor):
                hashing = thread.submit(digest.update, chunk)
                file.write(chunk)
                hashing.result()
        if (path := partial.with_name(digest.hexdigest())).exists():
            partial.unlink()  # replacing a file would make some file systems write it out first
        else:
            partial.replace(path)
        return path.name


def is_inline(tensor: ir.TensorProtocol) -> bool:
    """Shape operands must be inline: ONNX Runtime infers shapes from them."""
    return tensor.dtype == ir.DataType.STRING or tensor.nbytes <= INLINE_BYTES


def _storage_key(tensor: ir.TensorProtocol) -> Hashable:
    if isinstance(tensor, ir.ExternalTensor):
        return tensor.path, tensor.offset, tensor.nbytes
    return id(tensor)


def write_inline(tensor: ir.TensorProtocol, target: onnx.TensorProto) -> None:
    write_header(tensor, target)
    if tensor.dtype == ir.DataType.STRING:
        target.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
    else:
        target.raw_data = b"".join(_chunks(tensor))


def write_header(tensor: ir.TensorProtocol, target: onnx.TensorProto) -> None:
    target.data_type = tensor.dtype
    target.dims.extend(tensor.shape.numpy())


def write_if_small(tensor: ir.TensorProtocol, target: onnx.TensorProto) -> None:
    """Write a small tensor whole, and only the shape of a weight: inference reads no more."""
    (write_inline if tensor.size <= SMALL else write_header)(tensor, target)


def _chunks(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    is_array = isinstance(tensor, ir.Tensor) and tensor.size > 0
    if is_array and tensor.numpy().dtype.str in _ONNX_LAYOUT_TYPES:
        yield np.ravel(tensor.numpy()).view(np.uint8).data  # `tobytes` would copy it
        return
    if not isinstance(tensor, ir.ExternalTensor | EmbeddedTensor):
        data = tensor.tobytes() if tensor.size else b""
        if len(data) != tensor.nbytes:
            raise ModelError(
                f"the tensor {tensor.name!r} holds {len(data)} bytes, and its shape needs "
                f"{tensor.nbytes}; export the model again"
            )
        yield data
        return
    with open_weight(tensor) as file:  # read, not mapped, so that it never stays resident
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK):
            yield file.read(min(_CHUNK, tensor.nbytes - start))
