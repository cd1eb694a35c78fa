"""Opens a bundle, and refuses one that is damaged, too new, or points outside its folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from partitioner.bundle.borrowed import BorrowedWeights
from partitioner.bundle.format import FORMAT, Block, Plan, all_blocks
from partitioner.bundle.mapping import mapped
from partitioner.bundle.migration import migrate
from partitioner.bundle.sizes import record_file_sizes
from partitioner.bundle.wiring import wiring_problem
from partitioner.errors import BundleError
from partitioner.system.digests import sha256, xxh128
from partitioner.system.paths import PathLike, real_path
from partitioner.system.protos import WEIGHTS, external_locations, parse_model

PLAN, CHECKSUMS, MODELS, ENGINES = "plan.json", "SHA256SUMS", "models", "engines"
ORIGINAL, DEFAULTS = f"{MODELS}/original.onnx", f"{MODELS}/defaults.onnx"

_REMEDY = "copy the bundle again, or build it again"
_ENGINE_REMEDY = "run `partitioner rebuild` on the bundle"
# An entry of `external_data`, as protobuf writes it for a weight of ours.
_OUR_LOCATION = re.compile(rb"\x6a\x54\x0a\x08location\x12\x48(%b/[0-9a-f]{64})" % WEIGHTS.encode())

_T = TypeVar("_T")


def read_plan(bundle: PathLike) -> Plan:
    """Return a bundle's plan, checked against its checksum. No other file is opened."""
    return _PlanReader(bundle).plan


class _PlanReader:
    """A bundle's plan and checksums."""

    def __init__(self, path: PathLike) -> None:
        self.path = real_path(path)
        if not (self.path / PLAN).is_file():
            raise BundleError(self._not_a_bundle_message(path))
        text = self._read(PLAN)
        self.plan = self._decode(text)
        engines = (block.engine for block in all_blocks(self.plan.blocks))
        for name in (*self.plan.models, *(engine for engine in engines if engine is not None)):
            self._resolve(name)
        self.checksums = _parse_checksums(self._read(CHECKSUMS), self.path)
        self._check(PLAN, hashlib.sha256(text).hexdigest())

    def _not_a_bundle_message(self, path: PathLike) -> str:
        if not self.path.exists():
            return f"{path} does not exist; make it with `partitioner build MODEL -o {path}`"
        if self.path.is_file():
            return f"{path} is a file, and a bundle is a folder; make one with `partitioner build`"
        return (
            f"{path} is not a bundle: it has no {PLAN}; name a folder that `partitioner build` made"
        )

    def _decode(self, text: bytes) -> Plan:
        try:
            version = msgspec.json.decode(text, type=_Header).format
            if version > FORMAT:
                raise BundleError(
                    f"{self.path / PLAN} has format {version}, which is newer than the format "
                    f"{FORMAT} that this partitioner reads; upgrade the partitioner"
                )
            return migrate(msgspec.json.decode(text, type=Plan))
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise BundleError(f"{self.path / PLAN} is damaged ({error}); {_REMEDY}") from error

    def _resolve(self, name: str) -> Path:
        """Return the path of a file in the bundle. Raise BundleError if it lies outside."""
        odd = not name or "\0" in name or PureWindowsPath(name).anchor
        with contextlib.suppress(OSError, RuntimeError):
            if not odd and (path := (self.path / name).resolve()).is_relative_to(self.path):
                return path
        raise BundleError(f"{self.path} refers to {name!r}, which is outside its folder; {_REMEDY}")

    def _read(self, name: str) -> bytes:
        try:
            return self._resolve(name).read_bytes()
        except OSError as error:
            raise self._unreadable(name, error) from error

    def _unreadable(self, name: str, error: OSError) -> BundleError:
        return BundleError(f"cannot read {self.path / name}: {error.strerror}; {_REMEDY}")

    def _check(self, name: str, digest: str) -> None:
        if name not in self.checksums:
            problem = f"it does not list {name}"
            raise BundleError(f"{self.path / CHECKSUMS} is damaged: {problem}; {_REMEDY}")
        if digest != self.checksums[name]:
            problem = f"it does not match {CHECKSUMS}"
            remedy = _ENGINE_REMEDY if name.startswith(ENGINES) else _REMEDY
            raise BundleError(f"{self.path / name} is damaged: {problem}; {remedy}")


