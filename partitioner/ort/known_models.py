"""Recognises a model that has been opened or built before, without ONNX Runtime or SHA-256."""

from __future__ import annotations

import hashlib
from pathlib import Path

import msgspec

from partitioner.bundle.cache import Cache
from partitioner.bundle.format import all_blocks
from partitioner.bundle.reader import read_plan
from partitioner.engines.onnx_runtime import VERSION
from partitioner.errors import BundleError
from partitioner.model.identity import ModelIdentity
from partitioner.options import Options
from partitioner.ort.beside import bundles_beside
from partitioner.ort.stub import Interface


class KnownModel(msgspec.Struct, frozen=True):
    sha256: str
    interface: Interface


class KnownModels:
    """What the cache, and any bundle beside this model, say of the model with a given XXH128."""

    def __init__(self, model: Path | bytes, options: Options) -> None:
        self._model = model
        self._cache = None if options.no_cache else Cache(options.cache_dir, lambda _: None)

    def find(self, xxh128: str) -> KnownModel | None:
        if self._cache is not None and (record := self._cache.get("model", _key(xxh128))):
            return msgspec.msgpack.decode(record, type=KnownModel)
        for bundle in bundles_beside(self._model):
            try:
                plan = read_plan(bundle)
            except BundleError:
                continue  # whoever would use the bundle warns of it
            has_plugins = any(block.plugins for block in all_blocks(plan.blocks))
            if plan.source and plan.source_xxh128 == xxh128 and not has_plugins:
                interface = Interface.of_signature(plan.signature, plan.metadata)
                return KnownModel(plan.source, interface)
        return None

    def remember(self, identity: ModelIdentity, interface: Interface) -> None:
        """Store what a session has shown, unless its options have changed the inputs."""
        as_declared = all(p.shape == identity.inputs[p.name].shape for p in interface.inputs)
        if self._cache is not None and as_declared:
            record = msgspec.msgpack.encode(KnownModel(identity.digest, interface))
            self._cache.put("model", _key(identity.digests.xxh128), record)


def _key(xxh128: str) -> str:
    form = KnownModel.__struct_fields__, Interface.__struct_fields__
    return hashlib.sha256(f"{xxh128} {VERSION} {form}".encode()).hexdigest()
