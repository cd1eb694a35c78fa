"""Identifies a model by its contents, external weights included."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from partitioner.errors import ModelError
from partitioner.model.watch import WatchedModel, opened
from partitioner.model.wire import parse_without_weights
from partitioner.system.digests import Chunks, Digests, chunks_of, digests_of, xxh128
from partitioner.system.paths import PathLike, as_path, real_path
from partitioner.system.protos import (
    external_locations,
    has_seeded_node,
    tensor_type_of,
    weight_names,
)
from partitioner.system.wire import mapped_bytes
from partitioner.tensors.signature import Port

MODEL_CHANGED = "the model's file has changed since the session opened it; open a new session"


@dataclass(frozen=True)
class ModelIdentity:
    digests: Digests  # they cover the external weights
    inputs: dict[str, Port]
    outputs: list[Port]  # as declared
    weights: list[str]
    locations: list[str]  # of the external weights, relative to the model
    changed_ns: int  # when the last of its files was written or replaced
    size: int  # in bytes, with the external weights
    is_seeded: bool  # a random operator has a seed
    has_denotations: bool  # by which session options can fix a dimension

    @property
    def digest(self) -> str:
        return self.digests.sha256


def identify(model: PathLike | bytes, *, quickly: bool = False) -> ModelIdentity:
    """Hash the model and its weights, and read the facts that a session needs of it.

    With `quickly`, its SHA-256 is left empty, for a caller that can look it up.
    """
    try:
        proto = parse_graph(model)
        locations = sorted(set(external_locations(proto)))
        if locations and isinstance(model, bytes):
            raise ModelError("the model is given as bytes, and has external weights; give its path")
        files = [] if isinstance(model, bytes) else _files_of(model, locations)
        digests = _hash(model, files[1:], quickly=quickly)
        size = len(model) if isinstance(model, bytes) else sum(p.stat().st_size for p in files)
        changed = [max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns) for path in files]
    except OSError as error:
        message = f"cannot read {error.filename}: {error.strerror}; keep it in place"
        raise ModelError(message) from error
    except DecodeError as error:
        raise ModelError("engines need a model in ONNX's format; open the .onnx file") from error
    inputs = {info.name: Port.of(info) for info in proto.graph.input}
    weights, is_seeded = list(dict.fromkeys(weight_names(proto))), has_seeded_node(proto)
    outputs = list(map(Port.of, proto.graph.output))
    dims = (dim for info in proto.graph.input for dim in tensor_type_of(info.type).shape.dim)
    changed_ns, is_denoted = max(changed, default=0), any(dim.denotation for dim in dims)
    return ModelIdentity(
        digests, inputs, outputs, weights, locations, changed_ns, size, is_seeded, is_denoted
    )


def source_digests(model: onnx.ModelProto | PathLike) -> Digests | None:
    """Return a plan's `source`. None for a pipe, or for a model in memory of over 2 GiB."""
    if not isinstance(model, onnx.ModelProto):
        return identify(model).digests if as_path(model).is_file() else None
    try:
        data = model.SerializeToString()
    except EncodeError:
        return None
    return digests_of([data], *map(_read, sorted(set(external_locations(model)))))


def is_unchanged(model: Path, identity: ModelIdentity) -> bool:
    """Whether the model at this path, with its weights, is still the one that was identified."""
    files = [model, *(model.parent / location for location in identity.locations)]
    try:
        return xxh128(*map(_read, files)) == identity.digests.xxh128
    except OSError:
        return False


def is_source(digest: str, model: onnx.ModelProto | PathLike) -> bool:
    """Whether a plan with this `source` was made from the model: as a file, or loaded from it."""
    if (digests := source_digests(model)) is None or digests.sha256 == digest:
        return True
    with contextlib.suppress(DecodeError, ValueError, onnx.checker.ValidationError):
        if not isinstance(model, onnx.ModelProto):
            digests = source_digests(onnx.load(as_path(model), "protobuf"))
    return digests is not None and digests.sha256 == digest


def _files_of(model: PathLike, locations: list[str]) -> list[Path]:
    """Return the model's path, and then those of its external weights."""
    files = [path := as_path(model), *(path.parent / location for location in locations)]
    if bad := [path for path in files if not path.is_file()]:
        raise ModelError(f"{bad[0]} is not a file; save the model with its weights beside it")
    return files


def _hash(model: PathLike | bytes, weights: list[Path], *, quickly: bool) -> Digests:
    def contents() -> list[Chunks]:
        return [[model] if isinstance(model, bytes) else _read(model), *map(_read, weights)]

    if isinstance(model, WatchedModel):
        for path in weights:
            model.note_weights(real_path(path))
        model.digests = model.digests or digests_of(*contents())
        return model.digests
    return Digests("", xxh128(*contents())) if quickly else digests_of(*contents())


def _read(path: PathLike) -> Iterator[bytes]:
    with opened(path) as file:
        yield from chunks_of(file)


def parse_graph(model: PathLike | bytes) -> onnx.ModelProto:
    """Parse the model. Its large initializers may lack their data."""
    if isinstance(model, bytes):
        data = memoryview(model)
    else:
        with opened(model) as file:
            data = mapped_bytes(file) if file.peek(1) else memoryview(b"")
    apart = parse_without_weights(data)
    return apart[0] if apart else onnx.ModelProto.FromString(data.tobytes())