class Bundle(_PlanReader):
    """An open bundle. Its plan and models are read at once, so a swap cannot mix two bundles."""

    def __init__(
        self, path: PathLike, *, check_engines: bool = True, check_weights: bool = True
    ) -> None:
        """Open and verify a bundle.

        Without `check_engines`, each engine is checked when it is read. Without `check_weights`,
        only their sizes are checked, and whoever loads them must call `check_weights`.
        """
        super().__init__(path)
        blocks = list(all_blocks(self.plan.blocks))
        self.checksums |= {name: Path(name).name for name in self.plan.borrowed if _is_weight(name)}
        self._held: dict[str, NDArray[np.uint8]] = {}
        if problem := wiring_problem(self.plan):
            raise BundleError(f"{self.path / PLAN} is inconsistent: {problem}; {_REMEDY}")
        self._models = {name: self._read_verified(name) for name in self.plan.models}
        self._weights = {model: self._weights_of(model) for model in self._models}
        self.weights = sorted({name for paths in self._weights.values() for name in paths.values()})
        self._borrowed = BorrowedWeights(self.path, self.plan.borrowed)
        engines = sorted({block.engine for block in blocks if block.engine and check_engines})
        self.files = [PLAN, *self._models, *engines]  # all but the weights
        weights = self.weights if check_weights or not self._has_recorded_size() else []
        _in_parallel(self._check_file, weights + engines)

    def check_weights(self, block: Block) -> None:
        """Raise BundleError unless the folder holds the block's weights, undamaged."""
        _in_parallel(self._check_file, self._weights[block.model or ""].values())

    def model(self, block: Block) -> bytes:
        """Return the block's ONNX model, whose weights lie relative to `folder(block)`."""
        return self._models[block.model or ""]

    def source(self, block: Block) -> bytes:
        """Return the model that the block's engine is built from."""
        return self._models[block.source or ""]

    def record_sizes(self) -> None:
        """Record the files' sizes in the plan, since earlier releases did not."""
        weights = {model: paths.values() for model, paths in self._weights.items()}
        record_file_sizes(self.plan, self.path, weights)

    def copy_models(self, folder: Path) -> None:
        """Write the ONNX models into another bundle's folder, without their weights."""
        for name, data in self._models.items():
            (folder / name).write_bytes(data)

    def runnable_model(self, block: Block) -> bytes:
        """Return the model that ONNX Runtime runs. A host loop's only outputs its constants."""
        if block.loop is None:
            return self.model(block)
        import onnx  # other sessions should not wait for it

        proto = parse_model(self.model(block))
        tensors = [t for t in proto.graph.initializer if t.name in block.loop.constants]
        by_name = {tensor.name: tensor for tensor in tensors}
        outputs = [
            onnx.helper.make_tensor_value_info(name, by_name[name].data_type, by_name[name].dims)
            for name in block.loop.constants
            if name in by_name
        ]
        proto.graph.CopyFrom(onnx.helper.make_graph([], "constants", [], outputs, tensors))
        return proto.SerializeToString()

    def folder(self, block: Block) -> Path:
        return (self.path / (block.model or "")).parent

    def borrows(self, block: Block) -> bool:
        """Whether some of the block's weights lie in the source model, and not in `folder`."""
        return any(name in self.plan.borrowed for name in self._weights[block.model or ""].values())

    def copy_weights(self, folder: Path) -> None:
        """Write all the weights, the borrowed ones too, into another bundle's folder."""
        (folder / MODELS / WEIGHTS).mkdir(parents=True, exist_ok=True)
        for name in self.weights:
            if name in self.plan.borrowed:
                (folder / name).write_bytes(self._borrowed.read(name).data)
            else:
                shutil.copyfile(self.path / name, folder / name)

    def hold_weights(self, blocks: Iterable[Block]) -> None:
        """Map the blocks' weights, so that `read_weights` outlasts the folder's deletion."""
        names = {name for b in blocks if b.model for name in self._weights[b.model].values()}
        for name in names - self.plan.borrowed.keys() - self._held.keys():
            try:
                self._held[name] = mapped(self.path / name)
            except OSError as error:
                raise self._unreadable(name, error) from error

    def read_weights(self, block: Block) -> dict[str, NDArray[np.uint8]]:
        """Return the block's weights, checked, by their ONNX locations."""

        def read(name: str) -> NDArray[np.uint8]:
            if name in self.plan.borrowed:
                return self._borrowed.read(name)
            self._check(name, hashlib.sha256(self._held[name].data).hexdigest())
            return self._held[name]

        self.hold_weights([block])
        names = self._weights[block.model or ""]
        return dict(zip(names, _in_parallel(read, names.values()), strict=True))

    def engine(self, block: Block) -> memoryview:
        """Return the block's engine, checked. It is mapped, so the host need hold no copy."""
        name = block.engine or ""
        try:
            data = mapped(self._resolve(name)).data.toreadonly()
        except OSError as error:
            raise self._unreadable(name, error) from error
        if name not in self.checksums or xxh128([data]) != block.engine_xxh128:
            self._check(name, hashlib.sha256(data).hexdigest())
        return data

    def _has_recorded_size(self) -> bool:
        """Whether all the weights are there, and together as large as the plan says."""
        stored = (self.path / name for name in self.weights if name not in self.plan.borrowed)
        try:
            return sum(path.stat().st_size for path in stored) == self.plan.summary.weight_bytes
        except OSError:
            return False

    def _read_verified(self, name: str) -> bytes:
        data = self._read(name)
        self._check(name, hashlib.sha256(data).hexdigest())
        return data

    def _check_file(self, name: str) -> None:
        try:
            if name in self.plan.borrowed:
                self._borrowed.read(name)
            else:
                self._check(name, sha256(self._resolve(name)))
        except OSError as error:
            raise self._unreadable(name, error) from error

    def _weights_of(self, model: str) -> dict[str, str]:
        """Map each of the model's external data locations to its path in the bundle."""
        folder = Path(model).parent
        names = {location: (folder / location).as_posix() for location in self._locations(model)}
        self._resolve(f"{folder}/{WEIGHTS}")
        for location, name in names.items():
            if not _is_weight(name) or os.path.islink(f"{self.path}/{name}"):  # resolving is slow
                self._resolve(location if PureWindowsPath(location).anchor else name)
        return names

    def _locations(self, model: str) -> list[str]:
        """Return the model's external data locations, without importing ONNX if all are ours."""
        data = self._models[model]
        locations = [location.decode() for location in _OUR_LOCATION.findall(data)]
        are_listed = all(f"{MODELS}/{location}" in self.checksums for location in locations)
        if are_listed and len(locations) == data.count(b"location"):
            return locations
        from google.protobuf.message import DecodeError

        try:
            return external_locations(parse_model(data))
        except DecodeError as error:
            raise BundleError(f"{self.path / model} is not an ONNX model; {_REMEDY}") from error


class _Header(msgspec.Struct):
    format: int


def _is_weight(name: str) -> bool:
    return re.fullmatch(rf"{MODELS}/{WEIGHTS}/[0-9a-f]{{64}}", name) is not None


def _in_parallel(work: Callable[[str], _T], names: Iterable[str]) -> list[_T]:
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(work, names))


def read_checksums(folder: Path) -> dict[str, str]:
    """Return the checksum of each file in a bundle, by its relative path."""
    return _parse_checksums((folder / CHECKSUMS).read_bytes(), folder)


def _parse_checksums(data: bytes, folder: Path) -> dict[str, str]:
    lines = data.decode(errors="replace").splitlines()
    matches = [re.fullmatch(r"([0-9a-f]{64}) [ *](.+)", line) for line in lines]
    if not matches or None in matches:
        raise BundleError(f"{folder / CHECKSUMS} is damaged; {_REMEDY}")
    return {match[2]: match[1] for match in matches if match}
